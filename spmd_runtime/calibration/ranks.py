"""Starts the ranks of a calibration, or adopts those that torchrun started."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from cost_models import Cluster
from planner.errors import InvalidInputError, RunError
from spmd_runtime.calibration.cores import own_cores
from spmd_runtime.calibration.measure import EFFORTS, Effort, Progress, calibrate_rank

MAX_LOCAL_RANKS = 64
_DEFAULT_CPU_RANKS = 2
_COLLECTIVE_TIMEOUT = timedelta(minutes=5)
_POLL_S = 0.25
_RANK_PROGRAM = "import sys; from spmd_runtime.calibration.ranks import run_local_rank; run_local_rank(*sys.argv[1:])"


def calibrate(ranks: int | None = None, progress: Progress | None = None, *, effort: Effort | None = None) -> Cluster:
    """The cluster at hand, measured in about a minute.

    Under torchrun, or with a process group in place, call it on every rank. Otherwise it starts `ranks` local ones: by
    default one for each GPU, or two on a CPU. `progress` gets the current stage and the fraction done.
    """
    progress = progress or (lambda stage, fraction: None)
    if not dist.is_initialized() and not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return _start_local_ranks(_local_rank_count(ranks), effort, progress)
    world_size = dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    if ranks not in (None, world_size):
        raise InvalidInputError(f"{ranks} ranks were asked for, but the launcher started {world_size}. Leave it out.")
    return _calibrate_this_rank(effort, progress, "env://")


def run_local_rank(folder_name: str, effort_json: str) -> None:
    """The body of a process that `calibrate` started. Rank 0 reports through files in the folder."""
    folder = Path(folder_name)

    def publish(name: str, text: str) -> None:
        if os.environ["RANK"] == "0":
            (folder / "partial").write_text(text, encoding="utf-8")
            (folder / "partial").replace(folder / name)

    effort = Effort(**fields) if (fields := json.loads(effort_json)) else None
    store = (folder / "store").as_uri()
    cluster = _calibrate_this_rank(effort, lambda *report: publish("progress", json.dumps(report)), store)
    publish("cluster", cluster.model_dump_json())


def _local_rank_count(ranks: int | None) -> int:
    gpus = torch.cuda.device_count()
    if ranks is None:
        return gpus or _DEFAULT_CPU_RANKS
    if not 1 <= ranks <= (gpus or MAX_LOCAL_RANKS):
        limit = f"{gpus}, the number of GPUs here" if gpus else MAX_LOCAL_RANKS
        raise InvalidInputError(f"Cannot calibrate with {ranks} ranks. Use between 1 and {limit}.")
    return ranks


def _calibrate_this_rank(effort: Effort | None, progress: Progress, init_method: str) -> Cluster:
    with ExitStack() as cleanup:
        on_gpu = torch.cuda.is_available() and (not dist.is_initialized() or "nccl" in dist.get_backend_config())
        device = torch.device("cpu")
        if on_gpu:
            # Some launchers show each rank only its own GPU.
            index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % torch.cuda.device_count()
            device = torch.device("cuda", index)
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            if not on_gpu:
                local_rank, local_ranks = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
                cleanup.enter_context(own_cores(local_rank, local_ranks))
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                init_method,
                timeout=_COLLECTIVE_TIMEOUT,
                rank=int(os.environ["RANK"]),
                world_size=int(os.environ["WORLD_SIZE"]),
            )
            cleanup.callback(dist.destroy_process_group)
        # The probes draw random operands, and the caller's generator is the caller's.
        with torch.random.fork_rng([device] if on_gpu else []), torch.enable_grad():
            return calibrate_rank(device, effort or EFFORTS[device.type], progress)


def _start_local_ranks(ranks: int, effort: Effort | None, progress: Progress) -> Cluster:
    progress("Starting ranks", 0.0)
    with tempfile.TemporaryDirectory(prefix="shardwright-calibrate-") as folder_name, ExitStack() as cleanup:
        folder = Path(folder_name)
        processes = []
        for rank in range(ranks):
            environment = {
                "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",  # Local ranks need no open port.
                **os.environ,
                **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
                **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks)),
                "PYTHONPATH": os.pathsep.join(sys.path),
            }
            # -P: a folder of the user's must not stand in for one of our packages.
            command = [sys.executable, "-P", "-c", _RANK_PROGRAM, folder_name, json.dumps(effort and vars(effort))]
            log = cleanup.enter_context((folder / f"{rank}.log").open("wb"))
            process = cleanup.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            cleanup.callback(process.kill)
            processes.append(process)
        _wait(processes, folder, progress)
        return Cluster.model_validate_json((folder / "cluster").read_bytes())


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path, progress: Progress) -> None:
    """Relays progress until all ranks end. The first failure ends the wait, since the others would block on it."""
    statuses: list[int | None] = [None]
    while None in statuses:
        time.sleep(_POLL_S)
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status:
                output = (folder / f"{rank}.log").read_text(errors="replace").strip()[-2000:]
                raise RunError(f"Calibration failed: rank {rank} ended with status {status}.\n{output}")
        if (folder / "progress").exists():
            progress(*json.loads((folder / "progress").read_bytes()))
