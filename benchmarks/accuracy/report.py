"""Tables of the errors, for the rows that say what was measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy.runs import Row

GIB = 2**30
MIN_SWEEP_RUNS = 6
WITH_COMPARABLE_PEAKS = ("simumax", "torchtitan")
"""The others give no peak, or that of one rank after its activations are gone."""


class Result(NamedTuple):
    row: Row
    is_held_out: bool
    step_time_s: float
    peak_memory_bytes: int
    fits: bool

    @property
    def time_error(self) -> float:
        return float(self.step_time_s / self.row["step_time_s"] - 1)

    @property
    def memory_error(self) -> float:
        return float(self.peak_memory_bytes / GIB / self.row["peak_mem_gib"] - 1)


def grouped(results: Sequence[Result], key: str) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[result.row.get(key) or ""].append(result)
    return dict(sorted(groups.items()))


def timed(results: Sequence[Result]) -> list[Result]:
    return [result for result in results if result.row.get("step_time_s")]


def report(results: Sequence[Result]) -> str:
    results = [result for result in results if result.row.get("step_time_s") or result.row.get("out_of_memory")]
    tables = (list(table(results)) for table in (_times, _peaks, _fits, _rankings))
    return "\n\n".join("\n".join(lines) for lines in tables if len(lines) > 2 and results)


def _line(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def _head(*titles: str) -> list[str]:
    return [_line(*titles), "|---|" + "--:|" * (len(titles) - 1)]


def _time_cells(results: Sequence[Result]) -> list[str]:
    errors = np.abs([result.time_error for result in results])
    if not results:
        return ["0", "", "", ""]
    return [str(len(errors)), f"{np.median(errors):.1%}", f"{errors.mean():.1%}", f"{(errors <= 0.2).mean():.0%}"]


def _times(results: Sequence[Result]) -> Iterator[str]:
    columns = ("Median", "Mean", "Within 20%")
    yield from _head("Step time", "Held-out rows", *columns, "All rows", *columns)
    for dataset, members in [*grouped(timed(results), "dataset").items(), ("all", timed(results))]:
        yield _line(dataset, *_time_cells([each for each in members if each.is_held_out]), *_time_cells(members))


def _peaks(results: Sequence[Result]) -> Iterator[str]:
    yield from _head("Peak memory", "Rows", "Median", "Lowest", "Highest", "Within 5%")
    for dataset, members in grouped([each for each in results if each.row.get("peak_mem_gib")], "dataset").items():
        if dataset in WITH_COMPARABLE_PEAKS:
            errors = np.array([result.memory_error for result in members])
            spread = f"{np.median(np.abs(errors)):.1%}", f"{errors.min():+.1%}", f"{errors.max():+.1%}"
            yield _line(dataset, len(errors), *spread, (np.abs(errors) <= 0.05).sum())


def _fits(results: Sequence[Result]) -> Iterator[str]:
    yield from _head("Fits", "Rows", "Ran, but said not to fit", "Out of memory, but said to fit", "Agreement")
    for dataset, members in [*grouped(results, "dataset").items(), ("all", results)]:
        wrong = [result.fits for result in members if result.fits == bool(result.row.get("out_of_memory"))]
        agreement = 1 - len(wrong) / max(len(members), 1)
        yield _line(dataset, len(members), wrong.count(False), wrong.count(True), f"{agreement:.1%}")


def ranking_loss(sweep: Sequence[Result]) -> float:
    """How much longer a sample took under our first choice than under the best. What we say fits comes first."""
    first = min(sweep, key=lambda result: (not result.fits, result.step_time_s / result.row["global_batch"]))
    best_s = min(result.row["step_time_s"] / result.row["global_batch"] for result in sweep)
    return float(first.row["step_time_s"] / first.row["global_batch"] / best_s - 1)


def _rankings(results: Sequence[Result]) -> Iterator[str]:
    yield from _head("Sweep", "Runs", "Our first choice, behind the best")
    for sweep, members in grouped(timed(results), "sweep").items():
        if sweep and len(members) >= MIN_SWEEP_RUNS:
            yield _line(sweep, len(members), f"{ranking_loss(members):.1%}")
