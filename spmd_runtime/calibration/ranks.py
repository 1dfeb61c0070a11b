"""Starts the ranks of a calibration, or adopts those that torchrun started."""

from functools import partial

import torch
import torch.distributed as dist

from cost_models import Cluster
from planner.errors import InvalidInputError
from planner.progress import Progress, no_progress
from spmd_runtime.calibration.measure import EFFORTS, Effort, calibrate_rank
from spmd_runtime.training.capacity import MAX_LOCAL_RANKS
from spmd_runtime.training.group import is_launched, joined, launched_ranks
from spmd_runtime.training.local_ranks import run_on_local_ranks

_DEFAULT_CPU_RANKS = 2


def calibrate(ranks: int | None = None, progress: Progress | None = None, *, effort: Effort | None = None) -> Cluster:
    """The cluster at hand, measured in about a minute.

    Under torchrun, or with a process group in place, call it on every rank. Otherwise it starts `ranks` local ones: by
    default one for each GPU, or two on a CPU. `progress` gets the current stage and the fraction done.
    """
    progress = progress or no_progress
    if not is_launched():
        return run_on_local_ranks(_local_rank_count(ranks), partial(_calibrate_this_rank, effort), progress)
    if ranks not in (None, launched_ranks()):
        raise InvalidInputError(
            f"{ranks} ranks were asked for, but the launcher started {launched_ranks()}. Leave it out."
        )
    return _calibrate_this_rank(effort, progress)


def _local_rank_count(ranks: int | None) -> int:
    gpus = torch.cuda.device_count()
    if ranks is None:
        return gpus or _DEFAULT_CPU_RANKS
    if not 1 <= ranks <= (gpus or MAX_LOCAL_RANKS):
        limit = f"{gpus}, the number of GPUs here" if gpus else MAX_LOCAL_RANKS
        raise InvalidInputError(f"Cannot calibrate with {ranks} ranks. Use between 1 and {limit}.")
    return ranks


def _calibrate_this_rank(effort: Effort | None, progress: Progress) -> Cluster:
    is_cpu_group = dist.is_initialized() and "nccl" not in dist.get_backend_config()
    with (
        joined(device=torch.device("cpu") if is_cpu_group else None) as device,
        # The probes draw random operands, and the caller's generator is the caller's.
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.enable_grad(),
    ):
        return calibrate_rank(device, effort or EFFORTS[device.type], progress)
