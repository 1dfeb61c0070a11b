"""Starts services, workers and PostgreSQL on this machine, for the service's benchmarks and tests."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import httpx
import psutil

SHARDWRIGHT = str(Path(sys.executable).with_name("shardwright"))
Value = TypeVar("Value")


def mlp_request(width: int = 32, layers: int = 2, cluster: str = "cpu:2", name: str = "mlp") -> dict[str, Any]:
    """Layers differ in width, so that the search cannot fold them and a deep graph keeps a solver busy."""
    widths = [width + 8 * layer for layer in range(layers + 1)]
    parameters, ops, value = [], [], "x"
    for layer in range(layers):
        parameters.append({"name": f"w{layer}", "shape": widths[layer : layer + 2]})
        ops.append({"name": f"matmul{layer}", "op": "matmul", "inputs": [value, f"w{layer}"]})
        ops.append({"name": (value := f"tanh{layer}"), "op": "tanh", "inputs": [f"matmul{layer}"]})
    ops.append({"name": "loss", "op": "mse_loss", "inputs": [value, "target"]})
    inputs = [{"name": "x", "shape": [64, widths[0]]}, {"name": "target", "shape": [64, widths[-1]]}]
    graph = {"name": name, "inputs": inputs, "parameters": parameters, "ops": ops, "outputs": ["loss"]}
    return {"graph": graph, "cluster": cluster}


def wait_for(condition: Callable[[], Value | None], timeout_s: float = 120) -> Value:
    started = time.monotonic()
    while not (value := condition()):
        if (waited_s := time.monotonic() - started) > timeout_s:
            raise TimeoutError(f"{condition} did not come true in {timeout_s} s")
        time.sleep(min(0.02 + waited_s / 10, 0.5))
    return value


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


class Command:
    """A `shardwright` command that runs in `folder`, logs there, and can be killed and started again."""

    def __init__(self, folder: Path, name: str, arguments: list[str], **settings: object) -> None:
        self.log = folder / f"{name}.log"
        self._arguments = arguments
        self._environment = {key: value for key, value in os.environ.items() if not key.startswith("SHARDWRIGHT_")}
        self._environment |= {f"SHARDWRIGHT_{key.upper()}": str(value) for key, value in settings.items()}
        # A killed process cannot delete its temporary files.
        self._environment["TMPDIR"] = str(folder)
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [SHARDWRIGHT, *self._arguments], cwd=self.log.parent, env=self._environment, stdout=log, stderr=log
            )

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Replica(Command):
    def __init__(self, folder: Path, name: str = "serve", **settings: object) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)
        super().__init__(folder, name, ["serve", "--port", str(self.port)], **settings)

    def is_ready(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"The service ended:\n{self.log.read_text()[-3000:]}")
        try:
            return self.http.get("/readyz").is_success
        except httpx.TransportError:
            return False


def postgresql_programs() -> Path | None:
    found = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in found if path), None)


@contextmanager
def postgresql() -> Iterator[str]:
    """The URL of a new server, which listens only on a socket in a private folder."""
    programs = postgresql_programs()
    if programs is None:
        raise RuntimeError("PostgreSQL is not installed. On Debian, install the package `postgresql`.")
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program: str, *arguments: str) -> None:
            command = [str(programs / program), "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL, timeout=120)

        run("initdb", "--username=shardwright", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "--log", f"{folder}/log", "--options", f"-c listen_addresses= -k {folder}")
        try:
            yield f"postgresql://shardwright@/postgres?host={folder}"
        finally:
            run("pg_ctl", "stop", "--mode=immediate")
