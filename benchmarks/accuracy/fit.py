"""Fits each site's few constants to the step times of its fitting rows, by pricing their programs again."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from rich.progress import track

from benchmarks.accuracy.runs import Row, Run, for_fitting
from benchmarks.accuracy.sources import FITTED_FILE
from cost_models import Device
from cost_models.fitting import Vector, bounds_of, fit_ratios
from planner.pricing.estimate import PricedProgram
from planner.stack import Stack

Ratios = Callable[[Sequence[float]], Vector]
ROUNDS = 2
_NUDGE = 0.95


def _near(point: Sequence[float], ratios: Ratios) -> Ratios:
    """A quick stand-in for `ratios`: a step's time is almost linear in the inverse of each rate."""
    at_point = ratios(point)
    nudged = np.array([ratios(values) for values in np.where(np.eye(len(point)), _NUDGE, 1) * point])
    slopes = (nudged - at_point) / (1 / _NUDGE - 1)
    return lambda values: np.maximum(at_point + (np.divide(point, values) - 1) @ slopes, 1e-3)


def fit_group(rows: Sequence[Row]) -> dict[str, float]:
    runs = [Run.of(row) for row in rows]
    names, programs = runs[0].source.fitted, [run.price({}).program for run in runs]
    start = runs[0].cluster({}).spec.model_dump() | runs[0].training({}).stack.model_dump()

    def ratios(values: Sequence[float]) -> Vector:
        constants = dict(zip(names, values, strict=True))
        priced = (
            PricedProgram(program, run.cluster(constants), run.training(constants))
            for run, program in zip(runs, programs, strict=True)
        )
        return np.array(
            [each.timeline.step_time_s / row["step_time_s"] for each, row in zip(priced, rows, strict=True)]
        )

    bounds = [bounds_of(Device if name in Device.model_fields else Stack, name) for name in names]
    values = first = [start[name] for name in names]
    for _ in range(ROUNDS):
        values = fit_ratios(_near(values, ratios), first, bounds)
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
