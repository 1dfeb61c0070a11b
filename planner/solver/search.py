"""The solver's entry point. Small models are narrowed down directly; large ones are reduced and searched in rounds."""

import contextlib
from typing import Literal

import numpy as np

from planner.solver.model import Model
from planner.solver.narrowing import narrow
from planner.solver.problem import Budget, Problem, Solution
from planner.solver.progress import Clock, Progress, StoppedError
from planner.solver.reductions import reduce
from planner.solver.rounds import improve

MOST_NODES_TO_NARROW = 600
MOST_PRICES_TO_NARROW = 64
TABLES = (1, 100_000, 400_000)
PRICE_STEPS = 60
BRANCHES = 40
DEFAULT_BUDGET = Budget()


def solve(problem: Problem, budget: Budget = DEFAULT_BUDGET) -> Solution:
    """The cheapest answer that fits, as far as the budget allows. The problem's arrays are only read."""
    clock = Clock(budget)
    if any(len(costs) == 0 for costs in problem.costs):
        return Solution("infeasible", None, np.inf, np.inf)
    progress = Progress(Model.build(problem), clock, budget.gap, budget.cutoff)
    with contextlib.suppress(StoppedError):
        _search(progress, budget)
    status: Literal["optimal", "feasible", "infeasible", "unknown"]
    bound = min(progress.bound, progress.cost)
    if progress.choices is None:
        status, choices = "infeasible" if bound == np.inf else "unknown", None
    else:
        status, choices = "optimal" if progress.is_optimal else "feasible", tuple(progress.choices.tolist())
    return Solution(status, choices, progress.cost, bound, progress.memory_price, clock.has_run_out)


def _search(progress: Progress, budget: Budget) -> None:
    model = progress.model
    if model.memory.room.min(initial=0) < 0:
        progress.raise_bound(np.inf)
        return
    # With few prices to find, elimination is far quicker than messages on large sparse models too.
    is_sparse = len(model.memory.room) <= MOST_PRICES_TO_NARROW and len(model.first) <= 1.25 * len(model.sizes)
    if len(model.sizes) <= MOST_NODES_TO_NARROW or is_sparse:
        prices = np.zeros(len(model.memory.room))
        if len(prices):
            prices[model.memory.room.argmin()] = budget.memory_price
        narrow(
            progress, prices, TABLES, PRICE_STEPS, int(BRANCHES * min(budget.effort, 10)), 0.3 * min(budget.effort, 1)
        )
        if progress.is_done or (budget.effort == 0 and progress.choices is not None):
            return
    mapping = reduce(model, progress.clock)
    if mapping is None:
        progress.raise_bound(np.inf)
        return
    with progress.within(mapping, progress.gap, is_exact=True) as reduced:
        if len(mapping.model.sizes):
            improve(reduced, budget.effort)
        else:
            reduced.offer(np.zeros(0, np.intp))
            reduced.raise_bound(reduced.cost)
