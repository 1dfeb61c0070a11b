"""Fits each site's few constants to the step times of its fitting rows, by pricing their programs again."""

import json
from collections import defaultdict
from collections.abc import Sequence

from rich.progress import track

from benchmarks.accuracy.runs import Row, Run, for_fitting
from benchmarks.accuracy.sources import FITTED_FILE
from cost_models import Device
from cost_models.fitting import bounds_of, fit_ratios
from planner.pricing.estimate import PricedProgram
from planner.stack import Stack

MAX_ITERATIONS = 4


def fit_group(rows: Sequence[Row]) -> dict[str, float]:
    runs = [Run.of(row) for row in rows]
    names, programs = runs[0].source.fitted, [run.price({}).program for run in runs]
    start = runs[0].cluster({}).spec.model_dump() | runs[0].training({}).stack.model_dump()

    def ratios(values: Sequence[float]) -> list[float]:
        constants = dict(zip(names, values, strict=True))
        return [
            PricedProgram(program, run.cluster(constants), run.training(constants)).timeline.step_time_s
            / row["step_time_s"]
            for row, run, program in zip(rows, runs, programs, strict=True)
        ]

    bounds = [bounds_of(Device if name in Device.model_fields else Stack, name) for name in names]
    values = fit_ratios(ratios, [start[name] for name in names], bounds, max_iterations=MAX_ITERATIONS)
    return dict(zip(names, values, strict=True))


def refit(rows: Sequence[Row]) -> None:
    """Rewrites the constants of the groups that the rows belong to."""
    groups: dict[str, list[Row]] = defaultdict(list)
    for row, is_chosen in zip(rows, for_fitting(rows), strict=True):
        if is_chosen and row.get("step_time_s") and (run := Run.of(row)).source.fitted:
            groups[run.group].append(row)
    constants = json.loads(FITTED_FILE.read_text())
    for group, members in track(groups.items(), "Fitting"):
        constants[group] = fit_group(members)
    FITTED_FILE.write_text(json.dumps(constants, indent=2, sort_keys=True) + "\n")
