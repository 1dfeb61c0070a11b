"""A layout gives each mesh axis one of four states.

    S  the axis cuts a dim                     its gradient is cut alike
    P  the devices hold terms of a sum         its gradient is a full copy (R)
    I  the devices hold copies                 each gets the whole gradient
    R  the devices hold copies                 each gets a term of the gradient (P)

The backward of the reshard A -> B is the reshard B.dual() -> A.dual(), so no backward is written per strategy.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from planner.layouts.mesh import AxisMap, Mesh

Span = tuple[int, int]
COPY, SHARED, PARTIAL = -1, -2, -3
"""The states I, R and P as numbers. The state S is the dim that the axis cuts."""


def chunks(size: int, count: int) -> tuple[Span, ...]:
    """Tiles of `ceil(size / count)`, the last ones short or empty, as `torch.chunk` and XLA cut."""
    step = -(-size // count)
    return tuple((min(tile * step, size), min((tile + 1) * step, size)) for tile in range(count))


@dataclass(frozen=True, slots=True)
class Cut:
    """How one dim is cut."""

    axes: tuple[int, ...] = ()
    """Major first. Together they number the tiles."""
    tiles: tuple[Span, ...] | None = None
    """Explicit tiles, where `chunks` does not give them. They may overlap, as halos do, or leave holes."""
    mirrored: bool = False
    """Of 2n equal chunks, tile i holds chunk i and then chunk 2n-1-i, which balances causal attention."""

    @property
    def is_plain(self) -> bool:
        return self.tiles is None and not self.mirrored

    def spans(self, size: int, count: int, tile: int) -> tuple[Span, ...]:
        """The parts of the dim that a tile holds, in the order in which it stores them."""
        if self.tiles is not None:
            return (self.tiles[tile],)
        if self.mirrored:
            step = size // (2 * count)
            return (tile * step, (tile + 1) * step), (size - (tile + 1) * step, size - tile * step)
        step = -(-size // count)
        return ((min(tile * step, size), min((tile + 1) * step, size)),)

    def longest(self, size: int, count: int) -> int:
        return -(-size // count) if self.tiles is None else max(stop - start for start, stop in self.tiles)

    @classmethod
    def with_tiles(cls, axes: tuple[int, ...], tiles: Iterable[Span], size: int) -> "Cut":
        """Keeps the tiles only if `chunks` would give others."""
        given = tuple((start, stop) if stop > start else (size, size) for start, stop in tiles)
        return cls(axes, None if given == chunks(size, len(given)) else given)


WHOLE = Cut()


@dataclass(frozen=True)
class Layout:
    """Lowering asks a few layouts for the same things thousands of times, so they remember the answers."""

    mesh: Mesh
    cuts: tuple[Cut, ...]
    """One for each dim of the tensor."""
    partial: tuple[int, ...] = ()
    """The axes in state P."""
    shared: tuple[int, ...] = ()
    """The axes in state R. Only planning tells R from I: a program's layouts have none."""

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        """Without what it remembers, since hashes differ between processes."""
        return Layout, (self.mesh, self.cuts, self.partial, self.shared)

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.cuts, self.partial, self.shared))

    @cached_property
    def _relatives(self) -> tuple["Layout", "Layout"]:
        dual = Layout(self.mesh, self.cuts, self.shared, self.partial) if self.shared or self.partial else self
        return dual, Layout(self.mesh, self.cuts, self.partial) if self.shared else self

    @classmethod
    def replicated(cls, mesh: Mesh, rank: int) -> "Layout":
        return cls(mesh, (WHOLE,) * rank)

    @classmethod
    def from_states(cls, mesh: Mesh, rank: int, states: Sequence[int]) -> "Layout":
        """Where several axes cut one dim, the outer one is the major one."""

        def axes(wanted: int) -> tuple[int, ...]:
            return tuple(axis for axis, state in enumerate(states) if state == wanted)

        return cls(mesh, tuple(Cut(axes(dim)) for dim in range(rank)), axes(PARTIAL), axes(SHARED))

    def states(self) -> tuple[int, ...]:
        states = {axis: dim for dim, cut in enumerate(self.cuts) for axis in cut.axes}
        states |= dict.fromkeys(self.partial, PARTIAL) | dict.fromkeys(self.shared, SHARED)
        return tuple(states.get(axis, COPY) for axis in range(len(self.mesh.shape)))

    @property
    def is_regular(self) -> bool:
        """Whether `states` tells all about it."""
        return all(cut.is_plain and list(cut.axes) == sorted(cut.axes) for cut in self.cuts)

    @property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(axis for cut in self.cuts for axis in cut.axes)

    @property
    def copy_axes(self) -> tuple[int, ...]:
        """The axes along which devices hold the same values."""
        used = (*self.cut_axes, *self.partial)
        return tuple(axis for axis in range(len(self.mesh.shape)) if axis not in used)

    @property
    def counts(self) -> tuple[int, ...]:
        """The number of tiles of each dim."""
        return tuple(self.mesh.count(cut.axes) for cut in self.cuts)

    def dual(self) -> "Layout":
        """The layout of the gradient."""
        return self._relatives[0]

    def values_only(self) -> "Layout":
        """Without the difference between I and R, which concerns only gradients."""
        return self._relatives[1]

    def spans(self, shape: tuple[int, ...], device: int) -> tuple[tuple[Span, ...], ...]:
        """For each dim, the parts that a device holds. Only a mirrored cut has more than one."""
        return tuple(
            cut.spans(size, self.mesh.count(cut.axes), int(self.mesh.index(cut.axes)[device]))
            for cut, size in zip(self.cuts, shape, strict=True)
        )

    def box(self, shape: tuple[int, ...], device: int) -> tuple[Span, ...]:
        """The slice that a device holds. Inputs, parameters and outputs are never mirrored, so they have one."""
        return tuple(span for (span,) in self.spans(shape, device))

    def local_shape(self, shape: tuple[int, ...], device: int) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in spans) for spans in self.spans(shape, device))

    def largest_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(cut.longest(size, self.mesh.count(cut.axes)) for cut, size in zip(self.cuts, shape, strict=True))

    def largest_elements(self, shape: tuple[int, ...]) -> int:
        return math.prod(self.largest_shape(shape))

    def renumbered(self, mesh: Mesh, parts: AxisMap) -> "Layout":
        def moved(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(part for axis in axes for part in parts[axis])

        cuts = tuple(replace(cut, axes=moved(cut.axes)) if cut.axes else cut for cut in self.cuts)
        return Layout(mesh, cuts, tuple(sorted(moved(self.partial))), tuple(sorted(moved(self.shared))))

    def on(self, mesh: Mesh) -> "Layout | None":
        """The same layout on another mesh, if that mesh can express it."""
        if mesh == self.mesh:
            return self
        coarse = self.canonical()
        if not (coarse.cut_axes or coarse.partial or coarse.shared):
            return Layout(mesh, coarse.cuts)
        parts = mesh.refining(coarse.mesh)
        return None if parts is None else coarse.renumbered(mesh, parts)

    def canonical(self) -> "Layout":
        """The same layout on the coarsest mesh, in natural order if it can be, so that equal ones compare equal."""
        return _canonical(self)


def nested_cut(size: int, mesh: Mesh, outer: Cut, inner_axes: tuple[int, ...]) -> Cut:
    """Cuts each tile of `outer` again, as DTensor does."""
    outer_count, inner_count = mesh.count(outer.axes), mesh.count(inner_axes)
    if outer.is_plain and (outer_count == 1 or size % (outer_count * inner_count) == 0):
        return Cut(outer.axes + inner_axes)
    spans = (outer.spans(size, outer_count, tile)[0] for tile in range(outer_count))
    tiles = [(start + a, start + b) for start, stop in spans for a, b in chunks(stop - start, inner_count)]
    return Cut.with_tiles(outer.axes + inner_axes, tiles, size)


@lru_cache(maxsize=65_536)
def _canonical(layout: Layout) -> Layout:
    if layout.mesh.order is not None and (natural := layout.mesh.in_natural_order()):
        layout = layout.renumbered(*natural)
    mesh = layout.mesh
    if mesh.count((*layout.cut_axes, *layout.partial, *layout.shared)) == 1:
        mesh = Mesh(mesh.shape)
    roles: dict[int, tuple[object, int]] = dict.fromkeys(layout.partial, ("P", 0))
    roles |= dict.fromkeys(layout.shared, ("R", 0))
    live = [axis for axis, size in enumerate(mesh.shape) if size > 1]
    for dim, cut in enumerate(layout.cuts):
        # Neighbours on the mesh merge only if they are also neighbours, in the same order, in the cut.
        roles |= {axis: (dim, live.index(axis) - place) for place, axis in enumerate(a for a in cut.axes if a in live)}
    shape: list[int] = []
    parts: list[tuple[int, ...]] = [()] * len(mesh.shape)
    for place, axis in enumerate(live):
        if place and roles.get(axis) == roles.get(live[place - 1]):
            shape[-1] *= mesh.shape[axis]
        else:
            parts[axis] = (len(shape),)
            shape.append(mesh.shape[axis])
    return layout.renumbered(Mesh(tuple(shape), mesh.order), tuple(parts))
