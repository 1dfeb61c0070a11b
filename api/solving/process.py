"""The service's handle on one solver process."""

import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from api.messages import JobProgress, PlanSummary
from api.problems import Problem
from api.solving.child import Message

# -P keeps the working directory, which may hold a user's own `api` folder, off the import path.
COMMAND = (sys.executable, "-P", "-m", "api.solving.child")
_PACKAGES = Path(__file__).parents[2]


class SolverProcess:
    """Its methods raise EOFError or OSError once the process has died."""

    def __init__(self, command: Sequence[str]) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=_environment(),
                # Ctrl-C is for the service, which puts the job back before it ends this process.
                process_group=0,
            )
        self._warm = False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def memory_bytes(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss if self.alive else 0

    def is_warm(self, timeout_s: float) -> bool:
        """A request is sent only to a process that is ready to read it, so that sending never outlasts a lease."""
        self._warm = self._warm or self.receive(timeout_s) is not None
        return self._warm

    def send(self, payload: bytes) -> None:
        self._connection.send_bytes(payload)

    def receive(self, timeout_s: float) -> JobProgress | PlanSummary | Problem | None:
        if not self._connection.poll(timeout_s):
            return None
        return Message.model_validate_json(self._connection.recv_bytes()).content

    def receive_plan(self) -> bytes:
        return self._connection.recv_bytes()

    def kill(self) -> int:
        """Returns the exit status."""
        self._process.kill()
        self._process.communicate()
        self._connection.close()
        return self._process.returncode


def _environment() -> dict[str, str]:
    secrets = ("SHARDWRIGHT_TOKEN", "SHARDWRIGHT_DATABASE_URL", "PGPASSWORD")
    environment = {name: value for name, value in os.environ.items() if name.upper() not in secrets}
    import_path = os.pathsep.join(filter(None, [str(_PACKAGES), os.environ.get("PYTHONPATH")]))
    return {**environment, "PYTHONPATH": import_path, "HF_HUB_OFFLINE": "1", "TRANSFORMERS_VERBOSITY": "error"}
