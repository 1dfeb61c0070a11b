"""The ways to hold one weight: the layout in which ops use it, the axes that spread it further, and the ZeRO level."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cost_models import stream_s
from planner.decisions import Holding
from planner.layouts.layout import Layout, nested_cut
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh
from planner.lowering.overlap import bucket_bytes
from planner.pricing.kernels import OPTIMIZER_STATES, master_dtype, optimizer_bytes_moved, received_share
from planner.request import Training
from planner.search.choices import Choices, Floats, Reshards
from planner.search.space import Axes
from planner.tensors import ITEM_BYTES, TensorType

_SIMPLER_FIRST = 1e-6
"""A higher ZeRO level must win by this share of its time."""


class Use(NamedTuple):
    """How a training step uses a weight."""

    tensor: TensorType
    is_trained: bool
    is_saved: bool
    micro_batches: int
    forward_window_s: float
    """The computation in one micro-batch's forward that can hide its gather."""
    backward_window_s: float


class _Variants(NamedTuple):
    used: NDArray[np.int64]
    zero: NDArray[np.int64]
    spread: Sequence[tuple[int, ...]]
    degree: Floats
    terms: Floats
    """[gather, scatter, sum over the other axes][latency, seconds per byte used, bucket bytes][variant]"""


@lru_cache(maxsize=1024)
def _variants(used: Choices, rank: int, axes: Axes, levels: tuple[int, ...], links: Links) -> _Variants:
    rows, terms = [], []
    for option, layout in enumerate(used.layouts(axes.mesh, rank)):
        mesh, copies = layout.mesh, layout.copy_axes if rank else ()
        if axes.zero_axes is not None and mesh == axes.mesh:
            spreads = [tuple(axis for axis in copies if axis in axes.zero_axes)]
        else:
            spreads = [copies[start:] for start in range(len(copies))]
        variants = [(zero, spread) for spread in spreads if spread for zero in levels if zero]
        if 0 in levels or not variants:
            variants.insert(0, (0, ()))
        for zero, spread in variants:
            rows.append((option, zero, spread, mesh.count(spread)))
            terms.append(_terms(mesh, layout.shared, spread, links))
    options, zeros, spreads, degrees = map(list, zip(*rows, strict=True))
    return _Variants(
        np.array(options), np.array(zeros), spreads, np.array(degrees, float), np.array(terms).transpose(1, 2, 0)
    )


@lru_cache(maxsize=16_384)
def _terms(
    mesh: Mesh, shared: tuple[int, ...], spread: tuple[int, ...], links: Links
) -> list[tuple[float, float, float]]:
    scattered = tuple(axis for axis in shared if axis in spread)
    rest = tuple(axis for axis in shared if axis not in spread)
    steps = [("all_gather", spread, 1), ("reduce_scatter", scattered, 1), ("all_reduce", rest, mesh.count(spread))]
    found = []
    for kind, group, degree in steps:
        latency_s, per_byte_s = links.terms(kind, mesh, group)
        found.append(
            (
                latency_s,
                per_byte_s * received_share(kind, mesh.count(group)) / degree,
                bucket_bytes(latency_s, per_byte_s, links),
            )
        )
    return found


@dataclass(frozen=True)
class Holdings:
    """For each option: its time in a training step, and its memory by how long it lasts."""

    tensor: TensorType
    mesh: Mesh
    choices: Choices
    variants: _Variants
    pinned: Layout | None
    seconds: Floats
    resident_bytes: Floats
    gradient_bytes: Floats
    passing_bytes: Floats
    """Only while its block runs."""
    stored_bytes: Floats

    def holding(self, option: int) -> Holding:
        used = self.choices.layout(int(self.variants.used[option]), self.mesh, self.tensor.rank)
        stored = self.pinned or _spread(used, self.variants.spread[option], self.tensor.shape)
        return Holding(stored, used, int(self.variants.zero[option]))


def _spread(used: Layout, axes: tuple[int, ...], shape: tuple[int, ...]) -> Layout:
    """Cuts one dim further: the first that divides evenly, else the one that leaves the smallest tile."""
    cuts = list(used.cuts)
    if axes:
        local, degree = used.largest_shape(shape), used.mesh.count(axes)
        dim = min(
            range(len(shape)),
            key=lambda dim: (-local[dim] % degree / max(local[dim], 1), shape[dim] % (used.counts[dim] * degree) > 0),
        )
        cuts[dim] = nested_cut(shape[dim], used.mesh, cuts[dim], axes)
    return Layout(used.mesh, tuple(cuts))


