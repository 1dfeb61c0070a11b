"""The solver on IOPDDL problems, against the contest's best answers.

    python -m benchmarks.iopddl FOLDER [--only B G] [--time-limit S] [--baseline]

FOLDER holds `NAME.json.gz` files and `reference.json`, a list of `{instance, time_limit_s, best_in_contest}`.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np

from benchmarks.plain_ilp import solve_plain_ilp
from planner.errors import SearchError
from planner.solver import Problem
from planner.solver.iopddl import read, solve_file


def peak_usage(problem: Problem, choices: list[int]) -> int:
    """In integers, and without the solver's own arithmetic."""
    changes = np.zeros(max(load.stop for load in problem.loads) + 1, np.int64)
    for node, usage, start, stop in problem.loads:
        if start < stop:
            changes[[start, stop]] += int(usage[choices[node]]) * np.array([1, -1])
    return int(changes.cumsum().max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--time-limit", type=float, help="seconds for each problem, instead of the contest's limit")
    parser.add_argument("--baseline", action="store_true", help="also solve each problem as one plain ILP")
    arguments = parser.parse_args()

    print("| Problem | Nodes | Limit s | Wall s | CPU s | Cost | Cost / best | Bound / best | Plain ILP / best |")
    print("|---|---|---|---|---|---|---|---|---|")
    ratios = []
    for reference in json.loads((arguments.folder / "reference.json").read_text()):
        name, best = reference["instance"], reference["best_in_contest"]
        if arguments.only and name not in arguments.only:
            continue
        path, limit_s = arguments.folder / f"{name}.json.gz", arguments.time_limit or reference["time_limit_s"]
        wall_s, cpu_s = time.monotonic(), time.process_time()
        try:
            answer = solve_file(path, limit_s)
        except SearchError:
            ratios.append(np.inf)
            print(f"| {name} | | {limit_s:g} | | | no answer | | | |")
            continue
        wall_s, cpu_s = time.monotonic() - wall_s, time.process_time() - cpu_s
        problem = read(path).problem
        if peak_usage(problem, answer["choices"]) > problem.limit or answer["lower_bound"] > best:
            raise SystemExit(f"{name}: the answer does not fit, or the bound is above a known answer.")
        baseline = f"{solve_plain_ilp(problem, limit_s).cost / best:.4f}" if arguments.baseline else "not run"
        ratios.append(answer["cost"] / best)
        print(
            f"| {name} | {len(problem.costs):,} | {limit_s:g} | {wall_s:.1f} | {cpu_s:.1f} | {answer['cost']:,} "
            f"| {ratios[-1]:.4f} | {answer['lower_bound'] / best:.4f} | {baseline} |",
            flush=True,
        )
    print(f"\nGeometric mean of cost / best: {statistics.geometric_mean(ratios):.4f}")


if __name__ == "__main__":
    main()
