"""Ops that read or write elements by index."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from planner.errors import CaptureError
from planner.frontends.builder import Value
from planner.frontends.constants import array_of, progression
from planner.frontends.picking import pick, wrapped
from planner.frontends.pytorch.aten.registry import Call, translates
from planner.frontends.pytorch.traced import overwrite_slice


@translates("embedding")
def embedding(
    call: Call, table: Value, indices: Value, padding: int = -1, by_count: bool = False, sparse: bool = False
) -> Value:
    if by_count:
        raise CaptureError("scale_grad_by_freq depends on all of a batch's indices, and is not supported. Turn it off.")
    return call.op(
        "embedding", table, indices, **({"padding_index": padding} if padding >= 0 and table.varying else {})
    )


@translates("embedding_bag")
def embedding_bag(
    call: Call,
    table: Value,
    indices: Value,
    offsets: Value,
    by_count: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Value | None = None,
    has_end: bool = False,
    padding: int | None = None,
) -> list[Value] | None:
    """Bags of one size are an embedding and a reduction. PyTorch's other three results only serve its backward."""
    builder, bags = call.builder, call.shape[0]
    if padding is not None or progression(array_of(offsets)) != (0, 0, indices.size / max(bags, 1)):
        return None
    rows = embedding(call, table, builder.reshape(indices, (bags, -1)), by_count=by_count)
    rows = call.op("mul", rows, builder.reshape(weights, (bags, -1, 1))) if weights else rows
    unused = (builder.full(result.shape, 0, result.dtype) for result in call.results[1:])
    if mode < 2:
        return [call.op(("sum", "mean")[mode], rows, axis=1), *unused]
    # The gradient goes to the first among ties.
    first = call.op("gather", rows, call.op("argmax", rows, axis=1, keepdims=True), axis=1)
    return [builder.reshape(first, call.shape), *unused]


@translates("index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return call.op("embedding", x, call.builder.reshape(indices, (indices.size,)), axis=dim % x.rank)


@translates("gather")
def gather(call: Call, x: Value, dim: int, indices: Value, *, sparse_grad: bool = False) -> Value:
    for other in set(range(x.rank)) - {dim % x.rank}:
        x = call.builder.slice(x, other, 0, indices.shape[other])
    return call.op("gather", x, indices, axis=dim % x.rank)


@translates("index _unsafe_index")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    dims = [dim for dim, given in enumerate(indices) if given]
    picked = pick(call.builder, x, {dim: given for dim, given in enumerate(indices) if given})
    if dims[-1] - dims[0] >= len(dims):
        return picked
    # Where the indexed dims are neighbours, the indices' dims take their place.
    count = picked.rank - x.rank + len(dims)
    return call.builder.transpose(
        picked, [*range(count, count + dims[0]), *range(count), *range(count + dims[0], picked.rank)]
    )


def _may_start_late(x: Value) -> bool:
    """Whether it may be a view that starts after the start of its storage, from which an offset counts."""
    while x.op in ("reshape", "transpose", "expand", "detach"):
        x = x.input
    return x.op in ("slice", "embedding", "gather", "aten")


@translates("as_strided")
def as_strided(
    call: Call, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Value | None:
    """Overlapping windows, in which each new dim steps through one old dim."""
    builder = call.builder
    if offset is not None:
        if call.strides != tuple(math.prod(x.shape[dim + 1 :]) for dim in range(x.rank)) or _may_start_late(x):
            return None
        if offset:
            x, call = builder.slice(builder.reshape(x, (x.size,)), 0, offset, None), replace(call, strides=(1,))
    indices = dict.fromkeys(range(x.rank), builder.full((), 0, "int64"))
    last = [0] * x.rank
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        dims = [dim for dim, unit in enumerate(call.strides) if x.shape[dim] > 1 and unit and stride % unit == 0]
        if size == 1 or stride == 0:
            continue
        if not dims:
            return None
        dim = max(dims, key=call.strides.__getitem__)
        step = stride // call.strides[dim]
        last[dim] += (size - 1) * step
        indices[dim] = call.op("add", indices[dim], call.op("mul", builder.arange(size, axis, len(shape)), scalar=step))
    for dim in (dim for dim, size in enumerate(x.shape) if last[dim] >= size):
        # A window runs on into the next row, so the rows become one dim.
        if not dim or call.strides[dim - 1] != call.strides[dim] * x.shape[dim]:
            return None
        merged = builder.reshape(x, (*x.shape[: dim - 1], -1, *x.shape[dim + 1 :]))
        return as_strided(replace(call, strides=call.strides[: dim - 1] + call.strides[dim:]), merged, shape, strides)
    return builder.expand(pick(builder, x, indices), shape)


@translates("index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False
) -> Value | None:
    builder = call.builder
    given = [(dim, item) for dim, item in enumerate(indices) if item]
    (dim, first), new = given[0], call.tensor(new)
    if len(given) > 1:
        return _put_one_per_row(call, x, indices, new, accumulate)
    if first.dtype == "bool":
        after = x.rank - dim - first.rank
        if math.prod(new.shape[: max(new.rank - after, 0)]) != 1:
            return None
        new = builder.reshape(new, new.shape[max(new.rank - after, 0) :])
        return call.op(
            "where",
            builder.reshape(first, first.shape + (1,) * after),
            call.op("add", x, new) if accumulate else new,
            x,
        )
    found = progression(array_of(first)) if first.rank == 1 and not accumulate else None
    if not found or found[1] < 0 or found[2] < 1:
        return None
    new = builder.expand(new, (*x.shape[:dim], first.size, *x.shape[dim + 1 :]))
    return overwrite_slice(builder, x, new, dim, found[1], found[2])


def _put_one_per_row(
    call: Call, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool
) -> Value | None:
    """`x[arange(batch), places] = new` as a choice per element, which keeps the samples apart."""
    builder, (rows, places, *others) = call.builder, indices
    if others or not rows or not places or not rows.shape == places.shape == x.shape[:1] or places.dtype == "bool":
        return None
    if progression(array_of(rows)) != (0, 0, 1):
        return None
    places = builder.reshape(wrapped(builder, places, x.shape[1]), (-1,) + (1,) * (x.rank - 1))
    new = builder.with_rank(new, x.rank - 1)
    new = builder.reshape(new, (new.shape[0], 1, *new.shape[1:]))
    chosen = call.op("eq", places, builder.arange(x.shape[1], 1, x.rank))
    return call.op("where", chosen, call.op("add", x, new) if accumulate else new, x)


@translates("slice_scatter")
def slice_scatter(
    call: Call, x: Value, new: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return overwrite_slice(call.builder, x, new, dim % x.rank, range(x.shape[dim])[start:end].start, step)


@translates("select_scatter")
def select_scatter(call: Call, x: Value, new: Value, dim: int, position: int) -> Value:
    shape = list(x.shape)
    shape[dim] = 1
    return slice_scatter(call, x, call.builder.reshape(new, shape), dim, position)


@translates("one_hot")
def one_hot(call: Call, x: Value, classes: int = -1) -> Value:
    return call.op("eq", call.builder.reshape(x, (*x.shape, 1)), call.builder.arange(classes))


@translates("topk")
def topk(call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, ordered: Any = True) -> list[Value]:
    indices = call.op("top_indices", x, k=k, axis=dim % x.rank, **({} if largest else {"largest": False}))
    return [call.op("gather", x, indices, axis=dim % x.rank), indices]
