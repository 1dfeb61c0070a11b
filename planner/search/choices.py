"""Sets of layouts as arrays, and the table of reshard times between two sets."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from cost_models import stream_s
from planner.layouts.layout import COPY, PARTIAL, SHARED, Layout
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh
from planner.layouts.routes import route, route_s
from planner.pricing.kernels import received_share
from planner.tensors import TensorType

Floats = NDArray[np.float64]
Row = tuple[int, ...]

# What one mesh axis does in a reshard, and two marks on the reshard as a whole.
_STAY, _SLICE, _REDUCE_SCATTER, _ALL_TO_ALL, _ALL_REDUCE, _ALL_GATHER, _PAD, _MASK = range(8)
_MISNESTED, _FORBIDDEN = 1, 2
_TIE_BREAK_S = 1e-10
"""Charged for a free change of layout, so that a plan has none without need."""


@dataclass(frozen=True, eq=False)
class States:
    """A row of `Layout.states` for each option. They hold no sizes, so all meshes with as many axes share them."""

    rows: tuple[Row, ...]
    array: NDArray[np.int64]


@lru_cache(maxsize=16_384)
def states_of(rows: tuple[Row, ...], axes: int) -> States:
    return States(rows, np.array(rows, np.int64).reshape(len(rows), axes))


@dataclass(frozen=True, slots=True)
class Choices:
    """A layout for each option of a node: first those that `states` can tell, then others, which come from pins."""

    states: States
    foreign: tuple[Layout, ...] = ()
    is_pinned: bool = False

    def __len__(self) -> int:
        return len(self.states.rows) + len(self.foreign)

    @classmethod
    def pinned(cls, layouts: Sequence[Layout], mesh: Mesh, is_read: bool = True) -> "Choices":
        """A reader of a partial sum stays foreign, since only a pin may ask a reshard to make one."""
        native = [layout.on(mesh) for layout in layouts]
        rows = [
            layout.states() for layout in native if layout and layout.is_regular and not (is_read and layout.partial)
        ]
        if len(rows) == len(layouts):
            return cls(states_of(tuple(rows), len(mesh.shape)), (), True)
        return cls(states_of((), len(mesh.shape)), tuple(layout.canonical() for layout in layouts), True)

    def layout(self, option: int, mesh: Mesh, rank: int) -> Layout:
        rows = self.states.rows
        return _layout(mesh, rank, rows[option]) if option < len(rows) else self.foreign[option - len(rows)]

    def layouts(self, mesh: Mesh, rank: int) -> list[Layout]:
        return [self.layout(option, mesh, rank) for option in range(len(self))]

    def has_partial(self) -> NDArray[np.bool_]:
        return np.array(
            [PARTIAL in row for row in self.states.rows] + [bool(layout.partial) for layout in self.foreign]
        )

    def elements(self, mesh: Mesh, shape: tuple[int, ...]) -> Floats:
        """Of each option's largest tile."""
        native = _elements(self.states, mesh, shape)
        return (
            np.append(native, [layout.largest_elements(shape) for layout in self.foreign]) if self.foreign else native
        )


_layout = lru_cache(maxsize=16_384)(Layout.from_states)


