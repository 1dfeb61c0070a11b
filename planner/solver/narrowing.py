"""The search for small models: bound by elimination, drop the options that the bound rules out, decide the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.solver.arrays import Ints, Mask, offsets_of
from planner.solver.elimination import Elimination, Sweep
from planner.solver.exact import decide
from planner.solver.mapping import Mapping, restrict
from planner.solver.moves import fuse, settle
from planner.solver.prices import Planes
from planner.solver.problem import Floats
from planner.solver.progress import PRECISION, Progress

PAIRS_PER_WORK = 20_000


def narrow(progress: Progress, prices: Floats, tables: Sequence[int], steps: int, work: float) -> None:
    """Eliminates with each largest table size in turn, at up to `steps` prices. `work` is for CP-SAT."""
    narrowing = Narrowing(progress, prices)
    for index, largest_table in enumerate(tables):
        if index:
            narrowing.prune()
        if not progress.is_done:
            narrowing.price(Elimination(narrowing.model, largest_table, progress.clock), steps)
        if progress.is_done:
            return
    if work > 0:
        narrowing.close(int(work * PAIRS_PER_WORK), work)


class Narrowing:
    """`model` keeps the best answer and every answer that costs less than `dropped_bound`."""

    def __init__(self, progress: Progress, prices: Floats) -> None:
        self.progress, self.model, self.prices = progress, progress.model, prices
        self.mappings: list[Mapping] = []
        self.best = progress.choices
        self.dropped_bound = np.inf
        self.sweep: Sweep | None = None
        self.sweep_bound = -np.inf

    def offer(self, choices: Ints) -> None:
        lifted, before = choices, self.progress.cost
        for mapping in reversed(self.mappings):
            lifted = mapping.lift(lifted)
        self.progress.offer(lifted)
        if self.progress.cost < before:
            self.best = choices

    def raise_bound(self, bound: float) -> None:
        self.progress.raise_bound(min(bound, self.dropped_bound))

    def price(self, plan: Elimination, steps: int) -> None:
        """Looks for the prices with the highest bound, and for answers on the way."""
        model, progress, prices = self.model, self.progress, self.prices
        planes = Planes()
        if self.best is not None:
            planes.add(model.cost(self.best), model.slack(self.best))
        fitting = overflowing = None
        self.sweep_bound = -np.inf
        for step in range(steps):
            costs, constant = model.priced(prices)
            sweep = plan.run(costs)
            bound = sweep.bound + constant - PRECISION / 100 * abs(constant)
            if bound > self.sweep_bound:
                self.sweep, self.sweep_bound, self.prices = sweep, bound, prices
                progress.raise_bound(min(bound, self.dropped_bound), prices)
            if progress.is_done or bound == np.inf:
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
            if progress.is_done:
                return
            if step == steps - 1:
                break
            planes.add(cost, slack)
            last = prices
            prices, top = planes.best_prices(prices)
            is_close = top - self.sweep_bound <= abs(self.sweep_bound) * max(progress.gap / 20, 1e-9)
            if is_close or np.allclose(prices, last, 1e-6, 0):
                break
        if overflowing is not None:
            if fitting is not None:
                self.offer(settle(model, fuse(model, fitting, overflowing, self.prices), self.prices))
            if not progress.is_done:
                self.offer(settle(model, overflowing, self.prices))

    def prune(self) -> None:
        """Drops the options with which no answer beats the target."""
        assert self.sweep is not None
        bounds = self.sweep_bound + self.sweep.regrets()
        self.keep(bounds < self.progress.target, bounds)

    def keep(self, keep: Mask, bounds: Floats) -> None:
        if self.best is not None:
            keep |= self.model.chosen(self.best)
        self.dropped_bound = min(self.dropped_bound, float(bounds[~keep].min(initial=np.inf)))
        if not self.model.counts(keep).all():
            self.raise_bound(np.inf)
        elif not keep.all():
            mapping = restrict(self.model, keep)
            self.mappings.append(mapping)
            self.model = mapping.model
            self.best = None if self.best is None else mapping.project(self.best)

    def close(self, most_pairs: int, work: float) -> None:
        """Gives CP-SAT the options and pairs of least regret. If it rules them out, the bound rises to the others."""
        assert self.sweep is not None and self.sweep.plan.model is self.model
        model, progress = self.model, self.progress
        tables: dict[int, Floats] = {}
        option_bounds = self.sweep_bound + self.sweep.regrets(tables)
        parts = [option_bounds, *[self.sweep_bound + tables[edge].ravel() for edge in range(len(tables))]]
        bounds = np.concatenate(parts)
        offsets = offsets_of(np.array([len(part) for part in parts]))
        keep = bounds < progress.target
        most_pairs += len(model.sizes) + len(model.first)
        if keep.sum() > most_pairs:
            keep &= bounds < np.partition(bounds, most_pairs)[most_pairs]
        if self.best is not None:
            keep[model.offsets[:-1] + self.best] = True
            keep[offsets[1:-1] + self.best[model.first] * model.sizes[model.second] + self.best[model.second]] = True
        dropped_bound = float(bounds[~keep].min(initial=np.inf))
        pool = np.concatenate([np.zeros(0), *[table.ravel() for table in model.tables]])
        pool[~keep[offsets[1] :]] = np.inf
        keep = keep[: offsets[1]]
        if not model.counts(keep).all():
            self.raise_bound(dropped_bound)
            return
        mapping = restrict(replace(model, pool=pool, table=offsets[1:-1] - offsets[1]), keep)
        memory, prices = mapping.model.memory.compacted(self.prices)
        small = replace(mapping.model, memory=memory)
        if not len(small.sizes):
            self.offer(mapping.lift(np.zeros(0, np.intp)))
            self.raise_bound(min(dropped_bound, small.constant if memory.room.min(initial=0) >= 0 else np.inf))
            return
        worst = min(progress.target, 2 * progress.model.ceiling)
        outcome = decide(small, worst, max(progress.bound, 0) * progress.gap, work, prices, progress.clock)
        if outcome.choices is not None:
            self.offer(settle(model, mapping.lift(outcome.choices), self.prices))
        self.raise_bound(min(outcome.bound, dropped_bound))
        progress.clock.check()
