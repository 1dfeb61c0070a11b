"""The moments of a step at which the solver checks memory, and how many copies of a tensor are alive at each."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.graph.analysis import Analysis
from planner.schedule import warm_up
from planner.search.choices import Floats
from planner.search.space import Configuration

Positions = NDArray[np.int64]


class Moment(NamedTuple):
    rank: int
    position: int
    """The op whose backward runs (without training, its forward)."""


class Pressure(NamedTuple):
    """By position, with nothing split: what the backward keeps of each op, and what the op needs while it runs."""

    saved_bytes: Floats
    working_bytes: Floats
    templates: Positions
    """Numbered from zero."""
    segments: Positions

    @classmethod
    def of(cls, analysis: Analysis) -> "Pressure":
        graph, position = analysis.graph, analysis.folding.position
        saved = np.zeros(len(position))
        for root, (holder, _) in analysis.saved.items():
            saved[position[holder]] += 0 if analysis.is_weight(root) else graph.types[root].bytes
        working = {
            name: sum(graph.nodes[name].rule.type_of(operand).bytes for operand in working_operands(analysis, name))
            for name in analysis.copies
        }
        numbers = {name: number for number, name in enumerate(working)}
        templates = np.array([numbers[template] for template in analysis.folding.template.values()], np.int64)
        segments = np.array(list(analysis.folding.segment.values()), np.int64)
        return cls(saved, np.array(list(working.values()), float)[templates], templates, segments)


def working_operands(analysis: Analysis, name: str) -> list[int]:
    """The operands of which a running op holds one more copy than is saved: gradients, or else values."""
    node, wanted = analysis.graph.nodes[name], analysis.wanted[name]
    if node.rule.is_view:
        return []
    activations = (operand for operand, each in enumerate(node.inputs) if not analysis.is_weight(analysis.roots[each]))
    return [*(operand for operand in activations if wanted[operand] or not any(wanted)), -1]


class Moments:
    def __init__(
        self,
        analysis: Analysis,
        pressure: Pressure,
        configuration: Configuration,
        starts: Sequence[int],
        seen: Iterable[Moment],
    ) -> None:
        """`seen` are moments at which a lowered program turned out to peak."""
        _, ranks, virtual, count = configuration
        self.rank_of: Positions = (
            np.searchsorted(starts, np.arange(len(pressure.saved_bytes)), side="right") - 1
        ) % ranks
        self.segment_of = pressure.segments
        in_flight = [min(warm_up(rank, ranks, virtual, count) + 1, count * virtual) / virtual for rank in range(ranks)]
        found, ends = [], set()
        for rank in self._crowded_ranks(pressure.templates, ranks):
            own = np.flatnonzero(self.rank_of == rank)
            found.append(
                Moment(rank, int(own[np.argmax(np.cumsum(pressure.saved_bytes[own]) + pressure.working_bytes[own])]))
            )
            if analysis.is_training and in_flight[rank] >= count:
                # All forwards come first. Gradients then grow as activations go, so either end can be the peak.
                found.append(Moment(rank, int(own[0])))
                ends.add(found[-1])
        self.moments = list(dict.fromkeys([*found, *seen]))
        self.ranks, self.positions = np.array(self.moments, np.int64).reshape(-1, 2).T
        self.others_in_flight = np.array([0 if each in ends else in_flight[each.rank] - 1 for each in self.moments])
        self.accumulates = (np.array(in_flight)[self.ranks] < count) | analysis.training.stack.resident_gradients

    def _crowded_ranks(self, templates: Positions, ranks: int) -> list[int]:
        """All but those whose ops an earlier rank, with more micro-batches in flight, has too."""
        if ranks == 1:
            return [0] if len(self.rank_of) else []
        kinds = int(templates.max()) + 1
        counts = np.bincount(self.rank_of * kinds + templates, minlength=ranks * kinds).reshape(ranks, -1)
        return [rank for rank in range(ranks) if not (counts[:rank] >= counts[rank]).all(1).any()]

    def _on_rank(self, positions: Positions) -> NDArray[np.bool_]:
        return np.equal(self.rank_of[positions], self.ranks[:, None])

    def resident(self, positions: Positions) -> Floats:
        """For each moment, how many of the ops at these positions are on its rank."""
        return _count(self._on_rank(positions))

    def saved(self, positions: Positions) -> Floats:
        on_rank = self._on_rank(positions)
        made = on_rank & (positions[None, :] <= self.positions[:, None])
        return np.asarray(_count(on_rank) * self.others_in_flight + _count(made))

    def gradients(self, positions: Positions) -> Floats:
        return _count(self._on_rank(positions) & ((positions >= self.positions[:, None]) | self.accumulates[:, None]))

    def nearby(self, positions: Positions, reach: int) -> Floats:
        """How many are in the moment's segment, or within `reach` segments of it."""
        distance = np.abs(self.segment_of[positions][None, :] - self.segment_of[self.positions][:, None])
        return _count(self._on_rank(positions) & (distance <= reach))


def _count(alive: NDArray[np.bool_]) -> Floats:
    return np.asarray(alive.sum(1), np.float64)
