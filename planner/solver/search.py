"""The search: price memory for a bound, repair for an answer, drop what the bound rules out, decide the rest."""

import time

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.elimination import Elimination, Sweep
from planner.solver.exact import decide
from planner.solver.model import Model, Restriction
from planner.solver.moves import blend, settle
from planner.solver.prices import Planes
from planner.solver.problem import Budget, Floats, Problem, Solution

PRECISION = 1e-12
PRICE_STEPS = 60


def solve(problem: Problem, budget: Budget = Budget()) -> Solution:  # noqa: B008
    if any(len(costs) == 0 for costs in problem.costs):
        return Solution("infeasible", None, np.inf, np.inf)
    return Search(Model.build(problem), budget).run()


class Search:
    def __init__(self, model: Model, budget: Budget) -> None:
        self.model = self.original = model
        self.budget = budget
        self.deadline = np.inf if budget.time_limit_s is None else time.monotonic() + budget.time_limit_s
        self.restrictions: list[Restriction] = []
        self.best: Ints | None = None
        self.cost = np.inf
        self.bound = -np.inf
        self.dropped_bound = np.inf
        self.interrupted = False
        self.prices = np.zeros(len(model.memory.room))

    def must_stop(self) -> bool:
        stop = self.budget.should_stop
        self.interrupted = self.interrupted or time.monotonic() >= self.deadline or bool(stop and stop())
        return self.interrupted

    def target(self) -> float:
        if self.best is None:
            return self.budget.cutoff
        return min(self.budget.cutoff, self.cost - abs(self.cost) * (1 - 1 / (1 + self.budget.gap) + PRECISION))

    def is_done(self) -> bool:
        return self.bound >= self.target() or self.must_stop()

    def offer(self, choices: Ints) -> None:
        for restriction in reversed(self.restrictions):
            choices = restriction.lift(choices)
        cost = self.original.cost(choices)
        if cost < self.cost and self.original.slack(choices).min(initial=0) >= 0:
            self.best, self.cost = choices, cost

    def keep(self, keep: Mask) -> None:
        self.restrictions.append(self.model.restrict(keep))
        self.model = self.restrictions[-1].model

    def prune(self, sweep: Sweep, bound: float) -> None:
        bounds = bound + sweep.regrets()
        keep = bounds < self.target()
        self.dropped_bound = min(self.dropped_bound, float(bounds[~keep].min(initial=np.inf)))
        if np.logical_or.reduceat(keep, self.model.offsets[:-1]).all():
            self.keep(keep)
        else:
            self.bound = np.inf

    def price(self, largest_table: int, prices: Floats) -> None:
        model = self.model
        plan = Elimination(model, largest_table)
        planes = Planes()
        best: tuple[float, Sweep] | None = None
        fitting: Ints | None = None
        overflowing: Ints | None = None
        for _ in range(PRICE_STEPS):
            costs, constant = model.priced(prices)
            sweep = plan.run(costs)
            bound = sweep.bound + constant - PRECISION / 100 * abs(constant)
            if best is None or bound > best[0]:
                best, self.prices = (bound, sweep), prices
            if bound == np.inf or (prices.any() and self.best is None and bound > model.ceiling):
                bound = np.inf
            self.bound = max(self.bound, bound)
            if self.bound >= self.target():
                return
            choices = sweep.choices()
            cost, slack = model.cost(choices), model.slack(choices)
            if cost == np.inf:
                break
            if slack.min(initial=0) >= 0:
                fitting = choices
                self.offer(choices)
            else:
                overflowing = choices
            if self.is_done():
                return
            planes.add(cost, slack)
            last = prices
            prices, top = planes.best_prices(prices)
            if np.allclose(prices, last, 1e-6, 0) or top - best[0] <= abs(best[0]) * max(self.budget.gap / 20, 1e-9):
                break
        if fitting is not None and overflowing is not None:
            self.offer(settle(model, blend(model, fitting, overflowing)))
        if overflowing is not None and not self.is_done():
            self.offer(settle(model, overflowing))
        if best and not self.is_done():
            self.prune(best[1], best[0])

    def run(self) -> Solution:
        room = self.model.memory.room
        if room.min(initial=0) < 0:
            return Solution("infeasible", None, np.inf, np.inf)
        if len(room):
            self.prices[room.argmin()] = self.budget.memory_price
        for largest_table in (1, 20_000, 300_000, 2_000_000):
            self.price(largest_table, self.prices)
            if self.is_done():
                break
        if not self.is_done() and (self.budget.effort > 0 or self.best is None):
            worst = min(self.target(), self.model.ceiling)
            tolerance = abs(self.bound) * self.budget.gap
            outcome = decide(self.model, worst, tolerance, max(self.budget.effort, 0.2), self.must_stop)
            if outcome.choices is not None:
                self.offer(outcome.choices)
            self.bound = max(self.bound, min(outcome.bound, self.target()))
            if outcome.is_complete and outcome.choices is not None and self.model.cost(outcome.choices) <= worst:
                self.bound = max(self.bound, min(self.target(), outcome.bound + 1e-9 * abs(outcome.bound)))
        bound = min(self.bound, self.dropped_bound, self.cost)
        price = float(self.prices.sum())
        if self.best is None:
            status = "infeasible" if bound == np.inf else "unknown"
            return Solution(status, None, np.inf, bound, price, self.interrupted)
        is_close = self.cost - bound <= abs(bound) * self.budget.gap + 4 * PRECISION * abs(self.cost)
        choices = tuple(self.best.tolist())
        return Solution("optimal" if is_close else "feasible", choices, self.cost, bound, price, self.interrupted)
