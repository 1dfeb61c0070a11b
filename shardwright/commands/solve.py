"""`shardwright solve`."""

import json
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer


def solve(
    problem: Annotated[Path, typer.Argument(help="An IOPDDL problem, as .json or .json.gz.")],
    time_limit: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="Includes reading the file.")] = 60.0,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("solution.json"),
) -> None:
    """Solves a sharding problem in the format of Google's IOPDDL contest."""
    from planner.files import write_atomically
    from planner.solver.iopddl import solve_file

    # Ctrl-C ends the search early, and its best answer is still written.
    stop = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    solution = solve_file(problem, time_limit, should_stop=stop.is_set)
    write_atomically(output, json.dumps(solution).encode() + b"\n")
    typer.echo(f"Cost {solution['cost']}, lower bound {solution['lower_bound']}. Wrote {output}")
