"""Axes, and charts of a few bars or lines. Lengths are in the units of an SVG view box."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from planner.reports.figures import Figures

WIDTH = 1100


class Mark(NamedTuple):
    at: float
    label: str


@dataclass(frozen=True)
class Axis:
    """Maps values from 0 to `top` onto lengths from `start` to `stop`."""

    top: float
    start: float
    stop: float

    def __call__(self, value: float) -> float:
        return self.start + (self.stop - self.start) * value / (self.top or 1)

    def marks(self, text: Callable[[float], str], unit: float = 1, most: int = 8) -> list[Mark]:
        """At round multiples of `unit`."""
        if self.top <= 0:
            return []
        power = 10.0 ** math.floor(math.log10(self.top / unit / most)) * unit
        step = next(power * factor for factor in (1, 2, 5, 10) if self.top / (power * factor) <= most)
        return [
            Mark(self(step * count), text(step * count) if count else "0") for count in range(int(self.top / step) + 1)
        ]


def bytes_unit(size: float) -> float:
    return float(1024 ** int(math.log(max(size, 1), 1024)))


class Piece(NamedTuple):
    """Of a bar that is 100 long."""

    key: str
    name: str
    value: float
    start: float
    length: float


def stacked(figures: Figures, parts: Mapping[str, str], whole: float) -> list[Piece]:
    pieces, start = [], 0.0
    for key, name in parts.items():
        value = getattr(figures, key)
        pieces.append(Piece(key, name, value, start, length := 100 * value / (whole or 1)))
        start += length
    return pieces


def strips(spans: Iterable[tuple[float, float]], top: float, height: float, gap: float = 0.0) -> str:
    """One path for many boxes in a row. Those that nearly touch are joined, so its size is bounded by the chart's."""
    joined: list[list[float]] = []
    for start, stop in spans:
        if joined and start - joined[-1][1] < 0.05 and (not gap or stop - start < 4 * gap):
            joined[-1][1] = stop
        elif stop - start >= 0.01:
            joined.append([start, stop])
    lengths = ((start, stop - start - gap * (stop - start >= 4 * gap)) for start, stop in joined)
    return "".join(f"M{start:.2f} {top:.1f}h{length:.2f}v{height:.1f}h{-length:.2f}z" for start, length in lengths)


def polyline(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
