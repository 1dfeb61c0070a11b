"""Where a tile lies in its tensor as the model has it, when the program cuts another view of that tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from planner.layouts.layout import Span
from spmd_runtime.tiles import slices

Box = tuple[Span, ...]


class Region(NamedTuple):
    """A box of the model's tensor that a tile holds."""

    box: Box
    merged_shape: tuple[int, ...]
    """A view of the tile in which the box is one slice."""
    within: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box)

    def of(self, tile: Tensor) -> Tensor:
        """The region's elements in a contiguous tile, as a view."""
        return tile.view(self.merged_shape)[slices(self.within)].view(self.shape)


def regions(shape: tuple[int, ...], view_shape: tuple[int, ...], view_box: Box) -> list[Region]:
    """A box of `view_shape` as boxes of `shape`, which has the same elements in row-major order."""
    if any(stop <= start for start, stop in view_box):
        return []
    merged_shape, choices = [], []
    for dims, view_dims in _matching_dims(shape, view_shape):
        offset, parts = 0, []
        for run in _runs(view_shape[view_dims], view_box[view_dims]):
            for box in _boxes(shape[dims], *run):
                length = math.prod(stop - start for start, stop in box)
                parts.append((box, (offset, offset := offset + length)))
        merged_shape.append(offset)
        choices.append(parts)
    return [
        Region(tuple(span for box, _ in parts for span in box), tuple(merged_shape), tuple(span for _, span in parts))
        for parts in itertools.product(*choices)
    ]


def _matching_dims(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of dims that hold the same number of elements in both shapes."""
    start = other_start = 0
    while start < len(first) or other_start < len(second):
        stop, other_stop = min(start + 1, len(first)), min(other_start + 1, len(second))
        while (difference := math.prod(first[start:stop]) - math.prod(second[other_start:other_stop])) != 0:
            stop, other_stop = stop + (difference < 0), other_stop + (difference > 0)
        yield slice(start, stop), slice(other_start, other_stop)
        start, other_start = stop, other_stop


def _runs(shape: tuple[int, ...], box: Box) -> Iterator[Span]:
    """The box as ranges of flat indices."""
    if all(span == (0, size) for span, size in zip(box[1:], shape[1:], strict=True)):
        start, stop = box[0] if box else (0, 1)
        yield start * math.prod(shape[1:]), stop * math.prod(shape[1:])
        return
    for index in range(*box[0]):
        base = index * math.prod(shape[1:])
        yield from ((base + start, base + stop) for start, stop in _runs(shape[1:], box[1:]))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """A range of flat indices as boxes, in order."""
    if not shape:
        yield ()
        return
    row_length = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_length)
        if column == 0 and (rows := (stop - start) // row_length):
            yield ((row, row + rows), *((0, size) for size in shape[1:]))
            start += rows * row_length
        else:
            length = min(stop - start, row_length - column)
            yield from (((row, row + 1), *box) for box in _boxes(shape[1:], column, column + length))
            start += length
