"""Draws a step over time: what each pipeline rank runs, one rank's streams, and its memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import add
from typing import NamedTuple

from planner.plan import Plan
from planner.pricing.estimate import PricedProgram
from planner.pricing.memory import Usage, pass_profiles, usage_before
from planner.pricing.timeline import Tick, pass_ticks
from planner.program import Compute, Move
from planner.reports.figures import MEMORY_PARTS
from planner.reports.pages.charts import WIDTH, Axis, Mark, bytes_unit, polyline, strips
from planner.schedule import Action
from planner.units import format_bytes, format_seconds

LEFT = 96
MEMORY_HEIGHT = 210
_MEMORY_POINTS = 1000
_MAX_PASSES_DRAWN = 4
"""With more, the kernels would be too thin to see, so the streams show one micro-batch."""


class Span(NamedTuple):
    action: Action
    kind: int
    start_s: float
    stop_s: float


class Row(NamedTuple):
    label: str
    top: float
    height: float
    paths: dict[str, str]
    """By CSS class."""
    numbers: Sequence[Mark] = ()


@dataclass(frozen=True)
class Lanes:
    rows: Sequence[Row]
    marks: Sequence[Mark]
    caption: str = ""

    @property
    def height(self) -> float:
        return self.rows[-1].top + self.rows[-1].height


@dataclass(frozen=True)
class MemoryChart:
    areas: dict[str, str]
    """By part, the topmost first."""
    times: Sequence[Mark]
    sizes: Sequence[Mark]
    limit: Mark | None
    peak_op: str | None
    height: int = MEMORY_HEIGHT


class Schedule:
    def __init__(self, plan: Plan) -> None:
        self.priced = PricedProgram(plan.program, plan.cluster, plan.training)
        self.rank = self.priced.peak.rank
        """The one with the most memory, which the streams and the memory chart show."""
        self.timeline = self.priced.timeline
        self.time = Axis(self.timeline.step_time_s, LEFT, WIDTH - 20)
        schedule = self.priced.prices.schedule
        self._ticks = cache(lambda kind: pass_ticks(self.priced.prices, schedule.kinds[kind]))
        columns = (schedule.kind_of, self.timeline.starts_s, self.timeline.stops_s)
        self.spans = [
            list(map(Span, schedule.actions(rank), *(rows[rank].tolist() for rows in columns)))
            for rank in range(plan.program.pipeline_ranks)
        ]

    def ranks(self) -> Lanes:
        count, time = len(self.spans), self.time
        height, rows = min(26.0, 340 / count), []
        for rank, spans in enumerate(self.spans):
            boxes: dict[str, list[tuple[float, float]]] = {}
            for action, _, start_s, stop_s in spans:
                shade = " later" if action.stage // count % 2 else ""
                boxes.setdefault(("backward" if action.backward else "forward") + shade, []).append(
                    (time(start_s), time(stop_s))
                )
            boxes["optimizer_s"] = [
                (time(end_s := spans[-1].stop_s), time(end_s + self.timeline.breakdown.optimizer_s))
            ]
            paths = {name: strips(each, rank * height, 0.88 * height, gap=0.6) for name, each in boxes.items()}
            wide = (span for span in spans if height > 12 and time(span.stop_s) - time(span.start_s) > 13)
            numbers = [Mark(time((span.start_s + span.stop_s) / 2), str(span.action.micro_batch)) for span in wide]
            label = f"rank {rank}" if height > 12 or rank % round(16 / height) == 0 else ""
            rows.append(Row(label, rank * height, 0.88 * height, paths, numbers))
        return Lanes(rows, time.marks(format_seconds))

    def streams(self) -> Lanes:
        boxes: dict[str, list[tuple[float, float]]] = {}
        spans, time, caption = self.spans[self.rank], self.time, ""
        if not (is_whole := len(spans) <= _MAX_PASSES_DRAWN):
            stage, micro_batch, _ = spans[len(spans) // 2].action
            passes = [span for span in spans if span.action[:2] == (stage, micro_batch)]
            ends = [0.0, *accumulate(span.stop_s - span.start_s for span in passes)]
            spans = [Span(span.action, span.kind, *ends[place : place + 2]) for place, span in enumerate(passes)]
            time = Axis(ends[-1], time.start, time.stop)
            caption = f", for micro-batch {micro_batch} alone" + (f" in stage {stage}" if len(self.spans) > 1 else "")
        for span in spans:
            for name, start_s, stop_s in self._work(span):
                boxes.setdefault(name, []).append((time(span.start_s + start_s), time(span.start_s + stop_s)))
        if is_whole:
            boxes["optimizer_s"] = [
                (time(end_s := spans[-1].stop_s), time(end_s + self.timeline.breakdown.optimizer_s))
            ]
        lanes = {
            "kernels": ("forward", "backward", "recompute_s", "optimizer_s"),
            "blocking": ("communication_s",),
            "overlapped": ("overlapped",),
        }
        rows = [
            Row(label, 26.0 * place, 22.0, {name: strips(boxes.get(name, ()), 26.0 * place, 22.0) for name in names})
            for place, (label, names) in enumerate(lanes.items())
        ]
        return Lanes(rows, time.marks(format_seconds), caption)

    def _work(self, span: Span) -> Iterator[tuple[str, float, float]]:
        backward, link_free_s = span.action.backward, 0.0
        for step, start_s, computed_s, stop_s, next_free_s in self._ticks(span.kind):
            kernel = "forward" if not backward else "recompute_s" if isinstance(step, Compute) else "backward"
            if isinstance(step, Move) and step.overlap:
                # What follows the launch is the slowdown of the kernels that share the device with the transfer.
                yield kernel, start_s, stop_s
                yield "overlapped", max(computed_s, link_free_s), next_free_s
            else:
                yield kernel, start_s, computed_s
                yield "communication_s", computed_s, stop_s
            link_free_s = next_free_s

    def memory(self) -> MemoryChart:
        peak, usable = self.priced.peak, self.priced.cluster.usable_bytes
        shows_limit = peak.total_bytes > usable / 3
        size = Axis(1.08 * max(peak.total_bytes, usable * shows_limit), MEMORY_HEIGHT, 0)
        # Each column of the chart shows its fullest moment, so the peak is never smoothed away.
        columns: dict[int, Usage] = {}
        for time_s, usage in self._usages():
            column = int(_MEMORY_POINTS * time_s / (self.time.top or 1))
            columns[column] = max(columns.get(column, usage), usage, key=sum)
        edges = [*(self.time(column * self.time.top / _MEMORY_POINTS) for column in columns), self.time.stop]
        stacks = [list(accumulate(usage)) for usage in columns.values()]
        areas = {}
        for part, key in reversed(list(enumerate(MEMORY_PARTS))):
            steps = [(x, size(stack[part])) for place, stack in enumerate(stacks) for x in edges[place : place + 2]]
            areas[key] = polyline([(edges[0], MEMORY_HEIGHT), *steps, (edges[-1], MEMORY_HEIGHT)])
        limit = Mark(size(usable), f"usable: {format_bytes(usable)}") if shows_limit else None
        sizes = size.marks(format_bytes, bytes_unit(size.top), most=5)
        return MemoryChart(areas, self.time.marks(format_seconds), sizes, limit, peak.op)

    def _usages(self) -> Iterator[tuple[float, Usage]]:
        spans, profiles = self.spans[self.rank], pass_profiles(self.priced.prices, with_curves=True)

        @cache
        def moments(kind: int) -> list[tuple[Tick, Usage]]:
            pairs = list(zip(self._ticks(kind), profiles[kind].curve, strict=True))
            stride = -(-len(pairs) * len(spans) // (4 * _MEMORY_POINTS)) or 1
            return [max(pairs[at : at + stride], key=lambda pair: sum(pair[1])) for at in range(0, len(pairs), stride)]

        for span, before in zip(spans, usage_before(self.priced.prices, profiles, self.rank).tolist(), strict=True):
            if span is spans[0]:
                yield 0.0, tuple(before)
            for tick, usage in moments(span.kind):
                yield span.start_s + tick.start_s, tuple(map(add, before, usage))
            yield span.stop_s, tuple(map(add, before, profiles[span.kind].change))
