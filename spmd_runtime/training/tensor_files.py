"""Reads slices from safetensors files, and writes one without holding more than one tensor."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from planner.errors import InvalidInputError
from planner.files import read_document, replacing
from planner.tensors import TensorType
from spmd_runtime.tiles import DTYPES, slices
from spmd_runtime.training.regions import Box

WEIGHTS_NAME = "model.safetensors"
_DTYPE_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}


class Stored(NamedTuple):
    """A tensor in a file."""

    path: Path
    key: str
    shape: tuple[int, ...]

    def read(self, box: Box | None = None) -> Tensor:
        # Opened for each read, because the pages of a mapped file count as the rank's memory while it is open.
        with safe_open(self.path, "pt") as file:
            tensor: Tensor = file.get_slice(self.key)[slices(box)] if box else file.get_tensor(self.key)
        return tensor


def stored_tensors(path: Path) -> dict[str, Stored]:
    """What a safetensors file, or a folder as Hugging Face saves it, contains. Only headers are read."""
    if not path.exists():
        raise InvalidInputError(
            f"There is no file or folder {path}. For a model on the hub, give the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    found = {}
    for file_path in _files_in(path) if path.is_dir() else [path]:
        try:
            with safe_open(file_path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    found[key] = Stored(file_path, key, tuple(file.get_slice(key).get_shape()))
        except (OSError, SafetensorError) as error:
            raise InvalidInputError(f"Cannot read {file_path} as safetensors: {error}") from None
    return found


def _files_in(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_NAME).exists():
        return [folder / WEIGHTS_NAME]
    if (index_path := folder / f"{WEIGHTS_NAME}.index.json").exists():
        index = read_document(index_path)
        if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
            raise InvalidInputError(f"{index_path} has no `weight_map`. Save the model again.")
        return sorted({folder / Path(str(name)).name for name in index["weight_map"].values()})
    if len(files := sorted(folder.glob("*.safetensors"))) != 1:
        raise InvalidInputError(
            f"{folder} has no {WEIGHTS_NAME} and no index of its parts. Give the path of a safetensors file. "
            "Pickled weights (.bin, .pt) are not read, and a trainer's checkpoint is read by `trainer.load`."
        )
    return files


def write_safetensors(path: Path, types: Mapping[str, TensorType], tensors: Iterable[Tensor]) -> None:
    """`tensors` come in the order of `types`, and are converted to them. A failure leaves the old file whole.

    The library's own writer wants all tensors in memory at once.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    # Widest elements first, which keeps every tensor aligned.
    for name, type_ in sorted(types.items(), key=lambda item: -item[1].item_bytes):
        offsets[name], end = end, end + type_.bytes
        header[name] = {"dtype": _DTYPE_CODES[type_.dtype], "shape": type_.shape, "data_offsets": (offsets[name], end)}
    text = json.dumps(header).encode()
    text = text.ljust(8 * math.ceil(len(text) / 8))
    # If the folder cannot be made, opening the file says why.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        start = file.write(struct.pack("<Q", len(text)) + text)
        for (name, type_), tensor in zip(types.items(), tensors, strict=True):
            file.seek(start + offsets[name])
            if type_.bytes:
                flat = tensor.to("cpu", DTYPES[type_.dtype]).reshape(-1).contiguous()
                file.write(flat.view(torch.uint8).numpy().data)
