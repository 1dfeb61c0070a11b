"""The numeric boundary in front of the solver.

Choose one option `x[i]` for every node to minimise

    sum(costs[i][x[i]] for each node) + sum(edge.costs[x[edge.first], x[edge.second]] for each edge)

so that, at every time, the loads that are live sum to at most `limit`. An infinite cost forbids an option or a pair.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Edge(NamedTuple):
    """Costs of pairs of options. Pairs of nodes may repeat, and edges may share one table."""

    first: int
    second: int
    costs: Floats


class Load(NamedTuple):
    """Memory that a node uses, per option, during the times `[start, stop)`. A node may have several loads."""

    node: int
    usage: Floats
    start: int
    stop: int


@dataclass(frozen=True)
class Problem:
    costs: Sequence[Floats]
    edges: Sequence[Edge]
    loads: Sequence[Load] = ()
    limit: float = np.inf


@dataclass(frozen=True)
class Budget:
    """When to stop. Without `time_limit_s` or `should_stop`, only counted work decides, so answers are repeatable."""

    gap: float = 0.0
    """Stop once `cost <= lower_bound * (1 + gap)`."""
    cutoff: float = np.inf
    """Stop once the lower bound reaches this: the caller already has an answer that good."""
    effort: float = 1.0
    """Scales the counted work that is spent on closing the gap. 0 gives the bound and a first answer only."""
    time_limit_s: float | None = None
    should_stop: Callable[[], bool] | None = None
    memory_price: float = 0.0
    """A guess at the price of memory, in cost per unit of usage, from a similar problem."""


@dataclass(frozen=True)
class Solution:
    status: Literal["optimal", "feasible", "infeasible", "unknown"]
    """`optimal` is within the budget's gap. `unknown` has no answer and no proof, as after reaching the cutoff."""
    choices: tuple[int, ...] | None
    cost: float
    lower_bound: float
    memory_price: float = 0.0
    interrupted: bool = False
    """The clock or `should_stop` ended the search, so the answer may differ from run to run."""
