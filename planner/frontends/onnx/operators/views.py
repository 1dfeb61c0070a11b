"""Shapes, constants, and ops that rearrange elements."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from onnx import TensorProto, numpy_helper

from planner.frontends.builder import Value
from planner.frontends.onnx.files import dtype_of, is_external
from planner.frontends.onnx.operators.registry import Node, Static, supported, translates
from planner.rules.rule import checked_axes


@translates("Constant")
def constant(
    node: Node,
    *,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Value:
    """One with a tensor as its value is read with the initializers."""
    given = (value_float, value_floats, value_int, value_ints)
    (place,) = (place for place, each in enumerate(given) if each is not None)
    return node.constant(given[place], "float32" if place < 2 else "int64")


@translates("ConstantOfShape")
def constant_of_shape(node: Node, shape: Value, *, value: TensorProto | None = None) -> Value:
    if value is None:
        return node.builder.full(node.ints(shape), 0, "float32")
    supported(not is_external(value), "a value in external data")
    return node.builder.full(node.ints(shape), numpy_helper.to_array(value).item(), dtype_of(value.data_type))


@translates("Shape")
def shape_of(node: Node, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return node.constant(np.array(x.shape[start:end], np.int64))


@translates("Size")
def size_of(node: Node, x: Value) -> Value:
    return node.constant(x.size)


@translates("Range")
def range_(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    first, stop, step = map(node.number, (start, limit, delta))
    length = max(math.ceil((stop - first) / step), 0)
    return node.op("arange", length=length, start=first, step=step, dtype=start.dtype)


@translates("Reshape")
def reshape(node: Node, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = [size if size or allowzero else x.shape[dim] for dim, size in enumerate(node.ints(shape))]
    rest = math.prod(size for size in sizes if size != -1)
    return node.builder.reshape(x, (x.size // rest if size == -1 else size for size in sizes))


@translates("Flatten")
def flatten(node: Node, x: Value, *, axis: int) -> Value:
    return node.builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@translates("Squeeze")
def squeeze(node: Node, x: Value, axes: Static | None = None) -> Value:
    dropped = checked_axes(node.ints(axes), x.rank) or [dim for dim, size in enumerate(x.shape) if size == 1]
    return node.builder.reshape(x, (size for dim, size in enumerate(x.shape) if dim not in dropped))


@translates("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Static) -> Value:
    rank, sizes = x.rank + len(node.ints(axes)), iter(x.shape)
    added = checked_axes(node.ints(axes), rank)
    return node.builder.reshape(x, [1 if dim in added else next(sizes) for dim in range(rank)])


@translates("Transpose")
def transpose(node: Node, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return node.builder.transpose(x, perm or reversed(range(x.rank)))


@translates("Expand")
def expand(node: Node, x: Value, shape: Value) -> Value:
    return node.builder.expand(x, np.broadcast_shapes(x.shape, tuple(node.ints(shape))))


@translates("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    for dim, count in zip(range(x.rank), node.ints(repeats), strict=True):
        before, (size, *after) = x.shape[:dim], x.shape[dim:]
        repeated = node.builder.expand(
            node.builder.reshape(x, (*before, 1, size, *after)), (*before, count, size, *after)
        )
        x = node.builder.reshape(repeated, (*before, count * size, *after))
    return x


@translates("Concat")
def concat(node: Node, *parts: Value, axis: int) -> Value:
    return node.builder.concat(parts, axis)


def _parts(node: Node, x: Value, axis: int, lengths: Sequence[int]) -> list[Value]:
    stops = accumulate(lengths)
    return [node.builder.slice(x, axis, stop - length, stop) for length, stop in zip(lengths, stops, strict=True)]


@translates("Split")
def split(node: Node, x: Value, split: Static | None = None, *, axis: int, num_outputs: int = 0) -> tuple[Value, ...]:
    """Without lengths, the last part may be shorter than the others."""
    equal = [-(-x.shape[axis] // node.output_count)] * node.output_count
    return tuple(_parts(node, x, axis, node.ints(split) or equal))


@translates("SplitToSequence")
def split_to_sequence(node: Node, x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> list[Value]:
    lengths = node.ints(split or 1)
    parts = _parts(node, x, axis, lengths if split and split.rank else lengths * -(-x.shape[axis] // lengths[0]))
    return parts if split or keepdims else [squeeze(node, part, [axis]) for part in parts]


@translates("SequenceAt")
def sequence_at(node: Node, parts: list[Value], position: Value) -> Value:
    return parts[int(node.number(position))]


def take(node: Node, x: Value, axis: int, indices: Sequence[int] | np.ndarray) -> Value:
    return node.op("embedding", x, node.constant(np.asarray(indices, np.int64)), axis=axis)


@translates("Slice")
def slice_(
    node: Node, x: Value, starts: Static, ends: Static, axes: Static | None = None, steps: Value | None = None
) -> Value:
    count = len(node.ints(starts))
    dims = checked_axes(node.ints(axes) or range(count), x.rank)
    for dim, start, stop, step in zip(
        dims, node.ints(starts), node.ints(ends), node.ints(steps) or [1] * count, strict=True
    ):
        size = x.shape[dim]
        if step > 0:
            x = node.builder.slice(x, dim, start, stop, step)
        else:
            # Unlike Python, ONNX clamps a start before the first element to that element.
            x = take(node, x, dim, range(size)[max(start, -size) : stop : step])
    return x


@translates("Pad")
def pad(
    node: Node, x: Value, pads: Static, value: Static | None = None, axes: Value | None = None, *, mode: str
) -> Value:
    amounts, dims = node.ints(pads), checked_axes(node.ints(axes) or None, x.rank)
    pairs = dict(zip(dims, zip(amounts[: len(dims)], amounts[len(dims) :], strict=True), strict=True))
    if mode == "constant":
        padding = [pairs.get(dim, (0, 0)) for dim in range(x.rank)]
        return node.op("pad", x, padding=padding, value=node.number(value or 0)) if any(amounts) else x
    supported(mode in ("reflect", "edge", "wrap") and min(amounts, default=0) >= 0, f"{mode} padding by {amounts}")
    for dim, pair in pairs.items():
        x = take(node, x, dim, np.pad(np.arange(x.shape[dim]), pair, mode)) if any(pair) else x  # type: ignore[call-overload]
    return x


@translates("Trilu")
def triangle(node: Node, x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = (node.builder.arange(x.shape[dim], dim, 2) for dim in (-2, -1))
    kept = node.op("le" if upper else "ge", node.op("add", rows, scalar=node.number(k or 0)), columns)
    return node.builder.expand(node.op("where", kept, x, node.builder.full((), 0, x.dtype)), x.shape)


@translates("DepthToSpace")
def depth_to_space(node: Node, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    batch, channels, height, width = x.shape
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    inner, perm = ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    blocks = node.builder.transpose(node.builder.reshape(x, (batch, *inner, height, width)), perm)
    return node.builder.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@translates("SpaceToDepth")
def space_to_depth(node: Node, x: Value, *, blocksize: int) -> Value:
    batch, channels, height, width = x.shape
    blocks = node.builder.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    shape = (batch, channels * blocksize**2, height // blocksize, width // blocksize)
    return node.builder.reshape(node.builder.transpose(blocks, (0, 3, 5, 1, 2, 4)), shape)
