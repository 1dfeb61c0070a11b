"""One device's side of a `Move`. Whatever the kind, the boxes come from `pieces`; the kind picks the collective."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from planner.layouts.exchange import pieces, spans_of
from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.program import MoveKind
from spmd_runtime.communication.communicator import Group
from spmd_runtime.communication.packing import Box, Packing, Shape, elements
from spmd_runtime.messages import AllGather, AllReduce, AllToAll, ReduceScatter, Talk
from spmd_runtime.tiles import shape_of, slices


class Reshard(NamedTuple):
    shape: Shape
    source: Layout
    target: Layout


Transfer = Callable[[Sequence[Tensor], bool], Talk[list[Tensor]]]
"""From the tiles, and whether they may be overwritten. It yields one message, and returns tensors of its own."""


class _Boxes(NamedTuple):
    """One tensor's pieces, by member of the group."""

    held: Shape
    wanted: Shape
    sent: list[list[Box]]
    received: list[list[Box]]


@lru_cache(maxsize=4096)
def device_groups(mesh: Mesh, axes: tuple[int, ...]) -> tuple[Group, ...]:
    return tuple(sorted(tuple(sorted(row)) for row in mesh.groups(axes).tolist()))


@lru_cache(maxsize=16_384)
def _boxes(reshard: Reshard, device: int, group: Group) -> _Boxes:
    shape, source, target = reshard
    sent: dict[int, list[Box]] = {member: [] for member in group}
    received: dict[int, list[Box]] = {member: [] for member in group}
    for piece in pieces(shape, source, target, device, group):
        if piece.sender == device:
            sent[piece.receiver].append(piece.source)
        if piece.receiver == device:
            received[piece.sender].append(piece.target)
    held, wanted = (shape_of(spans_of(layout, shape, device)) for layout in (source, target))
    return _Boxes(held, wanted, list(sent.values()), list(received.values()))


def local_move(reshard: Reshard, device: int) -> Callable[[Tensor], Tensor]:
    """A part of a tile is copied, since a view would keep all of it in memory."""
    held, wanted, (sent,), (received,) = _boxes(reshard, device, (device,))
    if held == wanted and sent == received and sum(map(elements, sent)) == math.prod(held):
        return lambda tile: tile
    copies = [(slices(source), slices(target)) for source, target in zip(sent, received, strict=True)]
    is_covered = sum(map(elements, received)) == math.prod(wanted)

    def move(tile: Tensor) -> Tensor:
        result = tile.new_empty(wanted) if is_covered else tile.new_zeros(wanted)
        for source, target in copies:
            result[target] = tile[source]
        return result

    return move


def transfer(kind: MoveKind, reshards: Sequence[Reshard], device: int, group: Group) -> Transfer:
    if kind == "all_reduce":
        return _all_reduce([shape_of(spans_of(source, shape, device)) for shape, source, _ in reshards])
    parts = [_boxes(reshard, device, group) for reshard in reshards]
    held, wanted, me = [part.held for part in parts], [part.wanted for part in parts], group.index(device)
    sent, received = [part.sent for part in parts], [part.received for part in parts]
    if kind == "all_gather":
        segment = max(Packing(wanted, received).counts)
        own = Packing(held, [[boxes[me]] for boxes in sent], segment)
        return _named(AllGather, own, Packing(wanted, received, segment))
    if kind == "reduce_scatter":
        segment = max(Packing(held, sent).counts)
        own = Packing(wanted, [[boxes[me]] for boxes in received], segment)
        return _named(ReduceScatter, Packing(held, sent, segment), own)
    if kind == "all_to_all":
        return _all_to_all(Packing(held, sent), Packing(wanted, received))
    return _exchange(parts, me, any(source.partial or not _is_disjoint(source) for _, source, _ in reshards))


def _is_disjoint(layout: Layout) -> bool:
    return all(cut.tiles is None for cut in layout.cuts)


def _all_reduce(shapes: list[Shape]) -> Transfer:
    sizes = list(map(math.prod, shapes))

    def run(tiles: Sequence[Tensor], overwrite: bool) -> Talk[list[Tensor]]:
        in_place = overwrite and len(tiles) == 1 and tiles[0].is_contiguous()
        flat = tiles[0].view(-1) if in_place else torch.cat([tile.reshape(-1) for tile in tiles])
        del tiles
        return [part.view(shape) for part, shape in zip((yield AllReduce(flat)).split(sizes), shapes, strict=True)]

    return run


def _named(message: type[AllGather | ReduceScatter], leaving: Packing, arriving: Packing) -> Transfer:
    def run(tiles: Sequence[Tensor], overwrite: bool) -> Talk[list[Tensor]]:
        flat = leaving.pack(tiles)
        del tiles
        flat = yield message(flat)
        return arriving.unpack(flat)

    return run


def _all_to_all(leaving: Packing, arriving: Packing) -> Transfer:
    def run(tiles: Sequence[Tensor], overwrite: bool) -> Talk[list[Tensor]]:
        flat = leaving.pack(tiles)
        del tiles
        flat = yield AllToAll(flat, leaving.counts, arriving.counts)
        return arriving.unpack(flat)

    return run


def _exchange(parts: list[_Boxes], me: int, add: bool) -> Transfer:
    """What a device keeps, which for a halo is nearly everything, stays out of the buffers."""

    def others(boxes: list[list[Box]]) -> list[list[Box]]:
        return [[] if member == me else own for member, own in enumerate(boxes)]

    def arriving_from(members: range) -> Packing:
        return Packing(
            [part.wanted for part in parts], [[part.received[member] for member in members] for part in parts]
        )

    leaving = Packing([part.held for part in parts], [others(part.sent) for part in parts])
    # Terms are added in the members' order, so that devices that get the same sum also round it the same.
    earlier, later = arriving_from(range(me)), arriving_from(range(me + 1, leaving.members))
    counts, middle = [*earlier.counts, 0, *later.counts], sum(earlier.counts)
    kept = [list(zip(map(slices, part.sent[me]), map(slices, part.received[me]), strict=True)) for part in parts]
    covered = [sum(elements(box) for own in part.received for box in own) == math.prod(part.wanted) for part in parts]
    put = Tensor.add_ if add else Tensor.copy_

    def run(tiles: Sequence[Tensor], overwrite: bool) -> Talk[list[Tensor]]:
        flat = yield AllToAll(leaving.pack(tiles), leaving.counts, counts)
        results = [
            (flat.new_empty if is_covered and not add else flat.new_zeros)(part.wanted)
            for part, is_covered in zip(parts, covered, strict=True)
        ]
        earlier.unpack_into(results, flat[:middle], add)
        for result, tile, copies in zip(results, tiles, kept, strict=True):
            for source, target in copies:
                put(result[target], tile[source])
        later.unpack_into(results, flat[middle:], add)
        return results

    return run
