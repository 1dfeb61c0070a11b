"""`shardwright worker`."""

import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from planner.errors import needing_extra


def worker(
    url: Annotated[str, typer.Option(envvar="SHARDWRIGHT_URL", help="The service. Its token is SHARDWRIGHT_TOKEN.")],
    name: Annotated[str | None, typer.Option(help="What the service calls this worker.", show_default="host")] = None,
    health_file: Annotated[
        Path | None, typer.Option(envvar="SHARDWRIGHT_HEALTH_FILE", help="Touched whenever the service answers.")
    ] = None,
) -> None:
    """Run a service's plans on this machine's GPUs, or else on its CPU."""
    with needing_extra("torch"):
        from shardwright.worker.loop import Worker

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("shardwright").setLevel(logging.INFO)
    runner = Worker(url, None, name, health_file)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: runner.stopping.set())
    runner.work()
