"""Min-sum variable elimination, planned once and run for many option costs.

It is exact while every table stays under a given size. A node whose table would be larger is split into several
copies (Dechter and Rish's mini-buckets), which gives a lower bound and a heuristic answer.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from planner.solver.arrays import Ints
from planner.solver.model import Model
from planner.solver.ordering import order
from planner.solver.problem import Floats
from planner.solver.progress import Clock


class Bucket(NamedTuple):
    """Sums some factors over `scope`, and minimises over its first node into the factor `output`."""

    scope: tuple[int, ...]
    inputs: list[tuple[int, tuple[int, ...]]]
    """Each factor, with the shape in which it broadcasts against the scope."""
    output: int


class Elimination:
    """Factors are the model's edges and then the buckets' outputs. Their axes are in order of elimination."""

    def __init__(self, model: Model, largest_table: int, clock: Clock) -> None:
        self.model, self.clock = model, clock
        sizes = model.sizes.tolist()
        scopes: list[tuple[int, ...]] = list(zip(model.first.tolist(), model.second.tolist(), strict=True))
        steps = order(sizes, scopes, largest_table, clock)
        rank = {node: position for position, (node, _) in enumerate(steps)}
        self.edges = [
            table if rank[first] < rank[second] else table.T
            for (first, second), table in zip(scopes, model.tables, strict=False)
        ]
        self.scopes = [tuple(sorted(scope, key=rank.__getitem__)) for scope in scopes]
        self.steps: list[tuple[int, list[Bucket]]] = []
        self.entries = 0
        for node, groups in clock.paced(steps):
            buckets = []
            for factors, output in groups:
                scope = (node, *self.scopes[output])
                inputs = [(f, tuple([sizes[n] if n in scopes[f] else 1 for n in scope])) for f in factors]
                inputs.sort(key=lambda item: math.prod(item[1]))
                buckets.append(Bucket(scope, inputs, output))
                self.entries += math.prod([sizes[n] for n in scope])
            self.steps.append((node, buckets))
        self.is_exact = all(len(buckets) == 1 for _, buckets in self.steps)

    def run(self, costs: Floats) -> "Sweep":
        offsets = self.model.offsets.tolist()
        factors = list(self.edges)
        shares = []
        bound = 0.0
        for node, buckets in self.clock.paced(self.steps):
            own = costs[offsets[node] : offsets[node + 1]]
            parts = [own] if len(buckets) == 1 else _matched_shares(own, buckets, factors)
            shares.append(parts)
            for bucket, part in zip(buckets, parts, strict=True):
                message = np.minimum.reduce(_total(part, bucket, factors))
                factors.append(message)
                if len(bucket.scope) == 1:
                    bound += float(message)
        return Sweep(self, costs, factors, shares, bound)


@dataclass(frozen=True)
class Sweep:
    """The messages of one elimination."""

    plan: Elimination
    costs: Floats
    factors: list[Floats]
    shares: list[list[Floats]]
    bound: float

    def choices(self) -> Ints:
        """A cheapest answer if the elimination is exact. Ties go to the lower option."""
        offsets, scopes = self.plan.model.offsets.tolist(), self.plan.scopes
        choices = [0] * len(self.plan.steps)
        for node, buckets in reversed(self.plan.steps):
            total = self.costs[offsets[node] : offsets[node + 1]]
            for bucket in buckets:
                for factor, _ in bucket.inputs:
                    index: Any = (slice(None), *[choices[other] for other in scopes[factor][1:]])
                    total = total + self.factors[factor][index]
            choices[node] = int(total.argmin())
        return np.array(choices, np.intp)

    def regrets(self, pairs: dict[int, Floats] | None = None) -> Floats:
        """For each flat option, how far at least any answer that takes it lies above `bound`, which must be finite.

        If `pairs` is given, it is filled with the same for each edge's pairs of options.
        """
        offsets, edge_count = self.plan.model.offsets.tolist(), len(self.plan.edges)
        regrets = np.zeros(len(self.costs))
        outside: dict[int, Floats] = {}
        with np.errstate(invalid="ignore"):
            for (node, buckets), parts in zip(reversed(self.plan.steps), reversed(self.shares), strict=True):
                own = regrets[offsets[node] : offsets[node + 1]]
                for bucket, part in zip(buckets, parts, strict=True):
                    rest = outside.pop(bucket.output) if len(bucket.scope) > 1 else -self.factors[bucket.output]
                    belief = _total(part, bucket, self.factors) + rest
                    smallest = belief
                    for factor, _ in bucket.inputs:
                        if factor < edge_count and pairs is None:
                            continue
                        scope = self.plan.scopes[factor]
                        axes = tuple([axis for axis, other in enumerate(bucket.scope) if other not in scope])
                        marginal = np.minimum.reduce(belief, axes)
                        smallest = marginal if marginal.size < smallest.size else smallest
                        if factor >= edge_count:
                            # Infinity less infinity is not a number, and fmin turns that back into infinity.
                            outside[factor] = np.fmin(marginal - self.factors[factor], np.inf)
                        elif pairs is not None:
                            pairs[factor] = marginal if node == self.plan.model.first[factor] else marginal.T
                    np.maximum(own, np.minimum.reduce(smallest.reshape(len(own), -1), 1), out=own)
        return regrets


def _total(own: Floats, bucket: Bucket, factors: list[Floats]) -> Floats:
    total = own.reshape((-1,) + (1,) * (len(bucket.scope) - 1))
    for factor, shape in bucket.inputs:
        total = np.add(total, factors[factor].reshape(shape), order="C")
    return total


def _matched_shares(own: Floats, buckets: list[Bucket], factors: list[Floats]) -> list[Floats]:
    """Divides a node's costs among its copies so that they agree on its best options, which tightens the bound."""
    nothing = np.zeros(len(own))
    views = [_total(nothing, bucket, factors).reshape(len(own), -1).min(axis=1) for bucket in buckets]
    mean = sum(views, own) / len(buckets)
    return [mean - np.where(view < np.inf, view, 0) for view in views]
