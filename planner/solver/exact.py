"""The options that bounds leave open, decided by OR-Tools' CP-SAT."""

import math
import threading
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.solver.arrays import Ints, first_minima
from planner.solver.model import Model

POLL_S = 0.01
COST_BITS = 44
USAGE_BITS = 52


class Outcome(NamedTuple):
    choices: Ints | None
    bound: float
    """No answer that costs at most the given `worst` costs less than this."""
    is_complete: bool


def decide(model: Model, worst: float, tolerance: float, work: float, must_stop: Callable[[], bool]) -> Outcome:
    """Minimises to within `tolerance`, for at most `work` of CP-SAT's deterministic seconds."""
    # Imported late to save start-up time. The wrapper `cp_model` would also load pandas.
    from ortools.sat.python import cp_model_helper as sat

    costs = model.excess(model.costs)
    floors = [float(table.min()) for table in model.tables]
    base = model.constant + float(np.minimum.reduceat(model.costs, model.offsets[:-1]).sum()) + sum(floors)
    allowance = (worst - base) * (1 + 1e-9) + abs(worst) * 1e-12
    if not allowance >= 0:
        return Outcome(None, np.inf, True)

    offsets = model.offsets.tolist()
    lines = [f"constraints{{exactly_one{{literals:{list(range(a, b))}}}}}" for a, b in pairwise(offsets)]
    lines.append(f"constraints{{bool_and{{literals:{(~np.flatnonzero(costs > allowance)).tolist()}}}}}")
    objective = [np.where(costs > allowance, 0, costs)]
    count = len(costs)
    for first, second, table, floor in zip(model.first, model.second, model.tables, floors, strict=True):
        allowed = table - floor <= allowance
        pairs = np.cumsum(allowed).reshape(table.shape) + (count - 1)
        objective.append(table[allowed] - floor)
        count += len(objective[-1])
        for node, variables, masks in ((first, pairs, allowed), (second, pairs.T, allowed.T)):
            for option, (row, mask) in enumerate(zip(variables, masks, strict=True), offsets[node]):
                lines.append(f"constraints{{exactly_one{{literals:{[~option, *row[mask].tolist()]}}}}}")
    for row, room in enumerate(model.memory.room.tolist()):
        usage = model.memory.row(row, len(costs))
        if np.maximum.reduceat(usage, model.offsets[:-1]).sum() > room:
            unit = _unit(float(usage.sum()) + abs(room), USAGE_BITS)
            whole = np.floor(usage / unit).astype(np.int64)
            divisor = int(np.gcd.reduce(whole)) or 1
            used = np.flatnonzero(whole)
            terms = f"vars:{used.tolist()} coeffs:{(whole[used] // divisor).tolist()}"
            lines.append(f"constraints{{linear{{{terms} domain:[{-(2**60)},{math.floor(room / unit) // divisor}]}}}}")

    # Costs are rounded down, so that CP-SAT's bound is ours too.
    flat = np.concatenate(objective)
    unit = max(_unit(float(flat.max()), COST_BITS), _unit(float(flat.sum()), 60))
    whole = np.floor(flat / unit).astype(np.int64)
    used = np.flatnonzero(whole)
    domain = [0, int(min(allowance / unit, int(whole.sum())))]
    lines.append(f"objective{{vars:{used.tolist()} coeffs:{whole[used].tolist()} domain:{domain}}}")
    proto = sat.CpModelProto()
    proto.parse_text_format("variables{domain:[0,1]}" * count + "\n".join(lines))

    parameters = sat.SatParameters()
    parameters.num_workers = 1
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.max_presolve_iterations = 1
    parameters.catch_sigint_signal = False
    parameters.max_deterministic_time = work
    parameters.absolute_gap_limit = tolerance / unit
    solver = sat.SolveWrapper()
    solver.set_parameters(parameters)
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(POLL_S):
            if must_stop():
                solver.stop_search()

    threading.Thread(target=watch, daemon=True).start()
    try:
        response = solver.solve(proto)
    finally:
        finished.set()
    if response.status == sat.CpSolverStatus.INFEASIBLE:
        return Outcome(None, np.inf, True)
    values = np.array(list(response.solution)[: len(costs)], np.float64)
    choices = first_minima(-values, model.offsets) if len(values) else None
    bound = base + max(response.best_objective_bound, 0) * unit
    return Outcome(choices, bound, response.status == sat.CpSolverStatus.OPTIMAL)


def _unit(largest: float, bits: int) -> float:
    """The power of two in which `largest` takes this many bits. Dividing by it loses nothing."""
    return math.ldexp(1.0, math.frexp(largest)[1] - bits)
