"""The search for small models: bound by elimination, drop the options that the bound rules out, decide the rest."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.solver.arrays import Ints, offsets_of
from planner.solver.elimination import Elimination
from planner.solver.exact import decide
from planner.solver.mapping import Mapping, restrict
from planner.solver.moves import settle
from planner.solver.prices import Answer
from planner.solver.problem import Floats
from planner.solver.progress import Progress
from planner.solver.relaxation import Relaxation, Relaxed

ENTRIES_FOR_PRICES = 200_000_000
"""Bounds the table entries that one search for prices, or all branches together, may go through."""
PAIRS_PER_WORK = 20_000


def narrow(progress: Progress, prices: Floats, tables: Sequence[int], steps: int, branches: int, work: float) -> None:
    """Eliminates with each largest table size in turn, at up to `steps` prices. Then branches, then runs CP-SAT."""
    narrowing = Narrowing(progress)
    for largest_table in tables:
        plan = Elimination(narrowing.model, largest_table, progress.clock)
        affordable = ENTRIES_FOR_PRICES // (plan.entries + 1)
        is_last = plan.is_exact or largest_table == tables[-1]
        # Pruning makes the next stage both cheaper and tighter, so only the last one looks for the best prices.
        relaxed = narrowing.relax(plan, prices, min(steps, 4 + affordable) if is_last else 1)
        prices = relaxed.prices
        if is_last or progress.is_done:
            break
        narrowing.prune(relaxed)
        if progress.is_done:
            return
    if branches and plan.is_exact and not progress.is_done:
        narrowing.prune(relaxed)
        if progress.is_done:
            return
        plan = Elimination(narrowing.model, tables[-1], progress.clock)
        relaxed = narrowing.relax(plan, prices, steps)
        branches = min(branches, ENTRIES_FOR_PRICES // (plan.entries + 1))
        narrowing.raise_bound(Relaxation(plan, progress, narrowing.offer).branch(relaxed, branches))
    if min(work, progress.clock.work_left) > 0 and not progress.is_done:
        narrowing.close(relaxed, int(work * PAIRS_PER_WORK), work)


class Narrowing:
    """`model` keeps the best answer and every answer that costs less than `dropped_bound`."""

    def __init__(self, progress: Progress) -> None:
        self.progress, self.model = progress, progress.model
        self.mappings: list[Mapping] = []
        self.best = progress.choices
        self.dropped_bound = np.inf

    def offer(self, choices: Ints) -> None:
        lifted, before = choices, self.progress.cost
        for mapping in reversed(self.mappings):
            lifted = mapping.lift(lifted)
        self.progress.offer(lifted)
        if self.progress.cost < before:
            self.best = choices

    def raise_bound(self, bound: float, prices: Floats | None = None) -> None:
        self.progress.raise_bound(min(bound, self.dropped_bound), prices)

    def relax(self, plan: Elimination, prices: Floats, steps: int) -> Relaxed:
        known = [] if self.best is None else [Answer.of(self.model, self.best)]
        everything = np.ones(len(self.model.costs), np.bool_)
        relaxed = Relaxation(plan, self.progress, self.offer).solve(everything, prices, known, steps)
        self.raise_bound(relaxed.bound, relaxed.prices)
        return relaxed

    def prune(self, relaxed: Relaxed) -> None:
        """Drops the options with which no answer beats the target."""
        assert relaxed.sweep is not None
        bounds = relaxed.bound + relaxed.sweep.regrets()
        keep = bounds < self.progress.target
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

    def close(self, relaxed: Relaxed, most_pairs: int, work: float) -> None:
        """Gives CP-SAT the options and pairs of least regret. If it rules them out, the bound rises to the others."""
        assert relaxed.sweep is not None
        model, progress = self.model, self.progress
        tables: dict[int, Floats] = {}
        option_bounds = relaxed.bound + relaxed.sweep.regrets(tables)
        parts = [option_bounds, *[relaxed.bound + tables[edge].ravel() for edge in range(len(tables))]]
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
        memory, prices = mapping.model.memory.compacted(relaxed.prices)
        small = replace(mapping.model, memory=memory)
        if not len(small.sizes):
            self.offer(mapping.lift(np.zeros(0, np.intp)))
            self.raise_bound(min(dropped_bound, small.constant if memory.room.min(initial=0) >= 0 else np.inf))
            return
        worst = min(progress.target, 2 * progress.model.ceiling)
        outcome = decide(small, worst, max(progress.bound, 0) * progress.gap, work, prices, progress.clock)
        if outcome.choices is not None:
            self.offer(settle(model, mapping.lift(outcome.choices), relaxed.prices))
        self.raise_bound(min(outcome.bound, dropped_bound))
        progress.clock.check()
