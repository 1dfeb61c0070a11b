"""Fills a rank's tiles from a model, from files or from an initialiser."""

import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from planner.errors import InvalidInputError, suggestion
from planner.graph.schema import Parameter, Source
from spmd_runtime.given import checked_tensor
from spmd_runtime.tiles import DTYPES, slices
from spmd_runtime.training.group import failing_together, from_all, wire_device
from spmd_runtime.training.initialisation import Initialiser, initial_value
from spmd_runtime.training.placements import Placement
from spmd_runtime.training.regions import Box
from spmd_runtime.training.tensor_files import stored_tensors

_MOST_SLICES = 16
"""Beyond this many, one read of the whole tensor is faster."""


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, box: Box | None = None) -> Tensor: ...


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Under every name, tied ones and buffers that are not saved included."""
    return {**dict(model.named_parameters(remove_duplicate=False)), **dict(model.named_buffers(remove_duplicate=False))}


def check_model(model: nn.Module, placed: Mapping[str, Placement]) -> None:
    """A plan carries its own graph, so with another model it would silently train the wrong thing."""
    tensors, again = model_tensors(model), "Capture this model and plan again."
    planned = {name: placement for placement in placed.values() for name in placement.names}
    for name, placement in planned.items():
        if name not in tensors:
            hint = suggestion(name, tensors.keys() - planned.keys())
            raise InvalidInputError(
                f"The plan is for another model: it has {name}, and this one does not.{hint} {again}"
            )
        tensor, source = tensors[name], placement.source
        if (tuple(tensor.shape), tensor.dtype) != (source.shape, DTYPES[source.dtype]):
            found = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
            recast = f" Or build it in {source.dtype}." if tuple(tensor.shape) == source.shape else ""
            raise InvalidInputError(f"{name} is {found} in the model, but {source.type} in the plan. {again}{recast}")
        if tensor is not tensors[source.name]:
            raise InvalidInputError(f"{name} and {source.name} are tied in the plan, but not in the model. {again}")
    first_names: dict[Tensor, str] = {}
    trains = any(placement.is_trained for placement in placed.values())
    for name, tensor in tensors.items():
        if name not in planned:
            raise InvalidInputError(f"The plan is for another model: this one has {name}, and it does not. {again}")
        if planned[first_names.setdefault(tensor, name)] is not planned[name]:
            raise InvalidInputError(
                f"{name} and {first_names[tensor]} are tied in the model, but not in the plan. {again}"
            )
        source = planned[name].source
        if trains and isinstance(source, Parameter) and tensor.requires_grad and not source.requires_grad:
            raise InvalidInputError(f"{name} is frozen in the plan, but not in the model. {again}")


def tile_from_whole(placement: Placement, whole: Tensor, rank: int, device: torch.device) -> Tensor:
    tile = _blank(placement, rank, device)
    if not placement.is_later_term(rank):
        tile.copy_(whole.detach().reshape(placement.view_shape)[slices(placement.box(rank))])
    return tile


def tile_from_file(placement: Placement, stored: Readable, rank: int, device: torch.device) -> Tensor:
    def checked(part: Tensor) -> Tensor:
        # Floats go straight to the tile's dtype, so that a float32 master keeps the file's precision.
        if part.is_floating_point() and placement.dtype.is_floating_point:
            return part
        return checked_tensor(
            placement.source.model_copy(update={"shape": tuple(part.shape)}), part, placement.names[0]
        )

    if len(regions := placement.regions(rank)) > _MOST_SLICES:
        return tile_from_whole(placement, checked(stored.read()), rank, device)
    tile = _blank(placement, rank, device)
    for region in () if placement.is_later_term(rank) else regions:
        region.of(tile).copy_(checked(stored.read(region.box)))
    return tile


def find_stored(source: Source, stored: Mapping[str, Readable]) -> Readable | None:
    for name in (source.name, *getattr(source, "aliases", ())):
        if name in stored:
            if stored[name].shape != source.shape:
                raise InvalidInputError(
                    f"{name} has the shape {list(stored[name].shape)} in the file, but {list(source.shape)} "
                    "in the plan. Give tensors of the planned shapes, or plan again."
                )
            return stored[name]
    return None


def load_tiles(
    placed: Mapping[str, Placement],
    device: torch.device,
    stored: Mapping[str, Readable],
    whole: Callable[[Placement], Tensor],
) -> dict[str, Tensor]:
    """This rank's tiles: slices of what is stored, or else of `whole`, which is asked for one tensor at a time."""
    rank, tiles = dist.get_rank(), {}
    with failing_together():
        for name, placement in placed.items():
            if placement.device_of(rank) is None:
                continue
            if found := find_stored(placement.source, stored):
                tiles[name] = tile_from_file(placement, found, rank, device)
            else:
                tiles[name] = tile_from_whole(placement, whole(placement), rank, device)
    return tiles


