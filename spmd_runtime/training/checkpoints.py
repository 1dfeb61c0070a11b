"""A folder of numbered checkpoints. Each is written under another name and renamed once it is complete."""

import io
import os
import pickle
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from planner.errors import InvalidInputError, RunError
from spmd_runtime.training.checkpoint_storage import Pieces, read_metadata, read_pieces, stored_types, write_pieces
from spmd_runtime.training.group import failing_together, from_all, from_first
from spmd_runtime.training.placements import Placement

FORMAT_VERSION = 1
_MANIFEST = "manifest.pt"
_NAME = re.compile(r"checkpoint-(\d+)")
_UNFINISHED = ".unfinished-checkpoint"
_KERNEL_OPTIONS = ("params", "param_names", "fused", "foreach", "capturable")
"""What a resumed optimizer keeps as it was built, because it concerns this run's ranks and devices."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def numbered(folder: Path) -> list[tuple[int, Path]]:
    """The complete checkpoints in a folder, oldest first."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted((int(match[1]), path) for path in paths if (match := _NAME.fullmatch(path.name)))


def latest(path: Path) -> Path | None:
    """The checkpoint that `path` is, or the newest one in it."""
    return path if (path / _MANIFEST).exists() else next((found for _, found in reversed(numbered(path))), None)


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = torch.load(checkpoint / _MANIFEST, map_location="cpu", weights_only=True)
        version = manifest["format_version"]
    except Exception as error:
        cause = "it holds more than plain data" if isinstance(error, pickle.UnpicklingError) else error
        raise InvalidInputError(f"Cannot read {checkpoint / _MANIFEST}: {cause}.") from None
    if version != FORMAT_VERSION:
        raise InvalidInputError(
            f"{checkpoint} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade Shardwright."
        )
    return manifest


def save(
    folder: Path,
    placed: Mapping[str, Placement],
    tiles: Mapping[str, Tensor],
    parts: Sequence[Stateful],
    notes: Mapping[str, Any],
    keep: int | None,
) -> Path:
    rank, unfinished = dist.get_rank(), folder / _UNFINISHED
    pieces = {f"model.{name}": _pieces(placed[name], tile) for name, tile in tiles.items()}
    manifests = []
    for number, part in enumerate(parts):
        if not isinstance(part, Optimizer):
            manifests.append({"kind": type(part).__name__, "state": part.state_dict()})
            continue
        plain, cut = _split_state(part, tiles)
        for name, state in cut.items():
            pieces |= {_state_key(number, name, key): _pieces(placed[name], tile) for key, tile in state.items()}
        mine = {
            name: {"plain": plain[name], "cut": list(cut[name])} for name in plain if rank == placed[name].owners[0]
        }
        groups = [
            {key: value for key, value in group.items() if key not in _KERNEL_OPTIONS} for group in part.param_groups
        ]
        everyones = {name: entry for entries in from_all(mine) for name, entry in entries.items()}
        manifests.append({"kind": type(part).__name__, "groups": groups, "state": everyones})
    with failing_together(), _writing(folder):
        manifest = _as_plain_data({"format_version": FORMAT_VERSION, "parts": manifests, **notes})
        if rank == 0:
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
    write_pieces(unfinished, pieces)
    final = folder
    with failing_together(), _writing(folder):
        if rank == 0:
            final = _finish(folder, manifest, keep)
    return from_first(final)


