"""Lays out the folded graph as a rail beside a table: a row for each layer, and a lane for each tensor in flight."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from planner.graph.folding import SMALL_GRAPH_OPS
from planner.graph.microbatches import data_only
from planner.reports.layers import Layer, Ledger

ROW_HEIGHT = 26
"""As in the style sheet."""
LANE_WIDTH = 13
MAX_LANES = 12
MAX_ROWS = 1500
_NEGLIGIBLE = 0.001
"""Of the step. Below it, a large graph's ops that depend on no weight are not drawn."""


class Repeat(NamedTuple):
    """Consecutive rows that the model runs several times."""

    top: float
    height: float
    times: int


@dataclass(frozen=True)
class Rail:
    layers: Sequence[Layer]
    dots: Sequence[tuple[float, float]]
    edges: Sequence[str]
    repeats: Sequence[Repeat]
    width: float
    left_out: int

    @property
    def height(self) -> int:
        return ROW_HEIGHT * len(self.layers)


def rail_of(ledger: Ledger) -> Rail:
    every, reading = ledger.groups(), ledger.reading
    preparations = data_only(reading.graph) if len(reading.graph.nodes) > SMALL_GRAPH_OPS else frozenset()
    least_s = _NEGLIGIBLE * reading.plan.estimate.step_time_s
    groups = [names for names in every if names[0] not in preparations or ledger.layer(names).busy_s > least_s][
        :MAX_ROWS
    ]
    row_of = {name: row for row, names in enumerate(groups) for name in names}
    readers: list[set[int]] = [set() for _ in groups]
    for name, inputs, _ in reading.graph.nodes.values():
        for source, target in ((row_of.get(reading.owner[each]), row_of.get(reading.owner[name])) for each in inputs):
            # An edge that runs upwards hands over to the block's next repetition.
            if source is not None and target is not None and source < target:
                readers[source].add(target)
    lanes = _lanes(readers)
    dots = [(LANE_WIDTH * (lane + 1.0), ROW_HEIGHT * (row + 0.5)) for row, lane in enumerate(lanes)]
    edges = [_edge(dots[source], dots[target]) for source, targets in enumerate(readers) for target in sorted(targets)]
    repeats = []
    for count, run in groupby(range(len(groups)), lambda row: len(groups[row])):
        if count > 1:
            rows = list(run)
            repeats.append(Repeat(ROW_HEIGHT * rows[0], ROW_HEIGHT * len(rows), count))
    width = LANE_WIDTH * (max(lanes, default=0) + 2)
    return Rail([ledger.layer(names) for names in groups], dots, edges, repeats, width, len(every) - len(groups))


def _lanes(readers: Sequence[set[int]]) -> list[int]:
    """A result keeps its lane until its last reader, which may take the lane over."""
    busy_until, lanes = [0] * MAX_LANES, []
    for row, targets in enumerate(readers):
        lane = next((lane for lane, until in enumerate(busy_until) if until <= row), MAX_LANES - 1)
        busy_until[lane] = max((busy_until[lane], *targets))
        lanes.append(lane)
    return lanes


def _edge(source: tuple[float, float], target: tuple[float, float]) -> str:
    """Down the source's lane, and over to the target in the last row."""
    (x, y), (to_x, to_y) = source, target
    bend = to_y - ROW_HEIGHT / 2
    return f"M{x:g} {y:g}V{to_y - ROW_HEIGHT:g}C{x:g} {bend:g} {to_x:g} {bend:g} {to_x:g} {to_y:g}"
