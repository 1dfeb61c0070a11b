"""Joins the process group that a launcher describes, or adopts the one that exists."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from planner.errors import InvalidInputError, ShardwrightError
from spmd_runtime.communication.distributed import backend_for
from spmd_runtime.training.cores import own_cores

Item = TypeVar("Item")
logger = logging.getLogger(__name__)


def is_launched() -> bool:
    """Whether this process is already one of a job's ranks."""
    return dist.is_initialized() or {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def launched_ranks() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_launched() else 1


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if (world := dist.group.WORLD) is not None:
        # The group's NCCL communicator may already be on the GPU that the script chose.
        if world.bound_device_id is not None:
            return world.bound_device_id
        if chosen := torch.cuda.current_device():
            return torch.device("cuda", chosen)
    # Some launchers show each rank only its own GPU, and there may be fewer GPUs than ranks.
    index = int(os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    return torch.device("cuda", index % torch.cuda.device_count())


@contextmanager
def joined(init_method: str = "env://", device: torch.device | None = None) -> Iterator[torch.device]:
    """Gives this rank's device. An existing group is left as it was; without a launcher, the group is of one."""
    if device is None or (device.type == "cuda" and device.index is None):
        device = local_device()
    with ExitStack() as cleanup:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            local_rank, local_ranks = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
            if device.type == "cpu" and local_ranks > 1:
                cleanup.enter_context(own_cores(local_rank, local_ranks))
            # NCCL refuses two ranks on one GPU.
            backend = "nccl" if device.type == "cuda" and local_ranks <= torch.cuda.device_count() else "gloo"
            if backend == "gloo" and device.type == "cuda" and local_rank == 0:
                logger.warning("%d ranks see fewer GPUs, so they share them and use gloo, which is slow.", local_ranks)
            if is_launched():
                dist.init_process_group(backend, init_method, rank=int(os.environ["RANK"]), world_size=launched_ranks())
            else:
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
            cleanup.callback(_leave)
        elif backend_for(device) == "gloo" and "cpu:" not in (backends := dist.get_backend_config()):
            raise InvalidInputError(
                f"The process group ({backends}) cannot carry tensors on the CPU, which a run on {device} needs. "
                'Start it with `init_process_group("cpu:gloo,cuda:nccl")`, or run on GPUs.'
            )
        yield device


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def wire_device(device: torch.device) -> torch.device:
    """Where a tensor must be for the default group to carry it."""
    return device if backend_for(device) == "nccl" else torch.device("cpu")


def from_all(item: Item) -> list[Item]:
    """Every rank's item, on every rank."""
    items = [item] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def from_first(item: Item) -> Item:
    """Rank 0's item, on every rank."""
    items = [item]
    dist.broadcast_object_list(items, src=0)
    return items[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """Around work without collectives that may fail on some ranks only. All raise, so none waits for another."""
    try:
        yield
    except ShardwrightError as error:
        from_all((type(error), str(error)))
        raise
    refusals: list[tuple[type[ShardwrightError], str] | None] = from_all(None)
    for rank, refusal in enumerate(refusals):
        if refusal:
            raise refusal[0](f"On rank {rank}: {refusal[1]}")
