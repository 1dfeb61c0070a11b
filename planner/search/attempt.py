"""Solves one configuration, and checks the answer against the lowered program."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from planner.decisions import Decisions
from planner.lowering.program import lower
from planner.pricing.estimate import PricedProgram
from planner.request import Recipe
from planner.search.context import Context
from planner.search.decoding import decode
from planner.search.moments import Moment
from planner.search.problem import Formulation
from planner.search.recomputation import Recomputation
from planner.search.space import Configuration
from planner.solver import Budget, Problem, Solution, solve

MAX_MEMORY_ROUNDS = 6


@dataclass
class Effort:
    """Counts the work of a search. Only a time limit makes it look at the clock."""

    deadline: float | None = None
    problems: int = 0
    work: int = 0
    """Nodes solved, and ops lowered, weighted to take about equally long."""
    interrupted: bool = False
    memory_price: float = 0.0

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def solve(self, problem: Problem, budget: Budget) -> Solution:
        self.problems += 1
        self.work += len(problem.costs) * (4 if problem.loads else 2)
        # A first answer is worth having however late it comes; only its improvement stops for the clock.
        left_s = max(self.deadline - time.monotonic(), 0.0) if self.deadline is not None and budget.effort else None
        solution = solve(problem, replace(budget, memory_price=self.memory_price, time_limit_s=left_s))
        self.interrupted |= solution.interrupted
        return solution


@dataclass(frozen=True)
class Outcome:
    configuration: Configuration
    decisions: Decisions
    priced: PricedProgram
    objective_s: float

    @property
    def step_time_s(self) -> float:
        return self.priced.timeline.step_time_s


@dataclass
class Attempt:
    context: Context
    configuration: Configuration
    recipe: Recipe
    effort: Effort
    gap: float
    weight: float | None = None
    seen: list[Moment] = field(default_factory=list)

    @cached_property
    def model(self) -> Recomputation:
        formulation = Formulation(self.context, self.configuration, self.recipe, self.seen, weight=self.weight)
        assert formulation.moments is not None
        return Recomputation(formulation, formulation.moments)

    def forget(self) -> None:
        """Frees the problem, which is built again if it is needed."""
        self.__dict__.pop("model", None)

    def without_limit(self) -> Solution:
        return self.effort.solve(self.model.formulation.problem(), Budget(self.gap, effort=0))

    def roughly(self, limit: float, cutoff: float) -> Solution:
        """A bound, and often an answer."""
        return self.effort.solve(self.model.problem(limit), Budget(self.gap, cutoff, effort=0))

    def closely(self, limit: float, start: Solution | None = None, cutoff: float = math.inf) -> Solution:
        solution = start if start and start.choices else self.roughly(limit, cutoff)
        if solution.status == "infeasible" or solution.lower_bound >= cutoff:
            return solution
        if solution.status == "optimal" and solution.choices and not self.model.drops_any(solution.choices):
            return solution
        found = self.effort.solve(self.model.problem(limit, solution.choices), Budget(self.gap, cutoff))
        return found if found.choices or found.lower_bound >= cutoff else solution

    def lowered(self, choices: Sequence[int], objective_s: float) -> Outcome:
        context, decisions = self.context, decode(self.model, choices)
        self.effort.work += len(decisions.strategies)
        priced = PricedProgram(
            lower(context.analysis, decisions, context.links), context.links.cluster, context.analysis.training
        )
        return Outcome(self.configuration, decisions, priced, objective_s)

    def fitted(self, solution: Solution) -> tuple[Outcome | None, float]:
        """The best outcome whose real peak fits, and the lower bound at the limit that gave it.

        The solver's memory is an approximation. Where the program peaks elsewhere, that moment joins the problem; and
        the limit moves by what the approximation missed.
        """
        usable = limit = float(self.context.links.cluster.usable_bytes)
        best, bound, tried = None, solution.lower_bound, set()
        for round_ in range(MAX_MEMORY_ROUNDS):
            if solution.choices is None or (best and self.effort.is_late):
                break
            outcome = self.lowered(solution.choices, solution.cost)
            peak, used = outcome.priced.peak, self._usage(solution.choices)
            if outcome.priced.fits and (best is None or outcome.objective_s < best.objective_s):
                best, bound = outcome, solution.lower_bound
            spare = usable - peak.total_bytes
            # A plan that paid time to save memory is solved again if what it leaves unused could buy much back.
            is_settled = spare * solution.memory_price <= self.gap * solution.cost or round_ >= 2
            if (outcome.priced.fits and (is_settled or solution.choices in tried)) or (best and round_ >= 3):
                break
            tried.add(solution.choices)
            if spare < 0 and (moment := self._unseen_peak(outcome)):
                self.seen.append(moment)
                self.forget()
                used = self._usage(solution.choices)
            # Margins that grow with each round keep the limit from creeping towards a fit without reaching it.
            limit = (used if spare < 0 else max(used, limit)) + spare - abs(spare) * 0.1 * round_ - 0.002 * usable
            solution = self.closely(limit)
        return best, bound

    def _unseen_peak(self, outcome: Outcome) -> Moment | None:
        """Where the program's memory peaks, unless the problem already has that moment."""
        peak = outcome.priced.peak
        moment = Moment(peak.rank, self.context.analysis.folding.position[peak.op]) if peak.op else None
        return None if moment in self.model.moments.moments else moment

    def _usage(self, choices: Sequence[int]) -> float:
        """At the fullest moment, as the solver sees it."""
        usage = np.zeros(len(self.model.moments.moments) + 1)
        for load in self.model.problem(math.inf).loads:
            usage[load.start] += load.usage[choices[load.node]]
        return float(usage.max())

    def leanest(self) -> Outcome | None:
        """The outcome with the least memory, whether or not it fits."""
        best = None
        for _ in range(3):
            problem = self.model.problem(math.inf)
            # Time only breaks ties: a percent of memory is worth doubling it.
            fastest = self.without_limit()
            if fastest.choices is None:
                return None
            costs = [np.zeros(len(each)) for each in problem.costs]
            for load in problem.loads:
                costs[load.node] = costs[load.node] + load.usage
            price = 100 * max(fastest.cost, 1e-9) / max(sum(float(each.min()) for each in costs), 1.0)
            blended = [time_s + price * usage for time_s, usage in zip(problem.costs, costs, strict=True)]
            choices = self.effort.solve(Problem(blended, problem.edges), Budget(self.gap, effort=0)).choices
            if choices is None:
                return best
            outcome = self.lowered(choices, _cost(self.model.problem(math.inf, choices), choices))
            peak = outcome.priced.peak
            best = outcome if best is None or peak.total_bytes < best.priced.peak.total_bytes else best
            moment = self._unseen_peak(outcome)
            if moment is None or peak.total_bytes < 1.1 * self._usage(choices):
                break
            self.seen.append(moment)
            self.forget()
        return best


def _cost(problem: Problem, choices: Sequence[int]) -> float:
    nodes = sum(costs[choice] for costs, choice in zip(problem.costs, choices, strict=True))
    return float(nodes + sum(edge.costs[choices[edge.first], choices[edge.second]] for edge in problem.edges))
