"""The one general reshard: every device gets the overlaps of its target tile with the source tiles, and sums them.

Each device receives only what it lacks, so an exchange reaches the lower bound on bytes. Source tiles that overlap
(the gradient of a halo) and partial sums are added, and what no source tile covers is zero.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from planner.layouts.layout import Cut, Layout, Span
from planner.layouts.mesh import Ints


class Piece(NamedTuple):
    """A box that moves between two devices, by its place in each one's local tensor."""

    sender: int
    receiver: int
    source: tuple[Span, ...]
    target: tuple[Span, ...]


def _routing(source: Layout, target: Layout) -> tuple[tuple[int, ...], Ints]:
    """The source axes on which a sender has its receiver's position, and which devices receive at all.

    Of several copies, the one in line with the receiver sends. Of the terms of a partial target, just one may get
    each piece: the one in line with the sender, or the first where the senders are copies.
    """
    if source.mesh != target.mesh:
        return source.copy_axes, (target.mesh.index(target.partial) == 0).astype(np.int64)
    first_only = tuple(axis for axis in target.partial if axis in source.copy_axes)
    return tuple(sorted({*source.copy_axes, *target.partial})), (source.mesh.index(first_only) == 0).astype(np.int64)


def pieces(
    shape: tuple[int, ...], source: Layout, target: Layout, device: int, among: Sequence[int] | None = None
) -> list[Piece]:
    """What a device sends, receives and keeps. Both ends list the pieces between them in the same order.

    `among` spares the search of all devices, where it is known that no others take part.
    """
    tied, receives = _routing(source, target)
    line = source.mesh.index(tied)
    candidates = np.arange(len(line)) if among is None else np.array(among)
    peers = candidates[line[candidates] == line[device]].tolist()
    pairs = [(peer, device) for peer in peers] + [(device, peer) for peer in peers if peer != device]
    found = []
    for sender, receiver in pairs:
        if receives[receiver]:
            per_dim = map(_overlaps, spans_of(source, shape, sender), spans_of(target, shape, receiver))
            for box in product(*per_dim):
                found.append(Piece(sender, receiver, tuple(part[0] for part in box), tuple(part[1] for part in box)))
    return found


@lru_cache(maxsize=65_536)
def spans_of(layout: Layout, shape: tuple[int, ...], device: int) -> tuple[tuple[Span, ...], ...]:
    return layout.spans(shape, device)


@lru_cache(maxsize=65_536)
def _overlaps(held: tuple[Span, ...], wanted: tuple[Span, ...]) -> tuple[tuple[Span, Span], ...]:
    found = []
    for (held_at, (a, b)), (wanted_at, (c, d)) in product(_stored(held), _stored(wanted)):
        start, stop = max(a, c), min(b, d)
        if start < stop:
            found.append(((held_at + start - a, held_at + stop - a), (wanted_at + start - c, wanted_at + stop - c)))
    return tuple(found)


def _stored(spans: tuple[Span, ...]) -> list[tuple[int, Span]]:
    return [(sum(stop - start for start, stop in spans[:place]), span) for place, span in enumerate(spans)]


def received_elements(shape: tuple[int, ...], source: Layout, target: Layout) -> Ints:
    """For each device, how many elements come from other devices."""
    tied, receives = _routing(source, target)
    mesh = source.mesh
    total = receives * mesh.count(axis for axis in source.partial if axis not in tied)
    own = receives
    for size, held, wanted in zip(shape, source.cuts, target.cuts, strict=True):
        held_tile, wanted_tile = mesh.index(held.axes), target.mesh.index(wanted.axes)
        held_spans = _bounds(held, size, mesh.count(held.axes))
        wanted_spans = _bounds(wanted, size, target.mesh.count(wanted.axes))
        mine = _overlap(held_spans[held_tile], wanted_spans[wanted_tile])
        own = own * mine
        if mesh == target.mesh and held == wanted and held.tiles is None and not set(held.axes) & set(tied):
            total = total * mine
            continue
        # A receiver hears from the tiles that agree with it on the tied axes.
        overlap = _overlap(held_spans[:, None], wanted_spans[None, :])
        overlap = overlap.reshape(*(mesh.shape[axis] for axis in held.axes), -1)
        heard = overlap.sum(tuple(place for place, axis in enumerate(held.axes) if axis not in tied))
        fixed = tuple(axis for axis in held.axes if axis in tied)
        total = total * heard.reshape(mesh.count(fixed), -1)[mesh.index(fixed), wanted_tile]
    return total - own


def _bounds(cut: Cut, size: int, count: int) -> Ints:
    """[tile, span, start or stop]."""
    if not cut.is_plain:
        return np.array([cut.spans(size, count, tile) for tile in range(count)], np.int64)
    edges = np.minimum(np.arange(count + 1) * math.ceil(size / count), size)
    return np.stack([edges[:-1], edges[1:]], -1)[:, None]


def _overlap(held: Ints, wanted: Ints) -> Ints:
    start = np.maximum(held[..., :, None, 0], wanted[..., None, :, 0])
    stop = np.minimum(held[..., :, None, 1], wanted[..., None, :, 1])
    lengths: Ints = np.maximum(stop - start, 0).sum((-1, -2))
    return lengths
