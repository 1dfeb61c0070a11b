"""Plots a sweep: throughput, GPU-hours and memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from planner.reports.figures import Figures
from planner.reports.names import grouped
from planner.reports.pages.charts import Axis, Mark, polyline
from planner.reports.sweeps import Point, Sweep, gpu_hours
from planner.reports.tables import amount


class _Line(NamedTuple):
    points: str
    dots: Sequence[tuple[float, float, str]]
    misses: Sequence[float]
    """Where it has no plan."""


class _Plot(NamedTuple):
    title: str
    lines: Sequence[_Line]
    marks: Sequence[Mark]


def sweep_plots(sweep: Sweep) -> dict[str, Any]:
    """Across runs the first of devices, batch, device type and memory that varies. The others make the series."""
    candidates: dict[str, Callable[[Point], Any]] = {
        "devices": lambda point: point.devices,
        "batch": lambda point: point.batch,
        "device type": lambda point: point.device,
        "memory in GiB": lambda point: point.memory_gib,
    }
    across = next((name for name, read in candidates.items() if len(set(map(read, sweep.points))) > 1), "devices")
    read = candidates[across]
    values = sorted(set(map(read, sweep.points)))
    x_of = {value: 70 + 270 * (place + 0.5) / len(values) for place, value in enumerate(values)}

    def name_of(point: Point) -> str:
        # Each type of device has its own memory, unless that is swept too.
        is_one_line = across == "device type" and len(sweep.points) == len(values)
        parts = {
            "device type": point.device,
            "memory in GiB": "" if is_one_line else f"{point.memory_gib:.4g} GiB",
            "batch": f"batch {point.batch:,}" if point.batch else "",
        }
        return ", ".join(text for name, text in parts.items() if text and name != across)

    series = [sorted(points, key=read) for points in grouped(sweep.points, name_of)]
    planned = [point.figures for point in sweep.points if point.figures]

    def plot(title: str, measure: Callable[[Figures], float]) -> _Plot:
        axis, lines = Axis(1.1 * max(map(measure, planned)), 200, 8), []
        for points in series:
            dots = [
                (
                    x_of[read(each)],
                    axis(measure(each.figures)),
                    f"{each.cluster}: {amount(measure(each.figures))}, {each.figures.strategy}",
                )
                for each in points
                if each.figures
            ]
            misses = [x_of[read(each)] for each in points if not each.figures]
            lines.append(_Line(polyline([dot[:2] for dot in dots]), dots, misses))
        return _Plot(title, lines, axis.marks(amount, most=5))

    plots = (
        [
            plot(f"Throughput, {planned[0].throughput[1]}/s", lambda each: each.throughput[0]),
            plot(f"GPU-hours per {gpu_hours(planned[0])[1]}", lambda each: gpu_hours(each)[0]),
            plot("Peak memory, % of usable", lambda each: 100 * each.peak_memory_bytes / each.usable_memory_bytes),
        ]
        if planned
        else []
    )
    marks = [Mark(x, value if isinstance(value, str) else amount(value)) for value, x in x_of.items()]
    return {
        "plots": plots,
        "across": across,
        "marks": marks[:: math.ceil(len(marks) / 8) or 1],
        "series": [name_of(points[0]) for points in series],
    }
