"""Ops that rearrange elements. A view must be a chain of first inputs, so that a write to it can be undone."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from planner.errors import CaptureError
from planner.frontends.builder import Number, Value
from planner.frontends.pytorch.aten.registry import Call, translates


@translates("view reshape _unsafe_view _reshape_alias view_as reshape_as flatten unflatten squeeze unsqueeze ravel")
def reshape(call: Call, x: Value, *args: Any) -> Value:
    if call.dtype != x.dtype:
        raise CaptureError(f"it reads the bits of {x.dtype} as {call.dtype}, which a graph cannot express.")
    return call.builder.reshape(x, call.shape)


@translates("expand expand_as broadcast_to")
def expand(call: Call, x: Value, *args: Any, implicit: bool = False) -> Value:
    return call.builder.expand(x, call.shape)


@translates("permute")
def permute(call: Call, x: Value, dims: Sequence[int]) -> Value:
    return call.builder.transpose(x, dims)


@translates("transpose t")
def transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    return call.builder.swap(x, first, second) if x.rank else x


@translates("slice")
def slice_(
    call: Call, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return call.builder.slice(x, dim, start, end, step)


@translates("select")
def select(call: Call, x: Value, dim: int, index: int) -> Value:
    index %= x.shape[dim]
    return call.builder.reshape(call.builder.slice(x, dim, index, index + 1), call.shape)


@translates("unbind")
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(call, x, dim, index) for index in range(x.shape[dim])]


@translates("split split_with_sizes chunk unsafe_split unsafe_chunk unsafe_split_with_sizes")
def split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    bounds = itertools.accumulate((result.shape[dim] for result in call.results), initial=0)
    return [call.builder.slice(x, dim, start, stop) for start, stop in itertools.pairwise(bounds)]


@translates("cat concat concatenate")
def concatenate(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return call.builder.concat([part for part in parts if part.rank == len(call.shape)], dim)


@translates("stack")
def stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    shape = list(call.shape)
    shape[dim] = 1
    return call.builder.concat([call.builder.reshape(part, shape) for part in parts], dim)


@translates("constant_pad_nd")
def pad(call: Call, x: Value, amounts: Sequence[int], value: Number = 0) -> Value:
    pairs = [*zip(amounts[::2], amounts[1::2], strict=True), *[(0, 0)] * x.rank][: x.rank]
    fill = float(value) if x.type.is_float else int(value)
    return call.op("pad", x, padding=pairs[::-1], value=fill) if any(amounts) else x


@translates("repeat")
def repeat(call: Call, x: Value, repeats: Sequence[int]) -> Value:
    x = call.builder.with_rank(x, len(repeats))
    for dim, count in enumerate(repeats):
        x = _repeated(call, x, dim, count, dim) if count != 1 else x
    return x


def _repeated(call: Call, x: Value, dim: int, count: int, new_dim: int) -> Value:
    """Merges `dim` with `count` copies along a new dim, which is just before or after it."""
    builder, before, after = call.builder, x.shape[:new_dim], x.shape[new_dim:]
    shape = (*x.shape[:dim], x.shape[dim] * count, *x.shape[dim + 1 :])
    if x.shape[dim] == 1:
        return builder.expand(x, shape)
    return builder.reshape(builder.expand(builder.reshape(x, (*before, 1, *after)), (*before, count, *after)), shape)


@translates("repeat_interleave")
def repeat_interleave(call: Call, x: Value, count: int, dim: int | None = None, *, output_size: Any = None) -> Value:
    if dim is None:
        x, dim = call.builder.reshape(x, (x.size,)), 0
    return _repeated(call, x, dim % x.rank, count, dim % x.rank + 1)


@translates("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    builder = call.builder
    x = x if dims else builder.reshape(x, (x.size,))
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % max(x.shape[dim], 1)
        x = builder.concat([builder.slice(x, dim, cut, None), builder.slice(x, dim, 0, cut)], dim)
    return builder.reshape(x, call.shape)


@translates("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = call.op("embedding", x, call.op("arange", length=x.shape[dim], start=x.shape[dim] - 1, step=-1), axis=dim)
    return x


@translates("unfold")
def unfold(call: Call, x: Value, dim: int, size: int, step: int) -> Value:
    builder, dim = call.builder, dim % x.rank
    count = call.shape[dim]
    if size == step:
        windows = builder.reshape(
            builder.slice(x, dim, 0, count * size), (*x.shape[:dim], count, size, *x.shape[dim + 1 :])
        )
    else:
        starts = call.op("mul", builder.arange(count, 0, 2), scalar=step)
        windows = call.op("embedding", x, call.op("add", starts, builder.arange(size, 1, 2)), axis=dim)
    return builder.transpose(windows, [*range(dim + 1), *range(dim + 2, x.rank + 1), dim + 1])


@translates("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call, x: Value, factor: int) -> Value:
    images = math.prod(x.shape[:-3])
    if call.name == "pixel_shuffle":
        shape, perm = (call.shape[-3], factor, factor, *x.shape[-2:]), (0, 1, 4, 2, 5, 3)
    else:
        shape, perm = (x.shape[-3], call.shape[-2], factor, call.shape[-1], factor), (0, 1, 3, 5, 2, 4)
    return call.builder.reshape(call.builder.transpose(call.builder.reshape(x, (images, *shape)), perm), call.shape)
