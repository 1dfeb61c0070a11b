"""Tiles in and out of torch.distributed.checkpoint, as boxes of the model's own tensors, so any plan can read them."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from planner.errors import InvalidInputError, RunError
from spmd_runtime.training.regions import Region

_METADATA_GLOBALS = {
    "torch": {"Size"} | {name for name, item in vars(torch).items() if isinstance(item, torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


class Pieces(NamedTuple):
    """What one rank has of a tensor, by the offset of each box."""

    shape: tuple[int, ...]
    views: dict[torch.Size, Tensor]

    @classmethod
    def of(cls, shape: tuple[int, ...], tile: Tensor, regions: list[Region]) -> "Pieces":
        return cls(shape, {torch.Size(start for start, _ in each.box): each.of(tile.detach()) for each in regions})

    def chunks(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offset, view.shape) for offset, view in self.views.items()]


def write_pieces(folder: Path, pieces: Mapping[str, Pieces]) -> None:
    """Every rank must call it. A box that several ranks have is written by one of them."""
    with _explained(RunError, f"Cannot write the checkpoint {folder}"):
        dcp.save({}, storage_writer=_Writer(folder), planner=_Saving(pieces))  # type: ignore[attr-defined]


def read_pieces(folder: Path, pieces: Mapping[str, Pieces], metadata: Metadata) -> None:
    """Fills the pieces. It needs no other rank."""
    with _explained(InvalidInputError, f"The checkpoint {folder} is damaged"):
        dcp.load({}, storage_reader=_Reader(folder, metadata), planner=_Loading(pieces, metadata), no_dist=True)  # type: ignore[attr-defined]


def read_metadata(folder: Path) -> Metadata:
    """Also checks that every file it refers to is there in full."""
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        ends: dict[str, int] = {}
        for place in metadata.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name, end in ends.items():
            if PurePath(name).name != name or (folder / name).stat().st_size < end:
                raise ValueError(f"{name} is cut short or lies elsewhere")
    except Exception as error:
        raise InvalidInputError(
            f"The checkpoint {folder} is damaged or incomplete: {error}. All ranks must see the same folder."
        ) from None
    return metadata


def stored_types(metadata: Metadata) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    entries = metadata.state_dict_metadata.items()
    return {
        key: (tuple(entry.size), entry.properties.dtype)
        for key, entry in entries
        if isinstance(entry, TensorStorageMetadata)
    }


@contextmanager
def _explained(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        rank, (cause, _) = min(error.failures.items())
        raise kind(f"{what}: {cause} (rank {rank}).") from None


class _MetadataUnpickler(pickle.Unpickler):
    """PyTorch stores the index of a checkpoint as a pickle, and would run whatever is in it."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint of ours does")
        return super().find_class(module, name)


class _Writer(dcp.FileSystemWriter):  # type: ignore[name-defined,misc]
    def storage_meta(self) -> None:
        """Without it, the index holds no path of the machine that wrote it."""


class _Reader(dcp.FileSystemReader):  # type: ignore[name-defined,misc]
    def __init__(self, folder: Path, metadata: Metadata) -> None:
        super().__init__(folder)
        self._checked_metadata = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._checked_metadata


class _Saving(dcp.DefaultSavePlanner):  # type: ignore[name-defined,misc]
    def __init__(self, pieces: Mapping[str, Pieces]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces

    def create_local_plan(self) -> SavePlan:
        items = []
        for key, pieces in self._pieces.items():
            for chunk in pieces.chunks():
                properties = TensorProperties(pieces.views[chunk.offsets].dtype)
                data = TensorWriteData(chunk, properties, torch.Size(pieces.shape))
                items.append(WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self._pieces[index.fqn].views[index.offset]


class _Loading(dcp.DefaultLoadPlanner):  # type: ignore[name-defined,misc]
    def __init__(self, pieces: Mapping[str, Pieces], metadata: Metadata) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = pieces
        self._entries: dict[str, Any] = metadata.state_dict_metadata

    def create_local_plan(self) -> LoadPlan:
        wanted = ((key, pieces.chunks()) for key, pieces in self._pieces.items() if pieces.views)
        reads = (create_read_items_for_chunk_list(key, self._entries[key], chunks) for key, chunks in wanted)
        return LoadPlan([item for items in reads for item in items])

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.offset is not None
        return self._pieces[index.fqn].views[index.offset]