def holdings_of(
    use: Use, used: Choices, axes: Axes, pinned: Layout | None, reshards: Reshards, training: Training
) -> Holdings:
    tensor, count, links, mesh = use.tensor, use.micro_batches, reshards.links, axes.mesh
    master = ITEM_BYTES[master_dtype(tensor.dtype, use.is_trained, training)]
    wire = master if training.gradient_reduction == "float32" else tensor.item_bytes
    if pinned is None:
        levels = (0, 3) if not use.is_trained else (0, 1, 2, 3) if count > 1 else (0, 2, 3)
        variants = _variants(used, tensor.rank, axes, levels if axes.zero is None else (axes.zero,), links)
    else:
        zeros = np.repeat([1, 3], len(used))
        variants = _Variants(np.tile(np.arange(len(used)), 2), zeros, (), np.empty(0), np.empty(0))
    zero, elements = variants.zero, used.elements(mesh, tensor.shape)[variants.used]
    accumulates_whole = (zero < 2) & (count > 1)
    wire_bytes = np.where(accumulates_whole, master, wire)
    if pinned is None:
        stored = np.ceil(elements / variants.degree)
        sizes = np.stack(
            [elements * tensor.item_bytes, elements * wire_bytes, elements * (master if count > 1 else wire)]
        )
        latency_s, per_byte_s, bucket = variants.terms.transpose(1, 0, 2)
        gather_s, scatter_s, rest_s = latency_s * np.clip(sizes / bucket, 0.02, 1) + per_byte_s * sizes
    else:
        source = Choices.pinned([pinned], mesh)
        stored = np.full(len(zero), float(pinned.largest_elements(tensor.shape)))
        gather_s, scatter_s = (
            reshards.table(tensor, source, used, backward)[0, variants.used] for backward in (False, True)
        )
        scatter_s, rest_s = scatter_s * wire_bytes / tensor.item_bytes, 0 * gather_s

    def exposed(seconds: Floats, window_s: float) -> Floats:
        share = links.device.overlap_cost if training.overlap else 1.0
        return np.maximum(share * seconds, seconds - window_s)

    is_gathered, device = (gather_s > 0) | (stored != elements), links.device
    regather_s = np.where((zero == 3) & use.is_saved, gather_s, 0)
    fetches = np.where(zero == 3, count, 1)
    seconds = fetches * exposed(gather_s, use.forward_window_s)
    if master != tensor.item_bytes:
        seconds += fetches * (1 + (regather_s > 0)) * stream_s(device, stored * (master + tensor.item_bytes))
    total = np.where(accumulates_whole, elements, stored) * use.is_trained
    if use.is_trained:
        each_s = regather_s + np.where(zero >= 2, scatter_s, 0)
        seconds += (count - 1) * exposed(each_s, use.backward_window_s)
        seconds += exposed(regather_s + scatter_s + rest_s, use.backward_window_s)
        if (count > 1 or master != wire) and not training.stack.fused_accumulation:
            seconds += count * stream_s(device, total * (tensor.item_bytes + master * min(count, 2)))
        seconds += optimizer_bytes_moved(stored * master, training) * stream_s(device, 1e12) / 1e12
    else:
        seconds += count * exposed(regather_s, use.backward_window_s)
    copy_bytes = elements * tensor.item_bytes * (is_gathered | (master != tensor.item_bytes))
    states = OPTIMIZER_STATES[training.optimizer] * use.is_trained
    resident = stored * master * (1 + states) + np.where(zero < 3, copy_bytes, 0)
    fresh_gradient = (
        elements * tensor.item_bytes * use.is_trained * ((count > 1) | (scatter_s + rest_s > 0) | (master != wire))
    )
    passing = np.where(zero == 3, copy_bytes, 0) + fresh_gradient / 2
    gradient_bytes = total * (master + 2 * training.stack.gradient_copies * training.stack.resident_gradients)
    seconds *= 1 + _SIMPLER_FIRST * zero
    return Holdings(tensor, mesh, used, variants, pinned, seconds, resident, gradient_bytes, passing, stored * master)
