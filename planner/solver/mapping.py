"""Smaller models, made by dropping options or by letting one node's choice decide another's."""

from dataclasses import dataclass

import numpy as np

from planner.solver.arrays import Ints, Mask, first_minima, offsets_of, ranges, spread, sums
from planner.solver.memory import Memory
from planner.solver.model import Model
from planner.solver.problem import Floats

FIXED = -1


@dataclass(frozen=True)
class Mapping:
    """Old node `i` takes the option `positions[starts[i] + k]` when the new node `leader[i]` takes option `k`.

    A node whose leader is `FIXED` has one position.
    """

    model: Model
    leader: Ints
    starts: Ints
    positions: Ints

    def lift(self, choices: Ints) -> Ints:
        entries: Ints = self.starts[:-1] + np.append(choices, 0)[self.leader]
        return self.positions[entries]

    def project(self, choices: Ints) -> Ints:
        """The inverse of `lift` after `restrict`, for choices that were kept."""
        mismatches = self.positions != np.repeat(choices, np.diff(self.starts))
        return first_minima(mismatches.astype(np.float64), self.starts).compress(self.leader != FIXED)


def restrict(model: Model, keep: Mask) -> Mapping:
    """Keeps the marked flat options, at least one for each node. Nodes that are left with one are folded away."""
    kept = np.flatnonzero(keep)
    counts = model.counts(keep)
    leader = np.where(counts > 1, np.cumsum(counts > 1) - 1, FIXED)
    return remap(model, leader, counts[counts > 1], kept - model.offsets[model.owner[kept]])


def remap(model: Model, leader: Ints, sizes: Ints, positions: Ints) -> Mapping:
    """Builds the model whose nodes have `sizes` options. It has at most one edge for a pair, with `first < second`."""
    # Fixed nodes follow one extra node at the end, with one option, whose cost becomes the constant.
    all_sizes = np.append(sizes, 1)
    offsets = offsets_of(sizes)
    starts = offsets_of(all_sizes[leader])
    node, option = spread(all_sizes[leader])
    count = int(offsets[-1]) + 1
    costs = sums(offsets[leader][node] + option, model.costs[model.offsets[node] + positions], count)

    ends = leader[model.first], leader[model.second]
    stays = (ends[0] != ends[1]) & (np.minimum(*ends) != FIXED)
    folded = np.flatnonzero(~stays)
    into = np.maximum(*ends)[folded]
    run, option = spread(all_sizes[into])
    edge = folded[run]
    row = positions[starts[model.first[edge]] + option * (ends[0][edge] != FIXED)]
    column = positions[starts[model.second[edge]] + option * (ends[1][edge] != FIXED)]
    values = model.pool[model.table[edge] + row * model.sizes[model.second[edge]] + column]
    costs += sums(offsets[into][run] + option, values, count)

    old = model.memory
    moves = leader[old.node] != FIXED
    room = old.room - old.profile(np.where(moves, 0, old.taken(positions[starts[:-1]])))
    node = old.node[moves]
    widths = sizes[leader[node]]
    usage = old.usage[np.repeat(old.starts[:-1][moves], widths) + positions[ranges(starts[node], widths)]]
    memory = Memory(offsets, leader[node], old.first[moves], old.stop[moves], usage, room).normalised()

    first, second, table, pool = _edges(model, np.flatnonzero(stays), leader, starts, positions)
    smaller = Model(offsets, costs[:-1], first, second, table, pool, memory, model.constant + float(costs[-1]))
    return Mapping(smaller, leader, starts, positions)


def _edges(model: Model, edges: Ints, leader: Ints, starts: Ints, positions: Ints) -> tuple[Ints, Ints, Ints, Floats]:
    """Cuts and sums tables. Edges that shared a table, and were cut alike, still share one."""
    nodes = np.unique(np.concatenate([model.first[edges], model.second[edges]]))
    bounds = zip(nodes.tolist(), starts[nodes].tolist(), starts[nodes + 1].tolist(), strict=True)
    picks = {node: positions[start:stop] for node, start, stop in bounds}
    names = {node: pick.tobytes() for node, pick in picks.items()}
    leaders = leader.tolist()
    parallel: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
    for item in zip(edges.tolist(), model.first[edges].tolist(), model.second[edges].tolist(), strict=True):
        first, second = leaders[item[1]], leaders[item[2]]
        parallel.setdefault((first, second) if first < second else (second, first), []).append(item)

    old_starts = model.table.tolist()
    known: dict[tuple[tuple[int, bytes, bytes, bool], ...], int] = {}
    tables, rows, size = [np.zeros(0)], [], 0
    for pair, members in parallel.items():
        key = tuple([(old_starts[edge], names[a], names[b], leaders[a] == pair[0]) for edge, a, b in members])
        if key not in known:
            parts = [model.tables[edge].take(picks[a], 0).take(picks[b], 1) for edge, a, b in members]
            parts = [part if is_upright else part.T for part, (*_, is_upright) in zip(parts, key, strict=True)]
            tables.append(sum(parts[1:], parts[0]).ravel())
            known[key] = size
            size += len(tables[-1])
        rows.append((*pair, known[key]))
    firsts, seconds, table = np.array(rows, np.intp).reshape(-1, 3).T
    return firsts, seconds, table, np.concatenate(tables)


def compose(outer: Mapping | None, inner: Mapping) -> Mapping:
    """One mapping from the model that `outer` came from to the model of `inner`."""
    if outer is None:
        return inner
    leader = np.append(inner.leader, FIXED)[outer.leader]
    widths = np.append(inner.model.sizes, 1)[leader]
    middle = np.append(inner.positions, 0)[ranges(inner.starts[outer.leader], widths)]
    positions = outer.positions[np.repeat(outer.starts[:-1], widths) + middle]
    return Mapping(inner.model, leader, offsets_of(widths), positions)