@lru_cache(maxsize=16_384)
def _elements(states: States, mesh: Mesh, shape: tuple[int, ...]) -> Floats:
    cuts = states.array[:, :, None] == np.arange(len(shape))
    counts = np.where(cuts, np.array(mesh.shape, np.int64)[:, None], 1).prod(1)
    longest = -(-np.array(shape, np.int64) // counts)
    return np.asarray(longest.prod(1, dtype=np.float64))


@lru_cache(maxsize=16_384)
def merged(sets: tuple[Choices, ...], summed: bool = False, unshared: bool = False) -> Choices:
    """The distinct layouts of several sets, if asked with copies in place of partial sums, and I in place of R."""
    changes = {**({PARTIAL: COPY} if summed else {}), **({SHARED: COPY} if unshared else {})}
    rows = (tuple(changes.get(state, state) for state in row) for choices in sets for row in choices.states.rows)
    foreign = (
        Layout(
            layout.mesh, layout.cuts, () if summed else layout.partial, () if unshared else layout.shared
        ).canonical()
        for choices in sets
        for layout in choices.foreign
    )
    return Choices(states_of(tuple(dict.fromkeys(rows)), sets[0].states.array.shape[1]), tuple(dict.fromkeys(foreign)))


@lru_cache(maxsize=4096)
def _patterns(source: States, target: States, backward: bool) -> tuple[list[int], NDArray[np.int32]]:
    """The distinct kinds of reshard between two sets, and which one each pair of options has."""
    old, new = source.array[:, None, :], target.array[None, :, :]
    forbidden = ((new == PARTIAL) & (old != PARTIAL)).any(-1) & (not backward)
    if backward:
        old, new = (np.select([states == PARTIAL, states == SHARED], [COPY, PARTIAL], states) for states in (new, old))
    old, new = np.broadcast_arrays(*(np.where(states == SHARED, COPY, states) for states in (old, new)))
    cases = {
        _STAY: old == new,
        _PAD: (new == PARTIAL) & (old >= 0),
        _MASK: new == PARTIAL,
        _SLICE: old == COPY,
        _REDUCE_SCATTER: (old == PARTIAL) & (new >= 0),
        _ALL_REDUCE: old == PARTIAL,
        _ALL_TO_ALL: new >= 0,
    }
    kinds = np.select(list(cases.values()), list(cases), _ALL_GATHER)
    # Named collectives work only on the minor cuts of a dim, and none may join a dim that another leaves later.
    misnested = np.zeros(forbidden.shape, bool)
    for major in range(old.shape[-1]):
        for minor in range(old.shape[-1]):
            moves, leaves = kinds[..., major] != _STAY, (old[..., major] >= 0) & (old[..., major] == new[..., minor])
            if major < minor:
                joins = (new[..., major] >= 0) & (new[..., major] == new[..., minor])
                misnested |= moves & (kinds[..., minor] == _STAY) & (leaves | joins)
            if major != minor:
                both_swap = (kinds[..., major] == _ALL_TO_ALL) & (kinds[..., minor] == _ALL_TO_ALL)
                misnested |= moves & leaves & (kinds[..., minor] != _STAY) & ~both_swap
    codes = (kinds @ 8 ** np.arange(old.shape[-1])) * 4 + misnested * _MISNESTED + forbidden * _FORBIDDEN
    distinct, which = np.unique(codes, return_inverse=True)
    return distinct.tolist(), which.reshape(codes.shape).astype(np.int32)


class Reshards:
    """Prices reshards on one mesh. It follows `layouts.routes`, and calls it for layouts that arrays cannot tell."""

    def __init__(self, mesh: Mesh, links: Links) -> None:
        self.mesh, self.links = mesh, links
        self._terms: dict[int, tuple[float, float]] = {}
        self._tables: dict[tuple[object, ...], Floats] = {}

    def table(self, tensor: TensorType, source: Choices, target: Choices, backward: bool) -> Floats:
        """Seconds for each pair of options: of the reshard or, with `backward`, of its gradient's."""
        key = (tensor, source, target, backward)
        if key not in self._tables:
            self._tables[key] = self._table(tensor, source, target, backward)
        return self._tables[key]

    def _table(self, tensor: TensorType, source: Choices, target: Choices, backward: bool) -> Floats:
        patterns, which = _patterns(source.states, target.states, backward)
        terms = np.array([self._terms.get(pattern) or self._price(pattern) for pattern in patterns]).reshape(-1, 2)
        held = _elements((target if backward else source).states, self.mesh, tensor.shape) * tensor.item_bytes
        native: Floats = terms[which, 0] + terms[which, 1] * (held[None, :] if backward else held[:, None])
        fewest_bytes = source.is_pinned and target.is_pinned
        if not (source.foreign or target.foreign or fewest_bytes):
            return native
        table = np.empty((len(source), len(target)))
        rows, columns = (0, 0) if fewest_bytes else native.shape
        table[:rows, :columns] = native[:rows, :columns]
        targets = target.layouts(self.mesh, tensor.rank)
        for row, old in enumerate(source.layouts(self.mesh, tensor.rank)):
            for column in range(columns if row < rows else 0, len(targets)):
                ends = (targets[column].dual(), old.dual()) if backward else (old, targets[column])
                hops = route(tensor, *ends, self.links, fewest_bytes)
                makes_partial = not backward and not target.is_pinned and ends[1].partial and hops
                table[row, column] = (
                    math.inf if makes_partial else route_s(hops, tensor, self.links) + _TIE_BREAK_S * len(hops)
                )
        return table

    def _price(self, pattern: int) -> tuple[float, float]:
        """The latency, and the seconds per byte that a device holds at the start."""
        mesh, device = self.mesh, self.links.device
        axes: list[tuple[int, ...]] = [()] * 8
        for axis in range(len(mesh.shape)):
            axes[pattern // 4 // 8**axis % 8] += (axis,)
        sliced, scattered, swapped, reduced, gathered, padded = map(mesh.count, axes[_SLICE:_MASK])
        held = 1 / (sliced * scattered)
        steps = [
            ("reduce_scatter", axes[_REDUCE_SCATTER], held * (scattered - 1)),
            ("all_reduce", axes[_ALL_REDUCE], held * received_share("all_reduce", reduced)),
        ]
        if pattern & _MISNESTED:
            outermost = min(axis for kind in axes[_SLICE:] for axis in kind)
            steps.append(("exchange", tuple(range(outermost, len(mesh.shape))), held * gathered))
        else:
            steps.append(("all_to_all", axes[_ALL_TO_ALL], held * received_share("all_to_all", swapped)))
            steps.append(("all_gather", axes[_ALL_GATHER], held * (gathered - 1)))
        latency_s, per_byte_s = _TIE_BREAK_S * len(axes[_SLICE]), 0.0
        for kind, group, received in steps:
            terms = self.links.terms(kind, mesh, group)
            latency_s, per_byte_s = latency_s + terms[0], per_byte_s + terms[1] * received
        if axes[_PAD] or axes[_MASK]:
            latency_s += stream_s(device, 0)
            per_byte_s += 2 * held * gathered * padded * stream_s(device, 1e12) / 1e12
        self._terms[pattern] = (math.inf, 0.0) if pattern & _FORBIDDEN else (latency_s, per_byte_s)
        return self._terms[pattern]
