"""Planning time and memory, from a captured graph, in a fresh process for each case.

    python -m benchmarks.planning CASES_FOLDER [--only TEXT] [--interfaces] [--baseline SECONDS]

The folder has `models/` (Hugging Face configs of Llama-3 and Mixtral) and `requests/`. The baseline is the first case
as one plain ILP: the same options and costs, with no folding and no reductions.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import shardwright
from benchmarks.graphs import captured, configs_in, irregular
from benchmarks.service_processes import SHARDWRIGHT, Replica, wait_for
from planner.planning import prepare
from planner.search.attempt import Attempt, Effort
from planner.search.space import build_space
from planner.solver import Budget, solve

PASSES = ("Analysing", "Searching", "Pricing", "Writing")


def cases(models: dict[str, dict[str, Any]]) -> dict[str, Callable[[], dict[str, Any]]]:
    def model(
        name: str, batch: int, seq: int, nodes: int, layers: int = 0, **fields: Any
    ) -> Callable[[], dict[str, Any]]:
        config = models[name] | ({"num_hidden_layers": layers} if layers else {})
        return lambda: {"graph": captured(config, batch, seq).to_dict(), "cluster": f"h100-sxm:{nodes}x8", **fields}

    return {
        "8B, batch 16, mesh [8,8]": model("llama3_8b", 16, 8192, 8, mesh=[8, 8]),
        "8B, batch 16, 8 GPUs": model("llama3_8b", 16, 8192, 1),
        "8B, batch 128, 64 GPUs": model("llama3_8b", 128, 8192, 8),
        "8B, sequence 131,072, 64 GPUs": model("llama3_8b", 8, 131_072, 8),
        "8B with 320 layers, batch 128, 64 GPUs": model("llama3_8b", 128, 8192, 8, layers=320),
        "70B, batch 512, 256 GPUs": model("llama3_70b", 512, 8192, 32),
        "Mixtral, batch 128, 64 GPUs": model("mixtral_8x7b", 128, 4096, 8),
        "405B, batch 2048, 16,384 GPUs": model("llama3_405b", 2048, 8192, 2048),
        "500 ops, no repeats, 8 GPUs": lambda: {"graph": irregular(500), "cluster": "h100-sxm:1x8"},
        "5,000 ops, no repeats, 8 GPUs": lambda: {"graph": irregular(5000), "cluster": "h100-sxm:1x8"},
    }


def measure(path: Path) -> None:
    """Plans one request in this process, and prints a row."""
    request, started = shardwright.Request.model_validate_json(path.read_bytes()), dict[str, float]()
    planner = shardwright.plan
    plan = planner(
        request, progress=lambda status, _: started.setdefault(status.split()[0].rstrip(":"), time.perf_counter())
    )
    marks = [started[name] for name in PASSES] + [time.perf_counter()]
    passes = " | ".join(f"{stop - start:.2f}" for start, stop in pairwise(marks))
    # Unlike getrusage's peak, this one does not start at the parent's.
    peak_mb = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000
    print(f"{marks[-1] - marks[0]:.2f} | {passes} | {peak_mb:.0f} | {plan.search.gap:.2%} | {plan.parallelism.summary}")


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def through_interfaces(path: Path, service: Replica) -> str:
    command = [SHARDWRIGHT, "plan", str(path), "-o", str(path.with_name("plan.json"))]
    cli_s = timed(lambda: subprocess.run(command, check=True, capture_output=True))
    with shardwright.Client(service.url) as client:
        request = json.loads(path.read_bytes())
        return f" {cli_s:.2f} | {timed(lambda: client.plan(request)):.2f} |"


def against_plain_ilp(given: dict[str, Any], time_limit_s: float) -> None:
    from benchmarks.plain_ilp import solve_plain_ilp

    request = shardwright.Request.model_validate(given)
    assert request.graph is not None
    for is_folded in (True, False):
        start, context = time.perf_counter(), prepare(request, request.graph)
        if not is_folded:
            vars(context.analysis)["folding"] = replace(context.analysis.folding, runs=[])
        first = build_space(context.workload, request.recipe, request.mesh).configurations[0]
        problem = Attempt(context, first, request.recipe, Effort(), 0.004).model.problem(request.cluster.usable_bytes)
        solution = solve(problem, Budget(0.004)) if is_folded else solve_plain_ilp(problem, time_limit_s, 0.004)
        name = "Folded, our solver" if is_folded else "Plain ILP"
        seconds = time.perf_counter() - start
        print(f"{name}: {len(problem.costs)} nodes, {seconds:.2f} s, {solution.status}, {solution.cost:.5g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--only", default="")
    parser.add_argument("--interfaces", action="store_true", help="also through the CLI and HTTP")
    parser.add_argument("--baseline", type=float, metavar="SECONDS", help="the plain ILP's time limit")
    arguments = parser.parse_args()
    if arguments.cases.is_file():
        return measure(arguments.cases)
    warm, *small = (json.loads(path.read_bytes()) for path in sorted(arguments.cases.glob("requests/*.json")))
    shardwright.plan(warm | {"cluster": "cpu:2", "strategies": {}})
    slowest_s = max(timed(partial(shardwright.plan, each)) for each in (warm, *small))
    print(f"Slowest small request, warm: {slowest_s * 1e3:.0f} ms")
    print(f"shardwright --help: {timed(lambda: subprocess.run([SHARDWRIGHT, '--help'], capture_output=True)):.2f} s\n")
    print(
        "| Case | Python, s | Analysis | Search | Baselines | Writing | Peak MB | Gap | Plan |"
        + " CLI, s | HTTP, s |" * arguments.interfaces
    )
    known = cases(configs_in(arguments.cases / "models"))
    with tempfile.TemporaryDirectory() as folder, Replica(Path(folder)) as service:
        wait_for(service.is_ready)
        for name in (name for name in known if arguments.only in name):
            (path := Path(folder, "request.json")).write_text(json.dumps(known[name]()))
            row = subprocess.check_output([sys.executable, "-m", "benchmarks.planning", path], text=True).strip()
            print(
                f"| {name} | {row} |" + (through_interfaces(path, service) if arguments.interfaces else ""), flush=True
            )
    if arguments.baseline:
        against_plain_ilp(next(iter(known.values()))(), arguments.baseline)


if __name__ == "__main__":
    main()
