"""XLA's HLO shardings, such as `{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}`."""

import math
import re

import numpy as np

from planner.errors import StrategyError
from planner.layouts.layout import WHOLE, Cut, Layout
from planner.layouts.mesh import Mesh

MAX_IOTA_DIMS = 32
_NUMBERS = r"\d{1,9}(?:,\d{1,9})*"
_MAXIMAL = re.compile(r"\{maximaldevice=(\d{1,9})\}")
_TILED = re.compile(
    rf"\{{devices=\[(?P<tiles>{_NUMBERS})\]"
    rf"(?:(?P<ids>{_NUMBERS})|<=\[(?P<iota>{_NUMBERS})\](?:T\((?P<perm>{_NUMBERS})\))?)"
    r"(?:(?P<replicate>last_tile_dim_replicate)|last_tile_dims=\{(?P<kinds>[a-z,]+)\})?\}"
)


def parse_hlo(text: str, shape: tuple[int, ...], devices: int) -> Layout:
    compact = "".join(text.split()).removeprefix("sharding=")
    if (start := compact.find("metadata={")) >= 0 and compact.endswith("}}"):
        compact = compact[:start] + "}"
    if compact == "{replicated}":
        return Layout.replicated(Mesh((devices,)), len(shape))
    if compact == "{unreduced}":
        return Layout(Mesh((devices,)), (WHOLE,) * len(shape), partial=(0,))
    if owner := _MAXIMAL.fullmatch(compact):
        return _single_owner(int(owner[1]), shape, devices)
    found = _TILED.fullmatch(compact)
    if found is None:
        raise StrategyError(f"{text[:200]!r} is not an HLO sharding. One looks like {{devices=[2,4]<=[8]}}.")
    tiles = _numbers(found["tiles"])
    kinds = ["replicated"] if found["replicate"] else found["kinds"].split(",") if found["kinds"] else []
    if unknown := set(kinds) - {"replicated", "unreduced"}:
        raise StrategyError(f"last_tile_dims may be replicated or unreduced, not {min(unknown)}.")
    if len(tiles) - len(kinds) != len(shape):
        raise StrategyError(f"the sharding tiles {len(tiles) - len(kinds)} dims, but the tensor has {len(shape)}.")
    if math.prod(tiles) != devices:
        raise StrategyError(f"the sharding is for {math.prod(tiles)} devices, but there are {devices}.")
    order = _numbers(found["ids"]) if found["ids"] else _iota(_numbers(found["iota"]), found["perm"], devices)
    partial = tuple(len(shape) + place for place, kind in enumerate(kinds) if kind == "unreduced")
    return Layout(ordered_mesh(tiles, order), tuple(Cut((dim,)) for dim in range(len(shape))), partial)


def ordered_mesh(shape: tuple[int, ...], order: tuple[int, ...]) -> Mesh:
    counted = tuple(range(math.prod(shape)))
    if tuple(sorted(order)) != counted:
        raise StrategyError(f"the device list must name each of the devices 0 to {len(counted) - 1} once.")
    if len(shape) > MAX_IOTA_DIMS:
        raise StrategyError(f"a mesh may have at most {MAX_IOTA_DIMS} axes.")
    return Mesh(shape, None if order == counted else order)


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split(",")))


def _iota(shape: tuple[int, ...], perm: str | None, devices: int) -> tuple[int, ...]:
    axes = _numbers(perm) if perm else tuple(range(len(shape)))
    if len(shape) > MAX_IOTA_DIMS or math.prod(shape) != devices or sorted(axes) != list(range(len(shape))):
        raise StrategyError(f"the iota form must count {devices} devices, and its T(...) must permute its dims.")
    return tuple(np.arange(devices).reshape(shape).transpose(axes).ravel().tolist())


def _single_owner(owner: int, shape: tuple[int, ...], devices: int) -> Layout:
    if owner >= devices:
        raise StrategyError(f"there is no device {owner} among {devices}.")
    if not shape and devices > 1:
        raise StrategyError("a scalar has no dim to leave empty on the other devices. Use {replicated}.")
    cuts = [WHOLE] * len(shape)
    if shape:
        cuts[0] = Cut.with_tiles((0,), [(0, shape[0] if device == owner else 0) for device in range(devices)], shape[0])
    return Layout(Mesh((devices,)), tuple(cuts))


def owner_of(layout: Layout, shape: tuple[int, ...]) -> int | None:
    """The device that holds the whole tensor, if no other holds any of it."""
    counts = layout.counts
    if layout.mesh.size == 1 or math.prod(counts) != layout.mesh.size:
        return None
    owns = np.ones(layout.mesh.size, bool)
    for cut, size, count in zip(layout.cuts, shape, counts, strict=True):
        # Of plain tiles, only the first can be everything.
        spans = cut.tiles or cut.spans(size, count, 0)
        if cut.mirrored or (0, size) not in spans or sum(stop - start for start, stop in spans) != size:
            return None
        owns &= layout.mesh.index(cut.axes) == spans.index((0, size))
    return int(owns.argmax())


def print_hlo(layout: Layout, shape: tuple[int, ...]) -> str | None:
    """None for tiles that XLA would cut otherwise."""
    layout = layout.values_only().canonical()
    mesh = layout.mesh
    if not all(cut.is_plain for cut in layout.cuts):
        owner = owner_of(layout, shape)
        return None if owner is None else f"{{maximal device={owner}}}"
    if not layout.cut_axes and not layout.partial:
        return "{replicated}"
    last = {"unreduced": layout.partial, "replicated": layout.copy_axes}
    last = {kind: axes for kind, axes in last.items() if axes}
    tiles = (*layout.counts, *map(mesh.count, last.values()))
    perm = (*layout.cut_axes, *layout.partial, *layout.copy_axes)
    if mesh.order is not None:
        order = _joined(mesh.devices().transpose(perm).ravel().tolist())
    else:
        order = f"<=[{mesh.size}]" if list(perm) == sorted(perm) else f"<=[{_joined(mesh.shape)}]T({_joined(perm)})"
    suffix = f" last_tile_dims={{{', '.join(last)}}}" if layout.partial else " last_tile_dim_replicate" if last else ""
    return f"{{devices=[{_joined(tiles)}]{order}{suffix}}}"


def _joined(numbers: tuple[int, ...] | list[int]) -> str:
    return ",".join(map(str, numbers))
