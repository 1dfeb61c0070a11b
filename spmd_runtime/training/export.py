"""Whole weights, under the names and in the dtypes that the original model loads."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from planner.errors import InvalidInputError
from planner.files import write_atomically
from planner.tensors import TensorType
from spmd_runtime.tiles import DTYPES
from spmd_runtime.training.checkpoint_storage import Pieces, read_metadata, read_pieces
from spmd_runtime.training.checkpoints import latest, read_manifest
from spmd_runtime.training.placements import Placement
from spmd_runtime.training.tensor_files import WEIGHTS_NAME, write_safetensors

Description = dict[str, Any]
"""Plain data: `tensors`, each with its `shape`, `dtype` and `keys` in the model's state dict, and a `config`."""


def describe(placed: Mapping[str, Placement], model: nn.Module | None) -> Description:
    saved = None if model is None else model.state_dict().keys()
    tensors = {
        name: {
            "shape": list(placement.source.shape),
            "dtype": placement.source.dtype,
            "keys": [key for key in placement.names if saved is None or key in saved],
        }
        for name, placement in placed.items()
    }
    return {"tensors": tensors, "config": _config_text(model)}


def _config_text(model: Any) -> str | None:
    """Only of a transformers model itself: `from_pretrained` would not find a wrapper's weights, and start afresh."""
    if not hasattr(type(model), "base_model_prefix"):
        return None
    config = copy.deepcopy(model.config)
    # The config that a model was built from may name another dtype or head, and `from_pretrained` would obey it.
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    return str(config.to_json_string())


def state_items(description: Description, whole: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The model's state dict, one tensor at a time."""
    for name, entry in description["tensors"].items():
        if entry["keys"]:
            tensor = whole(name).to(DTYPES[entry["dtype"]])
            yield from ((key, tensor) for key in entry["keys"])


def write_weights(
    path: Path, description: Description, items: Iterator[tuple[str, Tensor]], as_file: bool = False
) -> None:
    """To a `.safetensors` file, or else to a folder that `from_pretrained` reads."""
    entries = description["tensors"].values()
    types = {key: TensorType(tuple(entry["shape"]), entry["dtype"]) for entry in entries for key in entry["keys"]}
    is_file = as_file or path.suffix == ".safetensors"
    write_safetensors(path if is_file else path / WEIGHTS_NAME, types, (tensor for _, tensor in items))
    if description["config"] and not is_file:
        write_atomically(path / "config.json", description["config"].encode())


def export_weights(checkpoint: str | os.PathLike[str], path: str | os.PathLike[str]) -> None:
    """Writes a checkpoint's whole weights, in one process, with no plan and one tensor in memory at a time.

    `checkpoint` is one, or a folder of them, of which the newest counts. `path` is a `.safetensors` file or a folder.
    """
    if not (found := latest(Path(checkpoint))):
        raise InvalidInputError(f"{checkpoint} holds no checkpoint.")
    manifest, metadata = read_manifest(found), read_metadata(found)

    def whole(name: str) -> Tensor:
        entry = manifest["tensors"][name]
        tensor = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]])
        views = {torch.Size([0] * tensor.ndim): tensor} if tensor.numel() else {}
        read_pieces(found, {f"model.{name}": Pieces(tuple(tensor.shape), views)}, metadata)
        return tensor

    write_weights(Path(path), manifest, state_items(manifest, whole))
