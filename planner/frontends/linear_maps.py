"""Transposes a linear map that is written in graph ops."""

from collections.abc import Sequence

from planner.errors import CaptureError
from planner.frontends.builder import Builder, Value
from planner.frontends.constants import uniform
from planner.frontends.rewrites.views import inverse


def transposed(builder: Builder, pairs: Sequence[tuple[Value, Value]], seeds: Sequence[Value]) -> dict[Value, Value]:
    """For results that are linear in `seeds`, each paired with a value to send back: what arrives at each seed."""
    first = min(seed.serial for seed in seeds)
    recent, waiting = set(), [result for result, _ in pairs]
    while waiting:
        if (value := waiting.pop()).serial >= first and value not in recent:
            recent.add(value)
            waiting += value.inputs
    steps = sorted(recent - set(seeds), key=lambda value: value.serial)
    linear = set(seeds)
    for value in steps:
        if linear.intersection(value.inputs):
            linear.add(value)

    arrived: dict[Value, Value] = {}

    def send(target: Value, sent: Value) -> None:
        if target not in linear:
            if uniform(target) != 0:
                raise CaptureError("it has a term that does not scale with the incoming gradient.")
            return
        sent = builder.cast(_fitted(builder, sent, target.shape), target.dtype)
        arrived[target] = builder.op("add", arrived[target], sent) if target in arrived else sent

    for result, sent in pairs:
        # Autograd sums a gradient that is larger than its tensor, and the transpose of that sum is an expansion.
        send(result, builder.expand(sent, result.shape))
    for value in reversed(steps):
        if value in arrived:
            for target, sent in _step_back(builder, value, arrived[value], linear):
                send(target, sent)
    return {seed: arrived[seed] for seed in seeds if seed in arrived}


def _fitted(builder: Builder, x: Value, shape: tuple[int, ...]) -> Value:
    """Undoes broadcasting by summing."""
    padded = (1,) * (x.rank - len(shape)) + shape
    axes = [dim for dim, (size, wanted) in enumerate(zip(x.shape, padded, strict=True)) if size != wanted]
    return builder.reshape(builder.op("sum", x, axis=axes, keepdims=True) if axes else x, shape)


def _step_back(builder: Builder, value: Value, sent: Value, linear: set[Value]) -> list[tuple[Value, Value]]:
    x, op = value.input, value.op
    varied = [position for position, operand in enumerate(value.inputs) if operand in linear]
    if op in ("identity", "cast", "expand"):
        return [(x, sent)]
    if op == "neg":
        return [(x, builder.op("neg", sent))]
    if op == "reshape":
        return [(x, builder.reshape(sent, x.shape))]
    if op == "transpose":
        return [(x, builder.transpose(sent, inverse(value["perm"])))]
    if op in ("add", "sub") and len(value.inputs) == 2:
        return [(x, sent), (value.inputs[1], sent if op == "add" else builder.op("neg", sent))]
    if op in ("mul", "div") and varied in ([0], [1] if op == "mul" else [0]) and (op == "mul" or not value["reverse"]):
        others = [operand for operand in value.inputs if operand not in linear]
        return [(value.inputs[varied[0]], builder.like(value, sent, *map(builder.detach, others)))]
    if op == "where" and x not in linear:
        zero = builder.full((), 0, sent.dtype)
        return [(value.inputs[1], builder.op(op, x, sent, zero)), (value.inputs[2], builder.op(op, x, zero, sent))]
    if op in ("sum", "mean"):
        kept = builder.reshape(sent, (1 if dim in value["axis"] else size for dim, size in enumerate(x.shape)))
        return [(x, builder.expand(builder.binary("div", kept, value["count"]) if op == "mean" else kept, x.shape))]
    if op == "slice" and value["step"] == 1:
        padding = [(0, 0)] * x.rank
        padding[value["axis"]] = (value["start"], x.shape[value["axis"]] - value["stop"])
        return [(x, builder.op("pad", sent, padding=padding))]
    if op == "concat":
        parts, start = [], 0
        for part in value.inputs:
            parts.append((part, builder.slice(sent, value["axis"], start, start := start + part.shape[value["axis"]])))
        return parts
    if op == "aten" and value["name"] == "aten::scatter_add.default" and value.inputs[1].shape == value.inputs[2].shape:
        return [(x, sent), (value.inputs[2], builder.op("gather", sent, value.inputs[1], axis=value["args"][1]))]
    if op == "matmul" and len(varied) == 1 and min(operand.rank for operand in value.inputs) > 1:
        left, right = value.inputs
        if varied == [0]:
            back = builder.op(op, sent, builder.detach(right), transpose_b=not value["transpose_b"])
            return [(left, builder.swap(back) if value["transpose_a"] else back)]
        back = builder.op(op, builder.detach(left), sent, transpose_a=not value["transpose_a"])
        return [(right, builder.swap(back) if value["transpose_b"] else back)]
    raise CaptureError(
        f"it applies {value.attrs.get('name', op)} to the gradient, and only linear ops can be followed."
    )
