"""A problem as flat arrays, so that every pass over it is a few NumPy calls."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from planner.solver.arrays import Ints, Mask, minima, offsets_of, spread, sums
from planner.solver.memory import Memory
from planner.solver.problem import Floats, Problem


@dataclass(frozen=True)
class Model:
    """Option `k` of node `i` is the flat option `offsets[i] + k`.

    Edge `e` joins two different nodes, and its row-major table starts at `pool[table[e]]`. Edges may share a table.
    """

    offsets: Ints
    costs: Floats
    first: Ints
    second: Ints
    table: Ints
    pool: Floats
    memory: Memory
    constant: float = 0.0

    @staticmethod
    def build(problem: Problem) -> "Model":
        sizes = [len(costs) for costs in problem.costs]
        offsets = offsets_of(np.array(sizes, np.intp))
        costs = np.concatenate([np.zeros(0), *problem.costs], dtype=np.float64)
        starts: dict[int, int] = {}
        tables, edges, pool_size = [np.zeros(0)], [], 0
        for first, second, table in problem.edges:
            if table.shape != (sizes[first], sizes[second]):
                raise ValueError(f"The table of edge ({first}, {second}) does not match the options of its nodes.")
            if first == second:
                costs[offsets[first] : offsets[first + 1]] += table.diagonal()
                continue
            if id(table) not in starts:
                starts[id(table)] = pool_size
                tables.append(table.ravel())
                pool_size += table.size
            edges.append((first, second, starts[id(table)]))
        pool = np.concatenate(tables, dtype=np.float64)
        if not (costs.min(initial=0) > -np.inf and pool.min(initial=0) > -np.inf):
            raise ValueError("A cost is minus infinity or not a number.")
        firsts, seconds, table_starts = np.array(edges, np.intp).reshape(-1, 3).T
        memory = Memory.build(problem.loads, problem.limit, offsets)
        return Model(offsets, costs, firsts, seconds, table_starts, pool, memory)

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def owner(self) -> Ints:
        """The node of each flat option."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    @cached_property
    def tables(self) -> list[Floats]:
        """Each edge's table, as a view of the pool."""
        shapes = zip(
            self.table.tolist(), self.sizes[self.first].tolist(), self.sizes[self.second].tolist(), strict=True
        )
        return [self.pool[start : start + rows * columns].reshape(rows, columns) for start, rows, columns in shapes]

    @cached_property
    def neighbours(self) -> list[list[int]]:
        neighbours: list[list[int]] = [[] for _ in range(len(self.sizes))]
        for first, second in zip(self.first.tolist(), self.second.tolist(), strict=True):
            neighbours[first].append(second)
            neighbours[second].append(first)
        return neighbours

    @cached_property
    def hard_edges(self) -> list[int]:
        """The edges that forbid some pair."""
        starts, table = np.unique(self.table, return_inverse=True)
        edges: list[int] = np.flatnonzero(np.maximum.reduceat(self.pool, starts)[table] == np.inf).tolist()
        return edges

    @cached_property
    def ceiling(self) -> float:
        """More than any allowed answer costs, so a bound that reaches it proves that there is none."""
        largest_node = np.abs(self.costs[self.costs < np.inf]).max(initial=0)
        largest_edge = np.abs(self.pool[self.pool < np.inf]).max(initial=0)
        return float(2 * (abs(self.constant) + largest_node * len(self.sizes) + largest_edge * len(self.first)) + 1)

    def chosen(self, choices: Ints) -> Mask:
        mask = np.zeros(len(self.costs), np.bool_)
        mask[self.offsets[:-1] + choices] = True
        return mask

    def edge_costs(self, choices: Ints) -> Floats:
        return self.pool[self.table + choices[self.first] * self.sizes[self.second] + choices[self.second]]

    def cost(self, choices: Ints) -> float:
        return float(self.constant + self.costs[self.offsets[:-1] + choices].sum() + self.edge_costs(choices).sum())

    def slack(self, choices: Ints) -> Floats:
        return self.memory.slack(choices)

    def priced(self, prices: Floats) -> tuple[Floats, float]:
        """Option costs and constant of the relaxation in which memory is paid for instead of limited."""
        costs = self.costs + self.memory.charges(prices)
        return costs, self.constant - float(prices @ self.memory.room)

    def local_costs(self, choices: Ints) -> Floats:
        """What each flat option costs, edges included, while all other nodes keep their choices."""
        columns = self.sizes[self.second]
        edge, row = spread(self.sizes[self.first])
        values = self.pool[(self.table + choices[self.second])[edge] + row * columns[edge]]
        costs = self.costs + sums(self.offsets[self.first][edge] + row, values, len(self.costs))
        edge, column = spread(columns)
        values = self.pool[(self.table + choices[self.first] * columns)[edge] + column]
        return costs + sums(self.offsets[self.second][edge] + column, values, len(self.costs))

    def excess(self, values: Floats) -> Floats:
        """How far each flat option's value lies above the least of its node, which must be finite."""
        return values - minima(values, self.offsets)[self.owner]

    def best_options(self, values: Floats, count: int) -> Mask:
        """Marks the `count` options of least value in each node."""
        mask = np.zeros(len(values), np.bool_)
        mask[np.lexsort((values, self.owner))[np.arange(len(values)) - self.offsets[self.owner] < count]] = True
        return mask

    def counts(self, keep: Mask) -> Ints:
        """How many of each node's options are marked."""
        return np.bincount(self.owner[keep], minlength=len(self.sizes))

    def pairs(self, keep: Mask) -> int:
        """How many table entries stay if only the marked options do."""
        counts = self.counts(keep)
        counts[counts == 1] = 0
        return int(counts[self.first] @ counts[self.second])
