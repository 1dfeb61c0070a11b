"""Ops that rearrange elements."""

import math
from typing import Annotated

from pydantic import Field

from planner.rules.pointwise import Scalar
from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Rule, Window, aligned, checked_axes, numbered, require
from planner.tensors import MAX_RANK, Shape, TensorType, promote

_LINEAR = ((0,),)


@rule("transpose")
def transpose(x: TensorType, *, perm: tuple[int, ...] | None = None) -> Rule:
    """Permutes dims; by default it reverses them."""
    order = checked_axes(perm, x.rank) if perm is not None else tuple(reversed(range(x.rank)))
    require(len(order) == x.rank, f"perm must name all {x.rank} dims.")
    dims = numbered(x.rank)
    output = [dims[dim] for dim in order]
    return Rule.of([dims], output, [x], "view", linear=_LINEAR, saves={0: ()}, passes=(0, 0), attrs={"perm": order})


@rule("reshape")
def reshape(
    x: TensorType, *, shape: Annotated[tuple[Annotated[int, Field(ge=-1)], ...], Field(max_length=MAX_RANK)]
) -> Rule:
    """Where dims merge or split, only the outermost can be cut, in units that are whole on both sides."""
    count, rest = math.prod(x.shape), math.prod(size for size in shape if size != -1)
    require(shape.count(-1) <= 1, "only one size may be -1.")
    shape = tuple(count // max(rest, 1) if size == -1 else size for size in shape)
    require(math.prod(shape) == count, f"{count} elements do not fill the shape {list(shape)}.")
    before = {math.prod(x.shape[:dim]): dim for dim, size in enumerate(x.shape) if size > 1 and count}
    inputs: list[str | None] = [None] * x.rank
    output = numbered(len(shape))
    sizes = dict(zip(output, shape, strict=True))
    windows, whole = {}, set(output)
    for dim, factor in enumerate(output):
        source = before.get(math.prod(shape[:dim]))
        if source is None or (common := math.gcd(shape[dim], x.shape[source])) == 1:
            continue
        inputs[source], sizes[factor] = factor, common
        whole.remove(factor)
        for place, size in (((0, source), x.shape[source]), ((OUTPUT, dim), shape[dim])):
            if size != common:
                windows[place] = Window(unit=size // common)
    return Rule.of(
        [inputs],
        output,
        [x],
        "view",
        sizes=sizes,
        windows=windows,
        whole=whole,
        linear=_LINEAR,
        saves={0: ()},
        passes=(0, 0),
        attrs={"shape": shape},
    )


@rule("expand")
def expand(x: TensorType, *, shape: Shape) -> Rule:
    dims = numbered(len(shape))
    fits = all(size in (1, target) for size, target in zip(reversed(x.shape), reversed(shape), strict=False))
    require(fits, f"it does not broadcast to {list(shape)}.")
    inputs = [factor if size != 1 else None for factor, size in zip(aligned(dims, x), x.shape, strict=True)]
    sizes = dict(zip(dims, shape, strict=True))
    return Rule.of([inputs], dims, [x], "view", sizes=sizes, linear=_LINEAR, saves={0: ()}, passes=(0, 1))


@rule("slice")
def slice_(
    x: TensorType, *, axis: int = 0, start: int = 0, stop: int | None = None, step: Annotated[int, Field(ge=1)] = 1
) -> Rule:
    (axis,) = checked_axes(axis, x.rank)
    taken = range(x.shape[axis])[start:stop:step]
    dims = numbered(x.rank)
    return Rule.of(
        [dims],
        dims,
        [x],
        "view",
        sizes={dims[axis]: len(taken)},
        windows={(0, axis): Window(step, taken.start, taken.start)},
        linear=_LINEAR,
        saves={0: ()},
        passes=(0, 1),
        attrs={"axis": axis, "start": taken.start, "stop": taken.stop},
    )


@rule("concat")
def concat(first: TensorType, *others: TensorType, axis: int = 0) -> Rule:
    operands = (first, *others)
    require(all(other.rank == first.rank for other in others), "the inputs differ in rank.")
    (axis,) = checked_axes(axis, first.rank)
    dims, windows, length = numbered(first.rank), {}, 0
    for position, operand in enumerate(operands):
        windows[position, axis] = Window(before=-length, after=-length)
        length += operand.shape[axis]
    positions = tuple(range(len(operands)))
    return Rule.of(
        [dims] * len(operands),
        dims,
        operands,
        "view",
        dtype=promote(*operands),
        sizes={dims[axis]: length},
        windows=windows,
        linear=(positions,),
        saves=dict.fromkeys(positions, ()),
        passes=(1, 0),
        attrs={"axis": axis},
    )


@rule("pad")
def pad(x: TensorType, *, padding: tuple[tuple[int, int], ...], value: Scalar = 0) -> Rule:
    """Adds `value` before and after each dim. A negative amount removes elements."""
    require(len(padding) == x.rank, f"padding needs a [before, after] pair for each of {x.rank} dims.")
    dims = numbered(x.rank)
    sizes = {factor: size + sum(pair) for factor, size, pair in zip(dims, x.shape, padding, strict=True)}
    require(all(size >= 0 for size in sizes.values()), "the padding removes more than there is.")
    windows = {(0, dim): Window(before=-pair[0], after=-pair[0]) for dim, pair in enumerate(padding) if any(pair)}
    linear = _LINEAR if value == 0 else ()
    return Rule.of([dims], dims, [x], "view", sizes=sizes, windows=windows, linear=linear, saves={0: ()}, passes=(1, 0))
