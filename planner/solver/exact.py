"""The options that bounds leave open, decided by OR-Tools' CP-SAT."""

import math
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from planner.solver.arrays import Ints, first_minima, minima
from planner.solver.memory import worst_rows
from planner.solver.model import Model
from planner.solver.problem import Floats
from planner.solver.progress import Clock

POLL_S = 0.01
WORK_PER_VARIABLE = 1e-5
"""Building and loading a program, which CP-SAT does not count."""
COST_BITS = 44
USAGE_BITS = 52
ROWS_AT_ONCE = 24


class Outcome(NamedTuple):
    choices: Ints | None
    bound: float


def decide(model: Model, worst: float, tolerance: float, work: float, prices: Floats, clock: Clock) -> Outcome:
    """Looks for the cheapest answer up to the cost `worst`, to within `tolerance`.

    `work` is in CP-SAT's deterministic seconds. Memory rows join the program as answers overflow them.
    """
    # Imported late to save start-up time. The wrapper `cp_model` would also load pandas.
    from ortools.sat.python import cp_model_helper as sat

    floors = [float(table.min()) for table in model.tables]
    base = model.constant + float(minima(model.costs, model.offsets).sum()) + sum(floors)
    allowance = (worst - base) * (1 + 1e-9) + abs(worst) * 1e-13
    if not allowance >= 0 or model.memory.room.min(initial=0) < 0:
        return Outcome(None, worst)
    text, unit = _program(model, floors, allowance)
    program = sat.CpModelProto()
    program.parse_text_format(text)

    parameters = sat.SatParameters()
    parameters.num_workers = 1
    parameters.linearization_level = 2
    parameters.add_lp_constraints_lazily = False
    parameters.cp_model_probing_level = 0
    parameters.symmetry_level = 0
    parameters.max_presolve_iterations = 1
    parameters.catch_sigint_signal = False
    parameters.absolute_gap_limit = tolerance / unit
    rows = np.argsort(-prices, kind="stable")[:ROWS_AT_ONCE]
    outcome = Outcome(None, base)
    work = min(work, clock.work_left)
    while work > 0 and not clock.is_up():
        program.merge_text_format("".join(_memory_row(model, row) for row in rows.tolist()))
        parameters.max_deterministic_time = work
        solver = sat.SolveWrapper()
        solver.set_parameters(parameters)
        response = _solve_until_stopped(solver, program, clock)
        spent = response.deterministic_time + WORK_PER_VARIABLE * len(program.variables)
        work -= spent
        clock.work_left -= spent
        if response.status == sat.CpSolverStatus.INFEASIBLE:
            return Outcome(None, worst)
        bound = max(outcome.bound, base + response.best_objective_bound * unit)
        values = np.array(list(response.solution)[: len(model.costs)], np.float64)
        if not len(values):
            return Outcome(outcome.choices, bound)
        choices = first_minima(-values, model.offsets)
        if response.best_objective_bound >= response.objective_value:
            # The optimum is proven. Only the rounding of costs, far below any difference that matters, is left.
            bound = max(bound, model.cost(choices) - unit * (len(model.sizes) + len(floors)))
        outcome = Outcome(choices, bound)
        rows = worst_rows(model.slack(choices))[:ROWS_AT_ONCE]
        if not len(rows):
            break
    return outcome


def _program(model: Model, floors: list[float], allowance: float) -> tuple[str, float]:
    """A Boolean for each option, then for each allowed pair. Text is the fastest way into the solver from Python."""
    offsets = model.offsets.tolist()
    costs = model.excess(model.costs)
    lines = [f"constraints{{exactly_one{{literals:{list(range(a, b))}}}}}" for a, b in pairwise(offsets)]
    lines.append(f"constraints{{bool_and{{literals:{(~np.flatnonzero(costs > allowance)).tolist()}}}}}")
    objective = [np.where(costs > allowance, 0, costs)]
    count = len(costs)
    for first, second, table, floor in zip(model.first, model.second, model.tables, floors, strict=True):
        allowed = table - floor <= allowance
        pairs = np.where(allowed, np.cumsum(allowed).reshape(table.shape) + (count - 1), 0)
        objective.append(table[allowed] - floor)
        count += len(objective[-1])
        for node, rows in ((first, pairs), (second, pairs.T)):
            for option, row in enumerate(rows.tolist(), offsets[node]):
                lines.append(f"constraints{{exactly_one{{literals:{[~option, *filter(None, row)]}}}}}")
    # Costs are rounded down, so that CP-SAT's bound is ours too.
    flat = np.concatenate(objective)
    unit = max(_unit(float(flat.max()), COST_BITS), _unit(float(flat.sum()), 60))
    whole = np.floor(flat / unit).astype(np.int64)
    used = np.flatnonzero(whole)
    domain = [0, int(min(allowance / unit, int(whole.sum())))]
    lines.append(f"objective{{vars:{used.tolist()} coeffs:{whole[used].tolist()} domain:{domain}}}")
    return "variables{domain:[0,1]}" * count + "".join(lines), unit


def _memory_row(model: Model, row: int) -> str:
    usage, room = model.memory.row(row), float(model.memory.room[row])
    unit = _unit(float(usage.sum()) + room, USAGE_BITS)
    whole = np.floor(usage / unit).astype(np.int64)
    divisor = int(np.gcd.reduce(whole)) or 1
    used = np.flatnonzero(whole)
    terms = f"vars:{used.tolist()} coeffs:{(whole[used] // divisor).tolist()}"
    return f"constraints{{linear{{{terms} domain:[0,{math.floor(room / unit) // divisor}]}}}}"


def _unit(largest: float, bits: int) -> float:
    """The power of two in which `largest` takes this many bits. Dividing by it loses nothing."""
    return math.ldexp(1.0, math.frexp(largest)[1] - bits)


def _solve_until_stopped(solver: Any, program: Any, clock: Clock) -> Any:
    """CP-SAT runs in a thread, so that this one can watch the clock and take signals."""
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(solver.solve, program)
        try:
            while not wait([response], POLL_S).done and not clock.is_up():
                pass
        finally:
            solver.stop_search()
    return response.result()
