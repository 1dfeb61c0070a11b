"""Paddle's `dims_mapping`, and the placements of Paddle and DTensor."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from planner.errors import StrategyError
from planner.layouts.layout import COPY, PARTIAL, WHOLE, Cut, Layout, Span, chunks, nested_cut
from planner.layouts.mesh import Mesh
from planner.pins.hlo import ordered_mesh
from planner.schema import Schema, validate

_PLACEMENT = re.compile(
    r"(?:dist\.)?(?:S(?:hard)?\((?:dim=)?(?P<dim>-?\d{1,3})\)|(?P<copy>R|Replicate(?:\(\))?)"
    r"|P|Partial(?:\((?:reduce_(?:op|type)=)?['\"]?(?:sum|SUM|(?:dist\.)?ReduceType\.kRedSum)?['\"]?\))?)"
)


class _MeshLayout(Schema):
    mesh: tuple[Annotated[int, Field(ge=1)], ...] = Field(min_length=1, max_length=32)
    process_ids: tuple[int, ...] | None = None
    dims_mapping: tuple[int | tuple[int, ...], ...] | None = None
    partial_dims: tuple[int, ...] | None = None
    placements: tuple[str, ...] | None = None

    @model_validator(mode="after")
    def _one_notation(self) -> Self:
        if (self.dims_mapping is None) == (self.placements is None) or (self.placements and self.partial_dims):
            raise ValueError("give either `dims_mapping` (with `partial_dims`) or `placements`.")
        return self


def parse_mesh_layout(pin: object, shape: tuple[int, ...], devices: int) -> Layout:
    given = validate(_MeshLayout, pin)
    if math.prod(given.mesh) != devices:
        raise StrategyError(f"mesh {list(given.mesh)} has {math.prod(given.mesh)} devices, but there are {devices}.")
    mesh = Mesh(given.mesh) if given.process_ids is None else ordered_mesh(given.mesh, given.process_ids)
    if given.placements is not None:
        return _from_placements(mesh, given.placements, shape)
    return _from_mapping(mesh, given.dims_mapping or (), given.partial_dims or (), shape)


def _from_mapping(
    mesh: Mesh, mapping: tuple[int | tuple[int, ...], ...], partial: tuple[int, ...], shape: tuple[int, ...]
) -> Layout:
    if len(mapping) != len(shape):
        raise StrategyError(f"dims_mapping has {len(mapping)} entries, but the tensor has {len(shape)} dims.")
    cuts = tuple(WHOLE if axes == -1 else Cut((axes,) if isinstance(axes, int) else axes) for axes in mapping)
    layout = Layout(mesh, cuts, tuple(sorted(partial)))
    used = [*layout.cut_axes, *partial]
    for axis in used:
        if not 0 <= axis < len(mesh.shape):
            raise StrategyError(f"mesh {list(mesh.shape)} has no axis {axis}.")
        if used.count(axis) > 1:
            raise StrategyError(f"mesh axis {axis} is used twice. An axis cuts one dim, or holds partial sums.")
    return layout


def _from_placements(mesh: Mesh, placements: tuple[str, ...], shape: tuple[int, ...]) -> Layout:
    if len(placements) != len(mesh.shape):
        raise StrategyError(f"there are {len(placements)} placements for a mesh of {len(mesh.shape)} axes.")
    cuts, partial = [WHOLE] * len(shape), []
    for axis, text in enumerate(placements):
        found = _PLACEMENT.fullmatch("".join(text.split()))
        if found is None:
            raise StrategyError(f"{text[:80]!r} is not Shard(dim), Replicate() or Partial(), which is a sum.")
        if found["dim"] is not None:
            if not -len(shape) <= (dim := int(found["dim"])) < len(shape):
                raise StrategyError(f"{text} names no dim of a tensor with {len(shape)}.")
            cuts[dim] = nested_cut(shape[dim], mesh, cuts[dim], (axis,))
        elif not found["copy"]:
            partial.append(axis)
    return Layout(mesh, tuple(cuts), tuple(partial))


def _mesh_keys(mesh: Mesh) -> dict[str, Any]:
    return {"mesh": list(mesh.shape) or [1], **({"process_ids": list(mesh.order)} if mesh.order else {})}


def _forms(layout: Layout) -> Iterator[Layout]:
    """The layout on its own mesh, on the coarsest one, and on two that list the devices in the order of its dims."""
    yield layout.values_only()
    yield (coarse := layout.values_only().canonical())
    mesh, others = coarse.mesh, sorted((*coarse.partial, *coarse.copy_axes))
    axes = (*coarse.cut_axes, *others)
    order = tuple(mesh.devices().transpose(axes).ravel().tolist())
    transposed = ordered_mesh(tuple(mesh.shape[axis] for axis in axes), order)
    yield coarse.renumbered(transposed, tuple((axes.index(axis),) for axis in range(len(axes))))
    sizes: list[int] = []
    cuts = []
    for cut, count in zip(coarse.cuts, coarse.counts, strict=True):
        nesting = _nesting(cut.tiles) if cut.tiles else (count,) * (count > 1)
        if nesting is None:
            return
        cuts.append(replace(cut, axes=tuple(range(len(sizes), len(sizes) + len(nesting)))))
        sizes += nesting
    partial = tuple(len(sizes) + others.index(axis) for axis in coarse.partial)
    yield Layout(ordered_mesh((*sizes, *(mesh.shape[axis] for axis in others)), order), tuple(cuts), partial)


def _nesting(tiles: tuple[Span, ...]) -> tuple[int, ...] | None:
    """The counts of the cuts within cuts that give tiles of these lengths."""
    lengths = np.array([stop - start for start, stop in tiles])

    def inside(outer: list[int]) -> tuple[int, ...] | None:
        left = len(lengths) // len(outer)
        for count in (each for each in range(2, left + 1) if left % each == 0):
            inner = [stop - start for length in outer for start, stop in chunks(length, count)]
            if lengths.reshape(len(inner), -1).sum(1).tolist() == inner and (rest := inside(inner)) is not None:
                return (count, *rest)
        return () if left == 1 else None

    return inside([int(lengths.sum())])


def print_mapping(layout: Layout) -> dict[str, Any] | None:
    """None where a dim has irregular tiles."""
    for form in _forms(layout) if all(cut.is_plain for cut in layout.cuts) else ():
        if all(len(cut.axes) <= 1 for cut in form.cuts):
            mapping = [cut.axes[0] if cut.axes else -1 for cut in form.cuts]
            return {**_mesh_keys(form.mesh), "dims_mapping": mapping, "partial_dims": list(form.partial)}
    return None


def print_placements(layout: Layout, shape: tuple[int, ...]) -> dict[str, Any] | None:
    """None where DTensor would give a device another slice."""
    for form in _forms(layout):
        names = {COPY: "Replicate()", PARTIAL: "Partial()"}
        placements = tuple(names.get(state, f"Shard({state})") for state in form.states())
        # A process group sorts its ranks, so DTensor ignores any other order along an axis.
        ascends = all((np.diff(form.mesh.devices(), axis=axis) > 0).all() for axis in form.cut_axes)
        if ascends and _from_placements(form.mesh, placements, shape) == form:
            return {**_mesh_keys(form.mesh), "placements": list(placements) or ["Replicate()"]}
    return None
