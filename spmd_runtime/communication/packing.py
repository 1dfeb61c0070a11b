"""Lays boxes of several tensors out in one flat buffer, with a segment for each member of a group."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from planner.layouts.layout import Span
from spmd_runtime.tiles import slices

Box = tuple[Span, ...]
Shape = tuple[int, ...]


class _Copy(NamedTuple):
    """A box, and its place in the buffer."""

    box: tuple[slice, ...]
    shape: Shape
    start: int
    stop: int


class _Stripes(NamedTuple):
    """A tensor that the members share equally and in order along a dim, so that one strided copy moves it."""

    dim: int
    start: int
    stop: int
    """Within each segment."""


def elements(box: Box) -> int:
    return math.prod(stop - start for start, stop in box)


class Packing:
    def __init__(self, shapes: Sequence[Shape], boxes: Sequence[Sequence[Sequence[Box]]], segment: int | None = None):
        """`boxes` is by tensor and member. With `segment`, every member's is padded to that many elements."""
        self.shapes, self.members = shapes, len(boxes[0])
        self.counts = [sum(elements(box) for part in boxes for box in part[member]) for member in range(self.members)]
        self.is_padded = segment is not None and any(count != segment for count in self.counts)
        self.counts = self.counts if segment is None else [segment] * self.members
        self._covered = [sum(elements(box) for own in part for box in own) for part in boxes]
        dims = [_striped_dim(shape, part) for shape, part in zip(shapes, boxes, strict=True)]
        is_regular = len(set(self.counts)) == 1
        self._places: list[_Stripes | list[_Copy]] = [[] for _ in shapes]
        # Both ends put the tensors in the given order, so stripes need equal offsets in all segments.
        starts, offsets = list(accumulate(self.counts, initial=0)), [0] * self.members
        for number, (dim, part) in enumerate(zip(dims, boxes, strict=True)):
            copies, is_level, first = [], is_regular and len(set(offsets)) == 1, min(offsets, default=0)
            for member, own in enumerate(part):
                for box in own:
                    start, shape = starts[member] + offsets[member], tuple(stop - start for start, stop in box)
                    copies.append(_Copy(slices(box), shape, start, start + math.prod(shape)))
                    offsets[member] += math.prod(shape)
            self._places[number] = _Stripes(dim, first, offsets[0]) if dim is not None and is_level else copies
        place = self._places[0]
        self._is_flat = (
            len(shapes) == 1
            and not self.is_padded
            and isinstance(place, _Stripes)
            and math.prod(shapes[0][: place.dim]) == 1
        )
        """The buffer is the one tensor, as it is."""

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """It may be a view of a tensor."""
        if self._is_flat:
            return tensors[0].reshape(-1)
        flat = (tensors[0].new_zeros if self.is_padded else tensors[0].new_empty)(sum(self.counts))
        for tensor, place in zip(tensors, self._places, strict=True):
            if isinstance(place, _Stripes):
                packed, striped = self._stripes(flat, tensor, place)
                packed.copy_(striped)
            else:
                for index, shape, start, stop in place:
                    flat[start:stop].view(shape).copy_(tensor[index])
        return flat

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """For boxes that do not overlap. What none covers is zero, and a tensor may be a view of the buffer."""
        if self._is_flat:
            return [flat.view(self.shapes[0])]
        if self.members == 1 and all(isinstance(place, _Stripes) for place in self._places):
            return [
                flat[place[1] : place[2]].view(shape) for place, shape in zip(self._places, self.shapes, strict=True)
            ]
        tensors = [
            (flat.new_empty if covered == math.prod(shape) else flat.new_zeros)(shape)
            for shape, covered in zip(self.shapes, self._covered, strict=True)
        ]
        self.unpack_into(tensors, flat, add=False)
        return tensors

    def unpack_into(self, tensors: Sequence[Tensor], flat: Tensor, add: bool) -> None:
        put = Tensor.add_ if add else Tensor.copy_
        for tensor, place in zip(tensors, self._places, strict=True):
            if isinstance(place, _Stripes):
                packed, striped = self._stripes(flat, tensor, place)
                put(striped, packed)
            else:
                for index, shape, start, stop in place:
                    put(tensor[index], flat[start:stop].view(shape))

    def _stripes(self, flat: Tensor, tensor: Tensor, place: _Stripes) -> tuple[Tensor, Tensor]:
        striped = tensor[None] if self.members == 1 else tensor.unflatten(place.dim, (self.members, -1))
        striped = striped.movedim(place.dim, 0)
        return flat.view(self.members, -1)[:, place.start : place.stop].view(striped.shape), striped


def _striped_dim(shape: Shape, boxes: Sequence[Sequence[Box]]) -> int | None:
    whole = tuple((0, size) for size in shape)
    if not boxes or any(len(own) != 1 for own in boxes):
        return None
    if len(boxes) == 1:
        return 0 if boxes[0][0] == whole else None
    for dim, size in enumerate(shape):
        step = size // len(boxes)
        stripes = ((*whole[:dim], (at * step, (at + 1) * step), *whole[dim + 1 :]) for at in range(len(boxes)))
        if step * len(boxes) == size and all(own[0] == stripe for own, stripe in zip(boxes, stripes, strict=True)):
            return dim
    return None
