"""Expands as late as possible, so that masks, positions and constants stay small and gain no batch dim."""

import math

from planner.frontends.builder import Builder, Value
from planner.frontends.rewrites.unflatten import merged_dims
from planner.rules import OUTPUT

_PER_INDEX = ("transpose", "slice", "concat", "pad", "cumsum", "embedding", "gather", "matmul", "sum", "max", "min")


def expand_scalar(builder: Builder, value: Value) -> Value | None:
    return builder.full(value.shape, value["value"], value.dtype) if value.shape else None


def merge_expands(builder: Builder, value: Value) -> Value | None:
    x = value.input
    if x.op == "expand" or (x.op == "reshape" and x.input.rank == 0):
        return builder.expand(x.input, value.shape)
    return builder.reshape(x, value.shape) if x.size == value.size > 0 else None


def unexpanded(builder: Builder, value: Value) -> Value:
    """The value with size 1 in the dims in which it only repeats."""
    return builder.with_rank(value.input, value.rank) if value.op == "expand" else value


def reshape_before_expand(builder: Builder, value: Value) -> Value | None:
    x = value.input
    if x.op != "expand" or not x.size or merged_dims(value):
        return None
    small = (1,) * (x.rank - x.input.rank) + x.input.shape
    spans = [(math.prod(x.shape[:dim]), math.prod(x.shape[: dim + 1]), small[dim] == 1) for dim in range(x.rank)]
    shape = []
    for dim, size in enumerate(value.shape):
        low = math.prod(value.shape[:dim])
        repeats = {repeated for start, stop, repeated in spans if max(start, low) < min(stop, low * size)}
        if len(repeats) > 1:
            return None
        shape.append(1 if True in repeats else size)
    return builder.expand(builder.reshape(x.input, shape), value.shape) if math.prod(shape) == x.input.size else None


def expand_last(builder: Builder, value: Value) -> Value | None:
    """Computes once along the dims in which every input only repeats."""
    rule = value.rule
    if not rule or rule.random or not value.size or not any(x.op == "expand" for x in value.inputs):
        return None
    if rule.family == "pointwise" and not rule.whole and value.op not in ("aten", "custom"):
        inputs = [
            x if x.op != "expand" else x.input if x.input.rank or len(value.inputs) == 1 else unexpanded(builder, x)
            for x in value.inputs
        ]
        return builder.expand(builder.like(value, *inputs), value.shape)
    if value.op not in _PER_INDEX:
        return None
    smalls = [unexpanded(builder, x) for x in value.inputs]
    repeated = set(filter(None, rule.dims[OUTPUT])) - rule.whole
    for position, small in enumerate(smalls):
        for dim, factor in enumerate(rule.dims[position]):
            if small.shape[dim] > 1 or ((position, dim) in rule.windows and value.op != "slice"):
                repeated.discard(factor or "")
    shapes = [
        tuple(1 if factor in repeated else size for factor, size in zip(dims, x.shape, strict=True))
        for dims, x in zip(rule.dims, value.inputs, strict=False)
    ]
    if shapes == [x.shape for x in value.inputs]:
        return None
    inputs = [builder.expand(small, shape) for small, shape in zip(smalls, shapes, strict=True)]
    if value.op == "slice" and shapes[0][value["axis"]] == 1:
        return builder.expand(inputs[0], value.shape)
    return builder.expand(builder.like(value, *inputs), value.shape)
