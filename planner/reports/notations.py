"""Writes one layout in another system's notation, and checks it by reading it back as a pin."""

from collections.abc import Callable
from typing import Any, Literal

from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.pins.hlo import print_hlo
from planner.pins.placements import print_mapping, print_placements
from planner.pins.resolve import parse_layout
from planner.tensors import Shape

Target = Literal["mindspore", "paddle", "hlo", "dtensor"]


def same_slices(first: Layout, second: Layout) -> bool:
    """Whether every device holds the same, however the meshes are written."""
    first, second = first.values_only().canonical(), second.values_only().canonical()
    if first == second:
        return True
    if not all(a.tiles == b.tiles and a.mirrored == b.mirrored for a, b in zip(first.cuts, second.cuts, strict=True)):
        return False
    axes = ([*(cut.axes for cut in each.cuts), each.partial] for each in (first, second))
    return all((first.mesh.index(a) == second.mesh.index(b)).all() for a, b in zip(*axes, strict=True))


def written(layout: Layout, shape: Shape, target: Target, mesh: Mesh) -> Any:
    """None if the target would give some device another slice. It is on `mesh` wherever that can express it."""
    layout = layout.on(mesh) or layout
    printers: dict[Target, Callable[[], Any]] = {
        "mindspore": lambda: list(layout.counts),
        "hlo": lambda: print_hlo(layout, shape),
        "paddle": lambda: print_mapping(layout),
        "dtensor": lambda: print_placements(layout, shape),
    }
    pin = printers[target]()
    return pin if pin is not None and same_slices(parse_layout("", pin, shape, layout.mesh.size), layout) else None


def obstacle(layout: Layout, target: Target) -> str:
    """Why `written` has no answer."""
    if not all(cut.is_plain for cut in layout.cuts):
        return "its uneven tiles are not those that the notation gives"
    if target == "mindspore":
        order = "MindSpore's fixed device order would put its tiles on other devices"
        return "cut counts cannot hold a partial sum" if layout.partial else order
    return "DTensor cuts a dim once for each mesh axis, in the order of the ranks, which gives other tiles"
