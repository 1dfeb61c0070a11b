"""Routes between any two layouts: named collectives where they fit, else an exchange of box overlaps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.layouts.exchange import received_elements
from planner.layouts.layout import COPY, PARTIAL, Cut, Layout
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh, common_refinement
from planner.program import MoveKind
from planner.tensors import TensorType

NEAR_TIE = 1.02
"""Among routes this close in time, the one with the fewest bytes wins."""

Shape = tuple[int, ...]


class Hop(NamedTuple):
    kind: MoveKind
    source: Layout
    target: Layout
    axes: tuple[int, ...]
    """Of the source's mesh. Data moves only between devices that differ along them."""
    recv_elements: float
    """The most that any device receives."""


Route = tuple[Hop, ...]


def route_s(hops: Route, tensor: TensorType, links: Links) -> float:
    return sum(
        links.seconds(hop.kind, hop.source.mesh, hop.axes, hop.recv_elements * tensor.item_bytes)
        for hop in hops
        if hop.kind != "local"
    )


@lru_cache(maxsize=65_536)
def route(tensor: TensorType, source: Layout, target: Layout, links: Links, fewest_bytes: bool = False) -> Route:
    """The fastest route, or the one with the fewest bytes. It is empty if the devices already hold the target."""
    routes = _routes(tensor.shape, source.values_only().canonical(), target.values_only().canonical())
    if not fewest_bytes and len(routes) > 1:
        times = [route_s(hops, tensor, links) for hops in routes]
        routes = tuple(hops for hops, time in zip(routes, times, strict=True) if time <= min(times) * NEAR_TIE)
    return min(routes, key=lambda hops: sum(hop.recv_elements for hop in hops))


@lru_cache(maxsize=65_536)
def _routes(shape: Shape, source: Layout, target: Layout) -> tuple[Route, ...]:
    """Correct routes, the preferred ones first."""
    if source == target:
        return ((),)
    if mesh := _common_mesh(source, target):
        source, target = source.on(mesh) or source, target.on(mesh) or target
    named = _named(shape, source, target) if mesh else None
    if named is not None and all(hop.kind == "local" for hop in named):
        return ((Hop("local", source, target, (), 0),),)
    routes = [] if named is None else [named]
    if named is not None and _is_minimal(named):
        return (named,)
    routes.append((_exchange(shape, source, target),))
    for first in _reductions(shape, source, target):
        routes += [(first, *rest) for rest in _routes(shape, first.target.canonical(), target.canonical())]
    return tuple(routes)


def _is_minimal(hops: Route) -> bool:
    """A single named collective between tiles that nest cannot be beaten."""
    return sum(hop.kind != "local" for hop in hops) == 1


def _common_mesh(source: Layout, target: Layout) -> Mesh | None:
    """A layout that is the same on every device fits any order of devices."""
    meshes = [layout.mesh for layout in (source, target) if layout.cut_axes or layout.partial]
    return common_refinement(meshes or [source.mesh])


def _named(shape: Shape, source: Layout, target: Layout) -> Route | None:
    """Shrinks first and grows last: slice, reduce-scatter, all-to-all, all-reduce, all-gather, pad."""
    before, after = source.states(), target.states()
    kinds: list[MoveKind] = ["local", "reduce_scatter", "all_to_all", "all_reduce", "all_gather", "local"]
    phases: list[list[int]] = [[] for _ in kinds]
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if old != new:
            to_cut = {COPY: 0, PARTIAL: 1}.get(old, 2)
            phases[5 if new == PARTIAL else to_cut if new != COPY else 3 if old == PARTIAL else 4].append(axis)
    layouts, states = [source], list(before)
    moves = [(kind, tuple(axes)) for kind, axes in zip(kinds, phases, strict=True) if axes]
    for _, axes in moves:
        for axis in axes:
            states[axis] = after[axis]
        layouts.append(_in_between(layouts[-1], target, states))
    if layouts[-1] != target:
        return None
    hops = []
    for (kind, axes), (old_layout, new_layout) in zip(moves, pairwise(layouts), strict=True):
        dims = zip(shape, old_layout.cuts, new_layout.cuts, strict=True)
        if not all(_stays_in_group(size, old, new, source.mesh, axes) for size, old, new in dims):
            return None
        hops.append(hop_of(kind, shape, old_layout, new_layout, axes))
    return tuple(hops)


