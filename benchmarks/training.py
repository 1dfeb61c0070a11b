"""Step times of a searched plan beside DDP, FSDP2 and tensor parallelism, on two local ranks.

    python -m benchmarks.training [--quick] [--models NAME ...] [--links fast slow] [--json FILE]

Each link is calibrated first, and the plans have no pins. The methods take turns step by step, so that a disturbance
hits all alike, and their losses must agree. The slow link is loopback limited to 2 Gbit/s in a network namespace made
for the run, which needs Linux, `unshare`, `ip` and `tc`.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

import shardwright
from benchmarks.training_peers import LEARNING_RATE, PEERS, Llama, Shape, Step
from planner.progress import Progress
from spmd_runtime.calibration import calibrate
from spmd_runtime.calibration.measure import EFFORTS
from spmd_runtime.training.group import from_all, from_first, local_device
from spmd_runtime.training.local_ranks import run_on_local_ranks

RANKS = 2
OURS = "Shardwright"
MODELS = {
    "llama-17m": Shape(layers=4, hidden=512, feed_forward=1408, vocabulary=4096, sequence=128),
    "deep-long": Shape(layers=8, hidden=128, feed_forward=384, vocabulary=1024, sequence=256),
    "wide-vocabulary": Shape(layers=1, hidden=256, feed_forward=1024, vocabulary=16384, sequence=64),
}
BATCHES = {"fast": (2, 16), "slow": (2,)}
_SLOW_LOOPBACK = 'ip link set lo up && tc qdisc add dev lo root tbf rate 2gbit burst 1mb latency 100ms && exec "$@"'
_SLOW_GB_PER_S = 0.125
"""Both directions share the 2 Gbit/s."""
_LOSS_TOLERANCE = 1e-3


def measure_link(link: str, arguments: argparse.Namespace, progress: Progress) -> list[dict[str, Any]]:
    """Runs on every rank."""
    effort = replace(EFFORTS[local_device().type], passes=1)
    effort = replace(effort, batch_s=0.005) if arguments.quick else effort
    cluster = {"device": arguments.preset, "devices_per_node": RANKS} if arguments.preset else calibrate(effort=effort)
    if arguments.preset and link == "slow":
        cluster["intra_node_gb_per_s"] = _SLOW_GB_PER_S
    rows = []
    for name in arguments.models:
        for batch in BATCHES[link][:1] if arguments.quick else BATCHES[link]:
            progress(f"{name}, batch {batch}, {link} link", 0)
            row = _row(MODELS[name], batch, cluster, arguments.rounds)
            rows.append({"model": name, "batch": batch, "link": link} | row)
    return rows


def _row(shape: Shape, batch: int, cluster: Any, rounds: int) -> dict[str, Any]:
    torch.manual_seed(0)
    device = local_device()
    model = Llama(shape).to(device)
    batches = torch.randint(shape.vocabulary, (1 + rounds, 2, batch, shape.sequence)).to(device)
    is_first = dist.get_rank() == 0
    graph = shardwright.capture(model, tuple(batches[0])) if is_first else None
    plan = from_first(shardwright.plan(graph=graph, cluster=cluster) if is_first else None)
    methods = {OURS: _ours(model, plan)} | {name: build(model) for name, build in PEERS.items()}
    timings: dict[str, list[tuple[float, float, float]]] = {name: [] for name in methods}
    for number, data in enumerate(batches):
        order = list(methods)
        for name in order[number % len(order) :] + order[: number % len(order)]:
            dist.barrier()
            start, start_cpu = time.perf_counter(), time.process_time()
            loss = methods[name](*data).item()
            timings[name].append((time.perf_counter() - start, time.process_time() - start_cpu, loss))
    # Ranks, methods, rounds, and then wall time, CPU time and loss.
    wall_s, cpu_s, losses = torch.tensor([list(each.values()) for each in from_all(timings)]).unbind(-1)
    torch.testing.assert_close(
        losses.mean(0), losses.mean(0)[:1].expand(len(methods), -1), rtol=_LOSS_TOLERANCE, atol=0
    )

    def medians(seconds: torch.Tensor) -> dict[str, float]:
        """Of the slower rank, after the first round."""
        return dict(zip(methods, map(statistics.median, seconds.amax(0)[:, 1:].tolist()), strict=True))

    return {
        "plan": plan.parallelism.summary,
        "predicted_s": plan.estimate.step_time_s,
        "wall_s": medians(wall_s),
        "cpu_s": medians(cpu_s),
    }


def _ours(model: Llama, plan: Any) -> Step:
    trainer = shardwright.parallelize(model, plan)
    optimizer = trainer.optimizer(torch.optim.AdamW, lr=LEARNING_RATE)

    def step(*batch: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = trainer.step(*batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def _on_slow_link(arguments: argparse.Namespace) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "rows.json")
        again = [sys.executable, "-m", "benchmarks.training", "--slowed", "--json", str(result)]
        again += ["--rounds", str(arguments.rounds), "--models", *arguments.models, *["--quick"] * arguments.quick]
        again += ["--preset", arguments.preset] if arguments.preset else []
        if subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-c", _SLOW_LOOPBACK, "sh", *again]).returncode:
            print("The slow link was not measured.", file=sys.stderr)
            return []
        rows: list[dict[str, Any]] = json.loads(result.read_text())
        return rows


def _on_this_link(link: str, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    # By the module's importable name, which `__main__` is not.
    from benchmarks.training import measure_link

    shown: set[str] = set()

    def show(description: str, fraction: float) -> None:
        if description not in shown:
            shown.add(description)
            print(description, file=sys.stderr)

    return run_on_local_ranks(RANKS, partial(measure_link, link, arguments), show)


def _show(rows: list[dict[str, Any]]) -> None:
    console = Console(width=200)
    for key, title in (("wall_s", "Wall time"), ("cpu_s", "CPU time of the busier rank")):
        columns = ("Model", "Batch", "Link", "Predicted", OURS, *PEERS, "Best peer / ours", "Plan")
        table = Table(*columns, title=f"{title}: ms per step, and as a multiple of ours")
        for row in rows:
            ours, peers = row[key][OURS], [row[key][name] for name in PEERS]
            table.add_row(
                *(str(row[column]) for column in ("model", "batch", "link")),
                *(f"{seconds * 1e3:.0f}" for seconds in (row["predicted_s"], ours)),
                *(f"{seconds * 1e3:.0f} ({seconds / ours:.2f})" for seconds in peers),
                f"{min(peers) / ours:.2f}",
                row["plan"],
            )
        console.print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="the first model at batch 2, roughly calibrated")
    parser.add_argument("--models", nargs="+", choices=list(MODELS))
    parser.add_argument("--links", nargs="+", choices=list(BATCHES), default=list(BATCHES))
    parser.add_argument("--rounds", type=int, help="timed steps of each method (default 7, or 3 with --quick)")
    parser.add_argument("--preset", help="plan for this device preset, and skip calibration")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--slowed", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.models = arguments.models or list(MODELS)[: 1 if arguments.quick else None]
    arguments.rounds = arguments.rounds or (3 if arguments.quick else 7)
    if arguments.slowed:
        rows = _on_this_link("slow", arguments)
    else:
        rows = _on_this_link("fast", arguments) if "fast" in arguments.links else []
        rows += _on_slow_link(arguments) if "slow" in arguments.links else []
        _show(rows)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
