"""Runs a function on ranks of this machine. They meet through a file and talk over loopback."""

import logging
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std, start_processes
from torch.distributed.elastic.multiprocessing.api import RunProcsResult

from planner.errors import InvalidInputError, RunError, ShardwrightError
from planner.progress import Progress, no_progress
from spmd_runtime.training.group import joined
from spmd_runtime.training.scratch import scratch_folder
from spmd_runtime.training.watch import LostRankError

Result = TypeVar("Result")

_POLL_S = 0.05
_MAX_OUTPUT_CHARS = 4000
_RANK_PROGRAM = "import sys; from spmd_runtime.training.local_ranks import rank_main; rank_main(sys.argv[1])"


class _Failure(NamedTuple):
    is_consequence: bool
    time_s: float
    rank: int
    text: str
    is_bad_input: bool = False


def run_on_local_ranks(
    count: int,
    function: Callable[[Progress], Result],
    progress: Progress = no_progress,
    should_stop: Callable[[], bool] | None = None,
) -> Result:
    """Calls `function` on each of `count` new processes, inside their process group. Gives rank 0's result.

    The function must be importable by name, or a `partial` of one. The first failure ends all ranks.
    """
    progress("Starting ranks", 0.0)
    # Only this user can enter the folder, so the pickles in it come from us and from our ranks.
    with scratch_folder() as folder:
        _publish(folder / "function", function)
        logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
        # On the main thread, the launcher would replace the caller's signal handlers for good.
        with ThreadPoolExecutor(1) as thread:
            ranks = thread.submit(
                start_processes,
                name="shardwright",
                entrypoint=sys.executable,
                # -P: a folder of the user's must not stand in for one of our packages.
                args=dict.fromkeys(range(count), ("-P", "-c", _RANK_PROGRAM, str(folder))),
                envs={rank: _environment(rank, count) for rank in range(count)},
                logs_specs=DefaultLogsSpecs(str(folder / "logs"), redirects=Std.ALL),
            ).result()
        try:
            ended = None
            while ended is None:
                if should_stop and should_stop():
                    raise RunError("The run was stopped.")
                time.sleep(_POLL_S)
                ended = ranks.wait(0)
                if (folder / "progress").exists():
                    progress(*_read(folder / "progress"))
        finally:
            ranks.close(signal.SIGKILL)
        if ended.is_failed():
            first = min(_failure(folder, ended, rank) for rank in ended.failures)
            raise (InvalidInputError if first.is_bad_input else RunError)(f"Rank {first.rank} {first.text}")
        result: Result = _read(folder / "result")
        return result


def rank_main(folder_name: str) -> None:
    folder, rank = Path(folder_name), int(os.environ["RANK"])
    threading.Thread(target=_end_with, args=(int(os.environ["SHARDWRIGHT_LAUNCHER_PID"]),), daemon=True).start()

    def report(description: str, fraction: float) -> None:
        if rank == 0:
            _publish(folder / "progress", (description, fraction))

    def record(error: Exception) -> None:
        text = str(error) if isinstance(error, ShardwrightError) else traceback.format_exc()[-_MAX_OUTPUT_CHARS:]
        is_consequence, is_bad_input = isinstance(error, LostRankError), isinstance(error, InvalidInputError)
        _publish(
            folder / f"failure-{rank}", _Failure(is_consequence, time.time(), rank, f"failed: {text}", is_bad_input)
        )

    with joined((folder / "store").as_uri()):
        try:
            result = _read(folder / "function")(report)
        except Exception as error:
            # Recorded before the group closes and the others fail too; closing it in order could wait for them.
            record(error)
            os._exit(1)
        if rank == 0:
            _publish(folder / "result", result)


def _environment(rank: int, count: int) -> dict[str, str]:
    loopback = "lo" if sys.platform == "linux" else "lo0"
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count))),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(count)),
        "MASTER_ADDR": "127.0.0.1",
        "PYTHONPATH": os.pathsep.join(sys.path),
        "SHARDWRIGHT_LAUNCHER_PID": str(os.getpid()),
    }


def _failure(folder: Path, ended: RunProcsResult, rank: int) -> _Failure:
    """Failures sort so that the cause comes before what follows from it."""
    if (folder / f"failure-{rank}").exists():
        recorded: _Failure = _read(folder / f"failure-{rank}")
        return recorded
    process = ended.failures[rank]
    output = Path(ended.stderrs[rank]).read_text(errors="replace").strip()[-_MAX_OUTPUT_CHARS:]
    how = f"was ended by {process.signal_name()}" if process.exitcode < 0 else f"ended with status {process.exitcode}"
    hint = " The machine may be out of memory." if process.exitcode == -signal.SIGKILL else ""
    # After a failure, the launcher itself ends the other ranks with SIGTERM.
    is_ours = process.exitcode == -signal.SIGTERM
    return _Failure(is_ours, time.time() if is_ours else 0.0, rank, f"{how}.{hint}\n{output}".strip())


def _end_with(launcher_pid: int) -> None:
    """A launcher that was killed cannot end its ranks."""
    while os.getppid() == launcher_pid:
        time.sleep(1)
    os._exit(1)


def _publish(path: Path, value: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(pickle.dumps(value))
    partial.replace(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes())
