"""Which device holds which slice of each input and weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from planner.layouts.layout import Layout
from planner.plan import Plan
from planner.reports.names import folded, grouped, ranges, stem

MAX_TENSORS = 300
MAX_PICTURES = 8
MAX_TILES_DRAWN = 8
"""Along one side of a picture. Further tiles are one grey box."""
PICTURE_WIDTH, PICTURE_HEIGHT = 240, 136
_COLOURS = 8


class Tile(NamedTuple):
    x: float
    y: float
    width: float
    height: float
    colour: int | None
    label: str
    title: str


@dataclass(frozen=True)
class Held:
    """Tensors that are held alike."""

    name: str
    kind: str
    shape: tuple[int, ...]
    text: str
    layout: Layout
    stages: str
    copies: int
    """Devices with the same slice."""
    elements: int

    def tiles(self) -> list[Tile]:
        """Columns are the tiles of the last dim, or of the last that is cut if several are. Rows are the others'."""
        layout, mesh = self.layout, self.layout.mesh
        cut_dims = [dim for dim, count in enumerate(layout.counts) if count > 1]
        split = cut_dims[-1] if len(cut_dims) > 1 else max(len(layout.cuts) - 1, 1)
        sides = [
            tuple(axis for cut in cuts for axis in cut.axes) for cuts in (layout.cuts[:split], layout.cuts[split:])
        ]
        counts = [mesh.count(axes) for axes in sides]
        rows, columns = (min(count, MAX_TILES_DRAWN) for count in counts)
        width, height, tiles = PICTURE_WIDTH / columns, PICTURE_HEIGHT / rows, []
        for row, column in product(range(rows), range(columns)):
            box = (column * width, row * height, width, height)
            hidden = [
                count - MAX_TILES_DRAWN + 1
                for count, at in zip(counts, (row, column), strict=True)
                if count > MAX_TILES_DRAWN == at + 1
            ]
            if hidden:
                tiles.append(Tile(*box, None, f"{hidden[0]} more" if width > 55 else "...", "Further tiles"))
                continue
            devices = np.flatnonzero((mesh.index(sides[0]) == row) & (mesh.index(sides[1]) == column)).tolist()
            label = ranges(devices)
            title = f"{slice_text(layout.box(self.shape, devices[0]))} on {label}"
            label = label if 6.5 * len(label) < width else f"{devices[0]}+"
            tiles.append(Tile(*box, (row * (columns + (columns % 2 == 0)) + column) % _COLOURS, label, title))
        return tiles


def slice_text(box: Sequence[tuple[int, int]]) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def held_tensors(plan: Plan) -> list[Held]:
    found = []
    for names in grouped(
        plan.tensors, lambda name: (stem(name), plan.tensors[name].layout.layout, plan.tensors[name].shape)
    ):
        tensor = plan.tensors[names[0]]
        layout = plan.program.layouts[tensor.layout.layout]
        stages = ranges({stage % plan.program.pipeline_ranks for name in names for stage in plan.tensors[name].stages})
        kind = f"{tensor.kind}, ZeRO-{tensor.zero}" if tensor.zero else tensor.kind
        sizes = layout.mesh.count(layout.copy_axes), math.prod(tensor.shape) * len(names)
        found.append(Held(folded(names), kind, tensor.shape, tensor.layout.text, layout, stages, *sizes))
    return found


def pictured(tensors: Sequence[Held]) -> list[Held]:
    """The first input and the largest weights, those that are cut in different ways first."""
    first_input = [each for each in tensors if each.kind == "input"][:1]
    largest = sorted((each for each in tensors if each.kind != "input"), key=lambda each: -each.elements)
    alike = grouped((each for each in largest if each.layout.cut_axes), lambda each: each.layout.canonical())
    return list(dict.fromkeys([*first_input, *(each[0] for each in alike), *largest]))[:MAX_PICTURES]


def lookup_of(tensors: Sequence[Held]) -> dict[str, Any]:
    """What the page's script needs to show any device's slices: each dim's spans, and each device's tile."""
    numbers: dict[tuple[object, ...], int] = {}
    dims: list[dict[str, Any]] = []

    def number(layout: Layout, shape: tuple[int, ...], dim: int) -> int:
        cut, count = layout.cuts[dim], layout.counts[dim]
        if (key := (layout.mesh, cut, shape[dim])) not in numbers:
            numbers[key] = len(dims)
            spans = [cut.spans(shape[dim], count, tile)[0] for tile in range(count)]
            dims.append({"spans": spans, "tileOf": layout.mesh.index(cut.axes).tolist() if count > 1 else None})
        return numbers[key]

    return {
        "tensors": [[number(each.layout, each.shape, dim) for dim in range(len(each.shape))] for each in tensors],
        "dims": dims,
    }
