"""The solver process. It reads requests from a connection, and answers each with progress and then an outcome."""

import logging
import os
import signal
import sys
import threading
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection

from pydantic import BaseModel

from api.documents import parse_json
from api.logs import log_as_json
from api.messages import JobProgress, PlanSummary
from api.problems import Problem
from planner.errors import InvalidInputError, ShardwrightError
from planner.plan import Plan
from planner.planning import make_plan
from planner.progress import Progress, no_progress
from planner.request import Request
from planner.schema import validate

Planner = Callable[[Request, Progress], Plan]

_NICENESS = 5
_WARM_UP = {
    "graph": {
        "inputs": [{"name": "x", "shape": [4, 4]}],
        "ops": [{"name": "y", "op": "relu", "inputs": ["x"]}],
        "outputs": ["y"],
    },
    "cluster": "cpu:2",
    "mode": "infer",
}

logger = logging.getLogger(__name__)


class Message(BaseModel):
    """After a summary comes the compressed plan, as a message of its own."""

    content: JobProgress | PlanSummary | Problem


def main(planner: Planner = make_plan) -> None:
    connection = Connection(int(sys.argv[1]))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    log_as_json("warning")
    os.nice(_NICENESS)
    sys.addaudithook(_refuse_network)
    planner(validate(Request, _WARM_UP), no_progress)
    _send(connection, JobProgress(description="Ready"))
    while True:
        try:
            _answer(connection, planner, connection.recv_bytes())
        except (EOFError, ConnectionError):
            return


def _answer(connection: Connection, planner: Planner, payload: bytes) -> None:
    def report(description: str, fraction: float) -> None:
        _send(connection, JobProgress(description=description[:1000], fraction=min(max(fraction, 0), 1)))

    try:
        plan = planner(validate(Request, parse_json(payload)), report)
        compressed = zlib.compress(plan.__pydantic_serializer__.to_json(plan, exclude={"measurements"}), 3)
    except ShardwrightError as error:
        _send(connection, Problem.refusal(error))
    except Exception as error:
        logger.exception("The planner failed")
        _send(
            connection,
            Problem.of(500, f"The planner failed with {type(error).__name__}. The service's log has the cause."),
        )
    else:
        _send(connection, summarize(plan))
        connection.send_bytes(compressed)


def _send(connection: Connection, content: JobProgress | PlanSummary | Problem) -> None:
    connection.send_bytes(Message(content=content).model_dump_json().encode())


def summarize(plan: Plan) -> PlanSummary:
    return PlanSummary(
        id=plan.id,
        name=plan.graph.name,
        mode=plan.mode,
        cluster=plan.cluster.name,
        device_count=plan.cluster.device_count,
        parallelism=plan.parallelism.summary,
        step_time_s=plan.estimate.step_time_s,
        peak_memory_bytes=plan.estimate.peak_memory_bytes,
    )


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGKILL)


def _refuse_network(event: str, arguments: tuple[object, ...]) -> None:
    """A model's config must not make a library fetch anything."""
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        raise InvalidInputError("This request needs something from the network, and the service fetches nothing.")


if __name__ == "__main__":
    main()
