"""Advanced indexing as slices, embeddings and gathers.

`x[arange(batch), i]` must not become an index into the batch: that would tie every sample to every other.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from planner.frontends.builder import Builder, Value, beneath
from planner.frontends.constants import array_of, progression
from planner.frontends.rewrites.views import inverse


def pick(builder: Builder, x: Value, indices: Mapping[int, Value]) -> Value:
    """Indexes several dims at once. The result has the indices' broadcast shape, and then the other dims of `x`."""
    shape = tuple(np.broadcast_shapes(*(index.shape for index in indices.values())))
    indices = {dim: builder.with_rank(index, len(shape)) for dim, index in indices.items()}
    counted: dict[int, int] = {}
    for dim, index in indices.items():
        if (along := _counts_through(index, x.shape[dim])) is not None and shape[along] == x.shape[dim]:
            counted.setdefault(along, dim)
    aligned = sorted(counted)
    free = [dim for dim in range(len(shape)) if dim not in counted]
    looked_up = [dim for dim in indices if dim not in counted.values()]
    others = [dim for dim in range(x.rank) if dim not in indices]
    front, back = tuple(shape[dim] for dim in aligned), tuple(x.shape[dim] for dim in others)

    flat = None
    for dim in looked_up:
        index = wrapped(builder, indices[dim], x.shape[dim])
        flat = builder.op("add", builder.binary("mul", flat, x.shape[dim]), index) if flat else index
    entries = math.prod(x.shape[dim] for dim in looked_up)
    table = builder.transpose(x, [*(counted[dim] for dim in aligned), *looked_up, *others])
    arranged = (*front, *(shape[dim] for dim in free), *back)
    if not flat:
        result = builder.expand(builder.reshape(table, (*front, *[1] * len(free), *back)), arranged)
    else:
        table, flat = builder.reshape(table, (*front, entries, *back)), builder.transpose(flat, aligned + free)
        rest = flat.shape[len(front) :]
        if math.prod(flat.shape[: len(front)]) == 1:
            result = builder.op("embedding", table, builder.reshape(flat, rest), axis=len(front))
        else:
            flat = builder.reshape(builder.expand(flat, front + rest), (*front, math.prod(rest), *[1] * len(back)))
            result = builder.op(
                "gather", table, builder.expand(flat, (*front, math.prod(rest), *back)), axis=len(front)
            )
        result = builder.expand(builder.reshape(result, (*front, *rest, *back)), arranged)
    return builder.transpose(result, [*inverse(aligned + free), *range(len(shape), result.rank)])


def _counts_through(index: Value, size: int) -> int | None:
    """The dim along which an index is 0, 1, ..., size - 1, if it is nothing else."""
    array = array_of(index) if index.size == size else None
    if array is not None and size == 1:
        return 0 if index.rank else None
    found = progression(array)
    return found[0] if found and found[1:] == (0, 1) else None


def wrapped(builder: Builder, index: Value, size: int) -> Value:
    """Negative indices count from the end. Those that are out of range stay so, for the kernel to refuse."""
    array = array_of(index)
    if beneath(index, "reshape", "expand", "transpose", "slice").op in ("top_indices", "argmax", "argmin") or (
        array is not None and (array >= 0).all()
    ):
        return index
    return builder.op("where", builder.binary("lt", index, 0), builder.binary("add", index, size), index)


def scattered(builder: Builder, name: str, args: list[Any], x: Value, *others: Value) -> Value:
    """An ATen op that changes some of the elements of `x`, and that no device cuts."""
    terms = [" ".join("_" * each.rank) for each in (x, *others, x)]
    notation = f"{', '.join(terms[:-1])} -> {terms[-1]}"
    return builder.op(
        "aten", x, *others, name=f"aten::{name}", args=args, notation=notation, sizes=x.shape, dtype=x.dtype
    )
