"""What a search has so far, and whether it must end."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from planner.solver.arrays import Ints
from planner.solver.mapping import Mapping
from planner.solver.model import Model
from planner.solver.problem import Budget, Floats

PRECISION = 1e-12
"""Costs this close, relatively, are equal: sums of floats in another order differ by less."""
LEAST_WORK = 0.3
"""Even with no effort, a first answer or a proof that there is none may need CP-SAT."""
Item = TypeVar("Item")


class StoppedError(Exception):
    """Time is up, or the caller asked to stop. It unwinds the search, whose best answer is already recorded."""


class Clock:
    def __init__(self, budget: Budget) -> None:
        self.deadline = np.inf if budget.time_limit_s is None else time.monotonic() + budget.time_limit_s
        self.should_stop = budget.should_stop
        self.has_run_out = False
        self.work_left = max(budget.effort, LEAST_WORK)
        """For all runs of CP-SAT together, in its deterministic seconds."""

    def is_up(self) -> bool:
        if time.monotonic() >= self.deadline or (self.should_stop is not None and self.should_stop()):
            self.has_run_out = True
        return self.has_run_out

    def check(self) -> None:
        if self.is_up():
            raise StoppedError

    def paced(self, items: Iterable[Item]) -> Iterator[Item]:
        """The items of a long loop, with a check now and then."""
        for index, item in enumerate(items):
            if index % 256 == 0:
                self.check()
            yield item


@dataclass
class Progress:
    """The best answer that fits and the best lower bound, for one model."""

    model: Model
    clock: Clock
    gap: float = 0.0
    cutoff: float = np.inf
    choices: Ints | None = None
    cost: float = np.inf
    bound: float = -np.inf
    memory_price: float = 0.0

    @property
    def close_enough(self) -> float:
        """The bound that puts the best answer within the gap."""
        if self.choices is None:
            return np.inf
        return (self.cost / (1 + self.gap) if self.cost > 0 else self.cost * (1 + self.gap)) - PRECISION * abs(
            self.cost
        )

    @property
    def target(self) -> float:
        """The bound at which the search is done. Answers that cost this or more are of no interest."""
        return min(self.cutoff, self.close_enough)

    @property
    def is_optimal(self) -> bool:
        """Within the gap. A bound from a rewritten model may miss `close_enough` by a rounding error."""
        return self.choices is not None and self.bound >= self.close_enough - PRECISION * abs(self.cost)

    @property
    def is_done(self) -> bool:
        return self.bound >= self.cutoff or self.is_optimal

    def offer(self, choices: Ints) -> None:
        cost = self.model.cost(choices)
        if cost < self.cost and self.model.slack(choices).min(initial=0) >= 0:
            self.choices, self.cost = choices, cost

    def raise_bound(self, bound: float, prices: Floats | None = None) -> None:
        if bound > self.bound and prices is not None:
            self.memory_price = float(prices.sum())
        if self.choices is None and self.bound > -np.inf and bound >= self.model.ceiling:
            bound = np.inf
        self.bound = max(self.bound, bound)

    @contextmanager
    def within(self, mapping: Mapping, gap: float, is_exact: bool = False) -> Iterator["Progress"]:
        """A search of a smaller model, whose answer is taken over however it ends.

        So is its bound, if the smaller model keeps a cheapest answer.
        """
        part = Progress(mapping.model, self.clock, gap, self.target if is_exact else np.inf)
        try:
            yield part
        finally:
            if part.choices is not None:
                self.offer(mapping.lift(part.choices))
            if is_exact:
                self.raise_bound(part.bound, np.array(part.memory_price))