def model_tiles(
    model: nn.Module,
    placed: Mapping[str, Placement],
    device: torch.device,
    path: Path | None,
    fresh: Sequence[str],
    init: Initialiser | None,
    seed: int,
) -> dict[str, Tensor]:
    """From the files at `path`; else from the model's own values; else, on the meta device, by initialising."""
    tensors, rank = model_tensors(model), dist.get_rank()
    with failing_together():
        stored = _stored_for(model, placed, path, fresh) if path else {}
    unstored = [name for name, placement in placed.items() if not find_stored(placement.source, stored)]
    disputed = _disputed({name: tensors[name] for name in unstored})

    def whole(placement: Placement) -> Tensor:
        name = placement.source.name
        return initial_value(model, name, seed, init) if tensors[name].is_meta else tensors[name]

    tiles = load_tiles({name: placed[name] for name in placed if name not in disputed}, device, stored, whole)
    # As under DistributedDataParallel, rank 0's values count. Copies that start apart would stay apart.
    for name in disputed:
        value = torch.empty(tensors[name].shape, dtype=tensors[name].dtype, device=wire_device(device))
        with failing_together():
            if rank == 0:
                value.copy_(whole(placed[name]).detach())
        dist.broadcast(value.view(-1).view(torch.uint8), 0)
        if placed[name].device_of(rank) is not None:
            tiles[name] = tile_from_whole(placed[name], value, rank, device)
    return {name: tiles[name] for name in placed if name in tiles}


def fingerprint(tensor: Tensor) -> int | None:
    if tensor.is_meta or not tensor.numel():
        return None
    return zlib.crc32(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)


def _disputed(tensors: Mapping[str, Tensor]) -> list[str]:
    """The tensors whose values differ between ranks."""
    if dist.get_world_size() == 1:
        return []
    by_tensor = zip(*from_all([fingerprint(tensor) for tensor in tensors.values()]), strict=True)
    return [name for name, prints in zip(tensors, by_tensor, strict=True) if len(set(prints)) > 1]


def _stored_for(
    model: nn.Module, placed: Mapping[str, Placement], path: Path, fresh: Sequence[str]
) -> dict[str, Readable]:
    stored: dict[str, Readable] = dict(found := stored_tensors(path))
    saved = model.state_dict().keys()
    lacks_some = any(name in saved and found.keys().isdisjoint(each.names) for name, each in placed.items())
    if lacks_some and "transformers" in sys.modules:
        from spmd_runtime.training.hugging_face import under_model_names

        stored = dict(under_model_names(model, found))
    for name, placement in placed.items():
        if any(fnmatchcase(alias, pattern) for alias in placement.names for pattern in fresh):
            stored = {key: tensor for key, tensor in stored.items() if key not in placement.names}
        elif name in saved and not find_stored(placement.source, stored):
            raise InvalidInputError(
                f"{path} has no {name}.{suggestion(name, stored.keys() - saved)} If it is new, as a task's head is, "
                f"pass fresh=[{name!r}] (globs work) to initialise it."
            )
    return stored


def _blank(placement: Placement, rank: int, device: torch.device) -> Tensor:
    return torch.zeros(placement.tile_shape(rank), dtype=placement.dtype, device=device if placement.is_used else "cpu")