def _in_between(current: Layout, target: Layout, states: list[int]) -> Layout:
    cuts = []
    for dim, (old, new) in enumerate(zip(current.cuts, target.cuts, strict=True)):
        axes = tuple(dict.fromkeys(axis for axis in old.axes + new.axes if states[axis] == dim))
        cuts.append(old if axes == old.axes else new if axes == new.axes else Cut(axes))
    return Layout(current.mesh, tuple(cuts), tuple(axis for axis, state in enumerate(states) if state == PARTIAL))


def _stays_in_group(size: int, old: Cut, new: Cut, mesh: Mesh, axes: tuple[int, ...]) -> bool:
    """Whether each group along `axes` covers one and the same span of a dim before and after, without overlaps."""
    if old == new:
        return True
    kept = tuple(axis for axis in old.axes if axis not in axes)
    if old.mirrored or new.mirrored or old.axes[: len(kept)] != kept or new.axes[: len(kept)] != kept:
        return False
    if (
        old.tiles is None
        and new.tiles is None
        and not (kept and (size % mesh.count(old.axes) or size % mesh.count(new.axes)))
    ):
        return True
    covers = []
    for cut in (old, new):
        count = mesh.count(cut.axes)
        starts, stops = np.array([cut.spans(size, count, tile)[0] for tile in range(count)]).T
        lengths = stops - starts
        if lengths.sum() != size or ((starts != np.cumsum(lengths) - lengths) & (lengths > 0)).any():
            return False
        covers.append(lengths.reshape(mesh.count(kept), -1).sum(1))
    return bool(np.array_equal(*covers))


@lru_cache(maxsize=65_536)
def hop_of(kind: MoveKind, shape: Shape, source: Layout, target: Layout, axes: tuple[int, ...]) -> Hop:
    size = source.mesh.count(axes)
    if kind == "local":
        return Hop(kind, source, target, (), 0)
    if kind == "all_reduce":
        return Hop(kind, source, target, axes, 2 * (size - 1) * source.largest_elements(shape) / size)
    if kind == "reduce_scatter":
        return Hop(kind, source, target, axes, (size - 1) * target.largest_elements(shape))
    if _is_even(shape, source) and _is_even(shape, target):
        if kind == "all_gather":
            return Hop(kind, source, target, axes, (size - 1) * source.largest_elements(shape))
        if kind == "all_to_all" and len(axes) == 1:
            return Hop(kind, source, target, axes, (size - 1) * source.largest_elements(shape) // size)
    return Hop(kind, source, target, axes, int(received_elements(shape, source, target).max()))


def _is_even(shape: Shape, layout: Layout) -> bool:
    cuts = zip(layout.cuts, shape, layout.counts, strict=True)
    return all(cut.is_plain and size % count == 0 for cut, size, count in cuts)


def _exchange(shape: Shape, source: Layout, target: Layout) -> Hop:
    received = int(received_elements(shape, source, target).max())
    if not received:
        return Hop("local", source, target, (), 0)
    axes = {*source.cut_axes, *source.partial}
    if source.mesh != target.mesh:
        return Hop("exchange", source, target, tuple(sorted(axes)), received)
    pairs = list(zip(source.cuts, target.cuts, strict=True))
    axes -= {*target.partial, *(axis for old, new in pairs if old == new for axis in old.axes)}
    same_grid = source.partial == target.partial and all(old.axes == new.axes for old, new in pairs)
    is_halo = same_grid and any(_overlaps(cut) for pair in pairs for cut in pair if pair[0] != pair[1])
    return Hop("halo" if is_halo else "exchange", source, target, tuple(sorted(axes)), received)


def _overlaps(cut: Cut) -> bool:
    tiles = [tile for tile in cut.tiles or () if tile[0] < tile[1]]
    return any(after[0] < before[1] for before, after in pairwise(tiles))


def _reductions(shape: Shape, source: Layout, target: Layout) -> Iterator[Hop]:
    """First hops that finish the source's sums, so that an exchange has only one term to move."""
    axes = tuple(axis for axis in source.partial if source.mesh != target.mesh or axis not in target.partial)
    if not axes:
        return
    summed = replace(source, partial=tuple(axis for axis in source.partial if axis not in axes))
    yield hop_of("all_reduce", shape, source, summed, axes)
    for dim, (size, cut) in enumerate(zip(shape, source.cuts, strict=True)):
        finer = Cut(cut.axes + axes)
        if size > 1 and _stays_in_group(size, cut, finer, source.mesh, axes):
            scattered = replace(summed, cuts=(*source.cuts[:dim], finer, *source.cuts[dim + 1 :]))
            yield hop_of("reduce_scatter", shape, source, scattered, axes)
