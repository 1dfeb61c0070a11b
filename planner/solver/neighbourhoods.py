"""Improvements to an answer of a large model, each the best within some part of the model."""

from dataclasses import dataclass, replace

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.elimination import Elimination
from planner.solver.mapping import Mapping, restrict
from planner.solver.memory import worst_rows
from planner.solver.model import Model
from planner.solver.moves import fuse, settle
from planner.solver.narrowing import narrow
from planner.solver.ordering import cutset
from planner.solver.problem import Floats
from planner.solver.progress import Progress

SLICE_TABLE = 8000
CANDIDATES = (3, 6, 16)
REPAIR_SLICES = 12
REPAIR_STEPS = 5
MOST_NEIGHBOURS = 8


@dataclass(frozen=True)
class Neighbourhoods:
    """`prices` and `regrets` come from the relaxation, and say which options are worth trying."""

    progress: Progress
    prices: Floats
    regrets: Floats
    random: np.random.Generator

    def descend(self, choices: Ints) -> Ints:
        """Lowers the cost with memory paid for, not limited. Forbidden pairs in `choices` are the first to go."""
        model = self.progress.model
        if model.cost(choices) < np.inf:
            mapping, plan = self._slice(model, choices, self._candidates())
        else:
            lenient = replace(model, pool=np.minimum(model.pool, model.ceiling))
            mapping, plan = self._slice(lenient, choices, model.costs < np.inf)
        return mapping.lift(_cheapest(plan, self.prices))

    def repair(self, choices: Ints) -> Ints:
        """Raises the prices of overflowing rows until the answer fits, taking only as many changes as that needs."""
        model = self.progress.model
        surcharge = np.zeros(len(self.prices))
        for attempt in range(REPAIR_SLICES):
            if model.slack(choices).min(initial=0) >= 0:
                break
            candidates = model.best_options(self.regrets + model.memory.charges(surcharge), max(CANDIDATES))
            mapping, plan = self._slice(model, choices, candidates)
            part = mapping.project(choices)
            for _ in range(REPAIR_STEPS):
                rows = worst_rows(mapping.model.slack(part))
                if not len(rows):
                    break
                surcharge[rows] = np.clip(surcharge[rows] * (2.5 + attempt), 0.01 * self.prices.sum(), model.ceiling)
                part = fuse(mapping.model, part, _cheapest(plan, self.prices + surcharge), self.prices)
            choices = mapping.lift(part)
        return choices

    def fill(self, choices: Ints) -> Ints:
        """Spends the memory that an answer leaves free."""
        mapping, plan = self._slice(self.progress.model, choices, self._candidates())
        part = mapping.project(choices)
        for discount in (1, 0.7, 0.3, 0):
            part = fuse(mapping.model, part, _cheapest(plan, self.prices * discount), self.prices)
        return settle(self.progress.model, mapping.lift(part), self.prices)

    def region(self, size: int) -> Mask:
        """The options of `size` nodes in a few connected parts, grown from nodes that seem to have much to gain."""
        model, choices, random = self.progress.model, self.progress.choices, self.random
        assert choices is not None
        flat = model.offsets[:-1] + choices
        if random.random() < 0.5:
            appeal = self.regrets[flat] ** random.uniform(0.3, 1)
        else:
            # Nodes that can trade much memory at a fair price, which only pays if several trade at once.
            charges = model.memory.charges(self.prices)
            trades = np.abs(charges - charges[flat][model.owner]) - random.random() * self.regrets
            appeal = np.maximum(np.maximum.reduceat(trades, model.offsets[:-1]), 0) ** random.uniform(0.5, 1.5)
        appeal += 0.1 * appeal.mean() or 1.0
        part_size = max(size // int(random.choice([1, 2, 4, 8])), 1)
        nodes: set[int] = set()
        for seed in np.argsort(random.exponential(size=len(flat)) / appeal)[:size].tolist():
            frontier, stop = [seed], min(size, len(nodes) + part_size)
            while frontier and len(nodes) < stop:
                node = frontier.pop(int(random.integers(min(len(frontier), MOST_NEIGHBOURS))))
                if node not in nodes:
                    nodes.add(node)
                    near = model.neighbours[node]
                    frontier += near if len(near) <= MOST_NEIGHBOURS else random.choice(near, MOST_NEIGHBOURS).tolist()
        return np.isin(model.owner, list(nodes))

    def search(self, candidates: Mask, work: float) -> None:
        """Solves the model over the candidates and the best answer's options, under the memory limit."""
        progress = self.progress
        assert progress.choices is not None
        mapping = restrict(progress.model, candidates | progress.model.chosen(progress.choices))
        memory, prices = mapping.model.memory.compacted(self.prices)
        with progress.within(replace(mapping, model=replace(mapping.model, memory=memory)), gap=1e-7) as part:
            part.offer(mapping.project(progress.choices))
            narrow(part, prices, (SLICE_TABLE, 4 * SLICE_TABLE), steps=6, branches=0, work=work)

    def _candidates(self) -> Mask:
        return self.progress.model.best_options(self.regrets, int(self.random.choice(CANDIDATES)))

    def _slice(self, model: Model, choices: Ints, candidates: Mask) -> tuple[Mapping, Elimination]:
        """The candidates of as many nodes as exact elimination can take, with the other nodes held at `choices`."""
        chosen = model.chosen(choices)
        fixed = cutset(model, model.counts(candidates | chosen), SLICE_TABLE, self.random, self.progress.clock)
        mapping = restrict(model, chosen | (candidates & ~fixed[model.owner]))
        # The elimination finds its own order, which may need larger tables than the cutset's did.
        return mapping, Elimination(mapping.model, 30 * SLICE_TABLE, self.progress.clock)


def _cheapest(plan: Elimination, prices: Floats) -> Ints:
    return plan.run(plan.model.priced(prices)[0]).choices()
