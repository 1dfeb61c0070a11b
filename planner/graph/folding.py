"""Finds repeated blocks, so that the search prices each once and gives its copies one strategy."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.graph.typed import Node, TypedGraph

SMALL_GRAPH_OPS = 48
"""Up to this size, every op gets a strategy of its own."""
MIN_OPS_SAVED = 12
MAX_RUNS = 64
_PERIODS_TRIED = 24


class Run(NamedTuple):
    start: int
    period: int
    repeats: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats


@dataclass(frozen=True)
class Folding:
    nodes: Sequence[Node]
    runs: Sequence[Run]
    crossing_bytes: NDArray[np.float64]
    """For each position, the bytes that earlier ops hand to this op or later ones."""

    @cached_property
    def position(self) -> Mapping[str, int]:
        return {node.name: position for position, node in enumerate(self.nodes)}

    @cached_property
    def template(self) -> Mapping[str, str]:
        """For each op, its counterpart in the first block of its run, or itself."""
        found = {node.name: node.name for node in self.nodes}
        for run in self.runs:
            for position in range(run.start + run.period, run.stop):
                found[self.nodes[position].name] = self.nodes[run.start + (position - run.start) % run.period].name
        return found

    @cached_property
    def block(self) -> Mapping[str, int]:
        """For each op of a repeated block, the block's number."""
        spans = [(start, start + run.period) for run in self.runs for start in range(run.start, run.stop, run.period)]
        return {node.name: number for number, (start, stop) in enumerate(spans) for node in self.nodes[start:stop]}

    def gaps(self) -> Iterator[tuple[int, int]]:
        """The stretches outside the runs."""
        edges = [0, *(edge for run in self.runs for edge in (run.start, run.stop)), len(self.nodes)]
        return ((start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True) if start < stop)

    def boundaries(self, length: int) -> list[int]:
        """Positions that start a block or, outside blocks, a stretch of about `length` ops where little crosses."""
        found = {0, *(start for run in self.runs for start in range(run.start, run.stop + 1, run.period))}
        for start, stop in self.gaps():
            for low, high in pairwise(range(start + (length + 1) // 2, stop + 1, length)):
                found.add(low + int(np.argmin(self.crossing_bytes[low:high])))
        return sorted(found - {len(self.nodes)})

    @cached_property
    def segment(self) -> Mapping[str, int]:
        """For each op, the stretch that a recomputation of it stays within."""
        loose = sum(stop - start for start, stop in self.gaps())
        starts = self.boundaries(max(3, round(2 * math.sqrt(loose)) if self.runs else round(math.sqrt(loose))))
        numbers = np.searchsorted(starts, np.arange(len(self.nodes)), side="right") - 1
        return dict(zip(self.position, numbers.tolist(), strict=True))


def fold(graph: TypedGraph, traits: Mapping[str, Hashable], local: frozenset[str]) -> Folding:
    """Ops fold if they have one rule and equal `traits`. Tensors in `local` never need handing on."""
    nodes = list(graph.nodes.values())
    numbers: dict[Hashable, int] = {}
    tokens = np.array([numbers.setdefault((node.rule, traits[node.name]), len(numbers)) for node in nodes], np.int64)
    crossing = _crossing_bytes(graph, nodes, local)
    runs: list[Run] = []
    pending = [(0, len(nodes))] if len(nodes) > SMALL_GRAPH_OPS else []
    while pending and len(runs) < MAX_RUNS:
        start, stop = pending.pop(0)
        if run := _best_run(tokens, start, stop, nodes, crossing):
            runs.append(run)
            pending += [(start, run.start), (run.stop, stop)]
    return Folding(nodes, sorted(runs), crossing)


def _crossing_bytes(graph: TypedGraph, nodes: Sequence[Node], local: frozenset[str]) -> NDArray[np.float64]:
    last_read = {name: position for position, node in enumerate(nodes) for name in node.inputs}
    changes = [0.0] * (len(nodes) + 2)
    for position, node in enumerate(nodes):
        if node.name not in local:
            size = graph.types[node.name].bytes
            changes[position + 1] += size
            changes[last_read.get(node.name, position) + 1] -= size
    return np.cumsum(changes)


def _best_run(
    tokens: NDArray[np.int64], start: int, stop: int, nodes: Sequence[Node], crossing: NDArray[np.float64]
) -> Run | None:
    """The back-to-back repetition that saves the most ops."""
    window = tokens[start:stop]
    order = np.argsort(window, kind="stable")
    distances = [(order[step:] - order[:-step])[window[order[step:]] == window[order[:-step]]] for step in (1, 2)]
    periods, seen = np.unique(np.concatenate(distances), return_counts=True)
    best, most_saved = None, MIN_OPS_SAVED - 1
    for period in np.sort(periods[np.argsort(-seen * np.sqrt(periods), kind="stable")[:_PERIODS_TRIED]]).tolist():
        differing = np.flatnonzero(np.concatenate([[True], window[period:] != window[:-period], [True]]))
        longest = int(np.argmax(np.diff(differing)))
        first, length = start + int(differing[longest]), int(differing[longest + 1] - differing[longest]) - 1 + period
        # Column- and row-parallel products alternate, so a block needs two of them.
        if sum(bool(node.rule.products) for node in nodes[first : first + period]) == 1:
            period *= 2
        repeats = length // period
        if (repeats - 1) * period > most_saved:
            shift = int(np.argmin(crossing[first + period : first + period + length - repeats * period + 1]))
            best, most_saved = Run(first + shift, period, repeats), (repeats - 1) * period
    return best
