"""Cuts tiles out of whole tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from planner.layouts.exchange import spans_of
from planner.layouts.layout import Span
from planner.program import Port, Program
from planner.tensors import ITEM_BYTES

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ITEM_BYTES}
Spans = tuple[tuple[Span, ...], ...]
"""For each dim, the parts that a device holds."""


def shape_of(spans: Spans) -> tuple[int, ...]:
    return tuple(sum(stop - start for start, stop in parts) for parts in spans)


def slices(box: Sequence[Span]) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in box)


def positions(parts: Sequence[Span], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(start, stop, device=device) for start, stop in parts])


def cut(whole: Tensor, spans: Spans) -> Tensor:
    """A view, unless a dim is mirrored."""
    for dim, parts in enumerate(spans):
        views = [whole.narrow(dim, start, stop - start) for start, stop in parts]
        whole = views[0] if len(views) == 1 else torch.cat(views, dim)
    return whole


def port_tile(program: Program, port: Port, whole: Tensor, rank: int, micro_batch: int = 0) -> Tensor:
    """A rank's part of a tensor that has the graph's shape, in the program's dtype. It may be a view of `whole`."""
    value, layout, device = program.values[port.value], program.layout_of(port.value), rank % program.devices
    if port.batch_dim is not None:
        length = whole.shape[port.batch_dim] // program.micro_batches
        whole = whole.narrow(port.batch_dim, micro_batch * length, length)
    tile = cut(whole.reshape(value.shape), spans_of(layout, value.shape, device)).to(DTYPES[value.dtype])
    # Of the terms of a partial sum, the first is the whole value.
    return torch.zeros_like(tile) if layout.partial and layout.mesh.index(layout.partial)[device] else tile
