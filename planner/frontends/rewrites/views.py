"""Shortens chains of views. Fewer merged dims also leave the search more dims to cut."""

import itertools
import math
from collections.abc import Sequence

from planner.frontends.builder import Builder, Value


def groups(coarse: Sequence[int], fine: Sequence[int]) -> list[range] | None:
    """For each coarse dim, the fine dims that it merges, if the shapes are related that way."""
    found, start = [], 0
    for size in coarse:
        stop = start + (size == 1 and start < len(fine) and fine[start] == 1)
        while math.prod(fine[start:stop]) < size and stop < len(fine):
            stop += 1
        if math.prod(fine[start:stop]) != size or size == 0:
            return None
        found.append(range(start, stop))
        start = stop
    return [*found[:-1], range(found[-1].start, len(fine))] if found else None


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def merge_reshapes(builder: Builder, value: Value) -> Value | None:
    if value.input.op == "reshape" or value.input.shape == value.shape:
        return builder.reshape(value.input.input if value.input.op == "reshape" else value.input, value.shape)
    return None


def merge_transposes(builder: Builder, value: Value) -> Value | None:
    x, perm = value.input, value["perm"]
    if x.op == "transpose":
        return builder.transpose(x.input, (x["perm"][dim] for dim in perm))
    moved = [dim for dim in perm if x.shape[dim] != 1]
    return builder.reshape(x, value.shape) if moved == sorted(moved) and (x.constant or len(moved) < 2) else None


def split_before_transpose(builder: Builder, value: Value) -> Value | None:
    """reshape, transpose, splitting reshape -> reshape, transpose."""
    middle = value.input
    if middle.op != "transpose" or middle.input.op != "reshape" or not (parts := groups(middle.shape, value.shape)):
        return None
    if not parts[0] or not parts[middle["perm"].index(0)]:
        # Dropping a first dim of size 1 is a flattening, which `unflatten` moves the other way.
        return None
    order = list(itertools.chain.from_iterable(parts[dim] for dim in inverse(middle["perm"])))
    return builder.transpose(builder.reshape(middle.input, (value.shape[dim] for dim in order)), inverse(order))


def merge_after_transpose(builder: Builder, value: Value) -> Value | None:
    """transpose, merging reshape, transpose -> transpose, reshape."""
    middle = value.input
    if middle.op != "reshape" or middle.input.op != "transpose":
        return None
    if not (parts := groups(middle.shape, middle.input.shape)):
        return None
    order = itertools.chain.from_iterable(parts[dim] for dim in value["perm"])
    return builder.reshape(builder.transpose(middle.input, order), value.shape)


def merge_slices(builder: Builder, value: Value) -> Value | None:
    x, axis = value.input, value["axis"]
    if x.shape == value.shape:
        return x
    taken = slice(value["start"], value["stop"], value["step"])
    if x.op == "slice" and x["axis"] == axis:
        both = range(x["start"], x["stop"], x["step"])[taken]
        return builder.slice(x.input, axis, both.start, both.stop, both.step)
    if x.op == "concat" and x["axis"] == axis:
        offset = 0
        for part in x.inputs:
            if offset <= taken.start and taken.stop <= offset + part.shape[axis]:
                return builder.cast(
                    builder.slice(part, axis, taken.start - offset, taken.stop - offset, taken.step), x.dtype
                )
            offset += part.shape[axis]
    if x.op == "pad" and taken.step == 1 and taken.start < x["padding"][axis][0] + x.input.shape[axis]:
        low, high = x["padding"][axis]
        if taken.stop > low and min(low, high) >= 0:
            padding = list(x["padding"])
            padding[axis] = (low - taken.start, high - (x.shape[axis] - taken.stop))
            return builder.like(x, x.input, padding=padding) if any(map(any, padding)) else x.input
    return None


def absorb_transposes(builder: Builder, value: Value) -> Value | None:
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        x = value.inputs[position]
        if x.op == "transpose" and x["perm"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2):
            inputs = [x.input if index == position else other for index, other in enumerate(value.inputs)]
            return builder.like(value, *inputs, **{flag: not value[flag]})
    return None
