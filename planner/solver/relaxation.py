"""Bounds from elimination with memory paid for instead of limited, and branching where that leaves a gap."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.elimination import Elimination, Sweep
from planner.solver.moves import fuse, settle
from planner.solver.prices import Answer, next_prices
from planner.solver.problem import Floats
from planner.solver.progress import PRECISION, Progress

BRANCH_STEPS = 12


@dataclass(order=True)
class Relaxed:
    """The best bound that was found for the answers within `allowed`, and the answers seen on the way."""

    bound: float
    allowed: Mask = field(compare=False)
    prices: Floats = field(compare=False)
    answers: list[Answer] = field(compare=False)
    sweep: Sweep | None = field(default=None, compare=False)
    fitting: Ints | None = field(default=None, compare=False)
    overflowing: Ints | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Relaxation:
    """Answers of `plan.model` go to `offer`, which passes them on to `progress`."""

    plan: Elimination
    progress: Progress
    offer: Callable[[Ints], None]

    def solve(self, allowed: Mask, prices: Floats, known: Sequence[Answer], steps: int) -> Relaxed:
        """Tries up to `steps` prices, starting with the given ones. `known` answers tell which others to try."""
        model, progress = self.plan.model, self.progress
        answers = [answer for answer in known if allowed[model.offsets[:-1] + answer.choices].all()]
        result = Relaxed(-np.inf, allowed, prices, answers)
        highest_price = 0.0
        for step in range(steps):
            costs, constant = model.priced(prices)
            sweep = self.plan.run(np.where(allowed, costs, np.inf))
            bound = sweep.bound + constant - PRECISION / 100 * abs(constant)
            if step > 2 and progress.choices is None and bound >= model.ceiling:
                bound = np.inf
            if bound > result.bound:
                result.bound, result.prices, result.sweep = bound, prices, sweep
            if bound >= progress.target:
                return result
            answer = Answer.of(model, sweep.choices())
            if answer.cost == np.inf:
                break
            answers.append(answer)
            if answer.fits:
                self.offer(answer.choices)
            if result.bound >= progress.target or step == steps - 1:
                break
            last, highest_price = prices, max(highest_price, float(prices.max(initial=0)))
            prices, top = next_prices(answers, last, highest_price)
            is_close = top - result.bound <= abs(result.bound) * max(progress.gap / 20, 1e-9)
            if is_close or (abs(prices - last) <= 1e-6 * last).all():
                break
        self._round_off(result)
        return result

    def _round_off(self, result: Relaxed) -> None:
        model = self.plan.model
        if result.bound >= self.progress.target:
            return
        # The best prices make an answer that fits and one that overflows about equally cheap.
        for answer in sorted(result.answers, key=lambda answer: result.prices @ answer.slack - answer.cost):
            if answer.fits:
                result.fitting = answer.choices
            else:
                result.overflowing = answer.choices
        if result.overflowing is None:
            return
        if result.fitting is not None:
            self.offer(settle(model, fuse(model, result.fitting, result.overflowing, result.prices), result.prices))
        if result.bound < self.progress.target:
            self.offer(settle(model, result.overflowing, result.prices))

    def branch(self, root: Relaxed, most_branches: int) -> float:
        """Splits the options of the node whose memory differs most between those two answers. Returns the bound."""
        model = self.plan.model
        leaves = [root]
        for _ in range(most_branches):
            leaf = leaves[0]
            if leaf.bound >= self.progress.target or leaf.fitting is None or leaf.overflowing is None:
                break
            usage = model.memory.row(int(model.slack(leaf.overflowing).argmin()))
            small, large = (usage[model.offsets[:-1] + choices] for choices in (leaf.fitting, leaf.overflowing))
            node = int((large - small).argmax())
            is_large = usage > (small[node] + large[node]) / 2
            heapq.heappop(leaves)
            for side in (~is_large, is_large):
                allowed = leaf.allowed & (side | (model.owner != node))
                child = self.solve(allowed, leaf.prices, leaf.answers, BRANCH_STEPS)
                child.bound, child.sweep = max(child.bound, leaf.bound), None
                heapq.heappush(leaves, child)
        return leaves[0].bound
