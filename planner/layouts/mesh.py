"""The devices of one pipeline stage, arranged as a grid."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
AxisMap = tuple[tuple[int, ...], ...]
"""For each axis of one mesh, the axes of another that make it up, major first."""


@dataclass(frozen=True, slots=True)
class Mesh:
    shape: tuple[int, ...]
    order: tuple[int, ...] | None = None
    """The device at each position, row-major. None counts up from 0, so the last axis joins the closest devices."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def devices(self) -> Ints:
        """The device ids, in the mesh's shape."""
        return (np.arange(self.size) if self.order is None else np.array(self.order)).reshape(self.shape)

    def index(self, axes: tuple[int, ...]) -> Ints:
        """For each device, its position along the given axes, the first being the major one."""
        return _index(self, axes)

    def groups(self, axes: tuple[int, ...]) -> Ints:
        """One row for each set of devices that differ only along the given axes, ordered by `index(axes)`."""
        others = [axis for axis in range(len(self.shape)) if axis not in axes]
        return self.devices().transpose([*others, *axes]).reshape(-1, self.count(axes))

    def refining(self, coarse: "Mesh") -> AxisMap | None:
        """How this mesh's axes make up those of a coarser one, if they do."""
        if self.order != coarse.order or self.size != coarse.size:
            return None
        parts = tuple(
            tuple(
                axis
                for axis, fine in enumerate(self.strides)
                if stride <= fine < stride * size and self.shape[axis] > 1
            )
            for size, stride in zip(coarse.shape, coarse.strides, strict=True)
        )
        return parts if tuple(map(self.count, parts)) == coarse.shape else None

    def in_natural_order(self) -> tuple["Mesh", AxisMap] | None:
        """The same groups on a mesh without an explicit order, if the order is a transposed count."""
        devices = self.devices()
        digits = []
        for axis in range(len(self.shape)):
            line = np.moveaxis(devices, axis, 0).reshape(self.shape[axis], -1)[:, 0]
            while len(line) > 1:
                stride = int(line[1])
                breaks = np.flatnonzero(line != stride * np.arange(len(line)))
                size = int(breaks[0]) if len(breaks) else len(line)
                if size < 2 or len(line) % size:
                    return None
                digits.append((axis, size, stride))
                line = line[::size]
        ranked = sorted(digits, key=lambda digit: -digit[2])
        natural = Mesh(tuple(size for _, size, _ in ranked))
        parts = tuple(
            tuple(ranked.index(digit) for digit in reversed(digits) if digit[0] == axis)
            for axis in range(len(self.shape))
        )
        rebuilt = natural.devices().transpose([axis for part in parts for axis in part])
        return (natural, parts) if np.array_equal(rebuilt.ravel(), devices.ravel()) else None


@lru_cache(maxsize=1024)
def _index(mesh: Mesh, axes: tuple[int, ...]) -> Ints:
    index = np.empty(mesh.size, np.int64)
    index[mesh.groups(axes)] = np.arange(mesh.count(axes))
    index.flags.writeable = False
    return index


def common_refinement(meshes: Iterable[Mesh]) -> Mesh | None:
    """The coarsest mesh that refines all of the given ones, if there is one."""
    distinct = set(meshes)
    if len({(mesh.order, mesh.size) for mesh in distinct}) != 1:
        return None
    some = next(iter(distinct))
    strides = sorted({1, some.size, *(stride for mesh in distinct for stride in mesh.strides)}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    return Mesh(tuple(outer // inner for outer, inner in pairwise(strides)), some.order)