def load(
    checkpoint: Path, placed: Mapping[str, Placement], tiles: Mapping[str, Tensor], parts: Sequence[Stateful]
) -> dict[str, Any]:
    """Everything is checked before anything is changed. It needs no other rank."""
    manifest, metadata = read_manifest(checkpoint), read_metadata(checkpoint)
    shapes = {name: tuple(entry["shape"]) for name, entry in manifest["tensors"].items()}
    for name in (*placed, *shapes):
        there, here = shapes.get(name), placed[name].source.shape if name in placed else None
        if there != here:
            raise InvalidInputError(
                f"{checkpoint} is of another model: {name} is {'absent' if there is None else list(there)} there "
                f"and {'absent' if here is None else list(here)} here."
            )
    kinds, saved_kinds = [type(part).__name__ for part in parts], [entry["kind"] for entry in manifest["parts"]]
    if kinds != saved_kinds[: len(kinds)]:
        raise InvalidInputError(
            f"{checkpoint} was saved with {saved_kinds}, and cannot be loaded into {kinds}. "
            "Pass the same objects in the same order, or none for the weights alone."
        )
    types = stored_types(metadata)
    pieces = {f"model.{name}": _pieces(placed[name], tile) for name, tile in tiles.items()}
    states = []
    for number, (part, saved) in enumerate(zip(parts, manifest["parts"], strict=False)):
        if not isinstance(part, Optimizer):
            states.append(saved["state"])
            continue
        if len(saved["groups"]) != len(part.param_groups):
            raise InvalidInputError(
                f"{checkpoint} has {len(saved['groups'])} parameter groups, and the optimizer {len(part.param_groups)}."
            )
        state = {}
        for index, name in enumerate(_names_in(part, tiles)):
            if entry := saved["state"].get(name):
                keys = {key: _state_key(number, name, key) for key in entry["cut"]}
                cut = {
                    key: torch.zeros_like(tiles[name], dtype=types[keys[key]][1]) for key in keys if keys[key] in types
                }
                pieces |= {keys[key]: _pieces(placed[name], tile) for key, tile in cut.items()}
                state[index] = entry["plain"] | cut
        groups = [now | then for now, then in zip(part.state_dict()["param_groups"], saved["groups"], strict=True)]
        states.append({"state": state, "param_groups": groups})
    read_pieces(checkpoint, pieces, metadata)
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    return manifest


def _pieces(placement: Placement, tile: Tensor) -> Pieces:
    return Pieces.of(placement.source.shape, tile, placement.regions(dist.get_rank()))


def _state_key(part: int, name: str, key: str) -> str:
    return f"optimizer.{part}.{name}.{key}"


def _names_in(optimizer: Optimizer, tiles: Mapping[str, Tensor]) -> list[str]:
    names = {tile: name for name, tile in tiles.items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if any(parameter not in names for parameter in parameters):
        raise InvalidInputError("The optimizer has parameters that are not the trainer's. Use `trainer.optimizer`.")
    return [names[parameter] for parameter in parameters]


def _split_state(
    optimizer: Optimizer, tiles: Mapping[str, Tensor]
) -> tuple[dict[str, dict[str, Any]], dict[str, dict[str, Tensor]]]:
    """By parameter: the state that its ranks have alike, such as a step count, and the state that is cut like it."""
    plain: dict[str, dict[str, Any]] = {}
    cut: dict[str, dict[str, Tensor]] = {}
    for name in _names_in(optimizer, tiles):
        plain[name], cut[name] = {}, {}
        for key, value in optimizer.state.get(tiles[name], {}).items():
            if isinstance(value, Tensor) and value.ndim and value.shape == tiles[name].shape:
                cut[name][key] = value.contiguous()
            else:
                plain[name][key] = value.cpu() if isinstance(value, Tensor) else value
    return plain, cut


def _as_plain_data(manifest: dict[str, Any]) -> bytes:
    """Found out now, and not on the day that the checkpoint is needed."""
    buffer = io.BytesIO()
    try:
        torch.save(_without_numpy(manifest), buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        raise InvalidInputError(
            "A checkpoint holds only tensors, numbers, strings and containers of them, so that loading runs no code. "
            f"Convert this: {culprit[1] if culprit else str(error)[:200]}"
        ) from None
    return buffer.getvalue()


def _without_numpy(item: Any) -> Any:
    """A schedule written with NumPy leaves its scalars in the learning rates."""
    if type(item) is dict:
        return {key: _without_numpy(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_without_numpy, item))
    return item.item() if isinstance(item, np.generic) else item


def _finish(folder: Path, manifest: bytes, keep: int | None) -> Path:
    unfinished, earlier = folder / _UNFINISHED, numbered(folder)
    read_metadata(unfinished)
    (unfinished / _MANIFEST).write_bytes(manifest)
    _flush(unfinished / _MANIFEST, unfinished)
    final = unfinished.rename(folder / f"checkpoint-{earlier[-1][0] + 1 if earlier else 1:06}")
    _flush(folder)
    for _, old in earlier[: max(0, len(earlier) + 1 - keep)] if keep else ():
        # Renamed first, so that a half-deleted one is never taken for a checkpoint.
        shutil.rmtree(old.rename(unfinished))
    return final


def _flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write a checkpoint in {folder}: {error.strerror}. Earlier ones are intact.") from None
