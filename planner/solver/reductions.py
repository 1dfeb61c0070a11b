"""Exact reductions: they keep at least one cheapest answer."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.mapping import Mapping, compose, remap, restrict
from planner.solver.model import Model
from planner.solver.problem import Floats
from planner.solver.progress import Clock

ROUNDS = 3
LARGEST_COMPARISON = 2_000_000
"""Comparing all options of a node over one edge takes options x options x the neighbour's options."""


def reduce(model: Model, clock: Clock) -> Mapping | None:
    """A smaller model in which every option has a partner on every edge, or None if there is no answer."""
    mapping: Mapping | None = None
    for step in range(ROUNDS + 1):
        clock.check()
        alive = model.costs < np.inf
        if step == ROUNDS - 1:
            alive &= undominated(model, clock)
        keep = possible(model, alive)
        if keep is None:
            return None
        if mapping is None or not keep.all():
            mapping = compose(mapping, restrict(model, keep))
        clock.check()
        # Contracting can leave options without a partner, so the last round only drops those.
        if step < ROUNDS and (contracted := contract(mapping.model)):
            mapping = compose(mapping, contracted)
        memory, _ = mapping.model.memory.compacted(np.zeros(len(mapping.model.memory.room)))
        model = replace(mapping.model, memory=memory)
        mapping = replace(mapping, model=model)
    return mapping if model.constant < np.inf and model.memory.room.min(initial=0) >= 0 else None


def possible(model: Model, alive: Mask) -> Mask | None:
    """Drops options that cannot fit or have no partner on some edge. None if some node loses them all."""
    for step in range(ROUNDS):
        alive = _supported(model, alive)
        if not model.counts(alive).all():
            return None
        too_large = model.memory.too_large(alive) & alive
        if not too_large.any() or step == ROUNDS - 1:
            break
        alive = alive & ~too_large
    return alive


def _supported(model: Model, alive: Mask) -> Mask:
    """Arc consistency. A node's live options are one integer, a byte per option, so that equal cases are done once."""
    if not model.hard_edges:
        return alive
    sizes, starts, raw = model.sizes.tolist(), model.table.tolist(), alive.tobytes()
    domains = [int.from_bytes(raw[start:stop]) for start, stop in pairwise(model.offsets.tolist())]
    arcs: dict[int, list[tuple[int, int, bool]]] = {}
    ends = model.first[model.hard_edges].tolist(), model.second[model.hard_edges].tolist()
    for edge, first, second in zip(model.hard_edges, *ends, strict=True):
        arcs.setdefault(first, []).append((second, edge, True))
        arcs.setdefault(second, []).append((first, edge, False))
    partners: dict[tuple[int, bool, int], int] = {}
    pending = dict.fromkeys(arcs)
    while pending:
        node, _ = pending.popitem()
        for other, edge, is_first in arcs[node]:
            key = (starts[edge], is_first, domains[node])
            if key not in partners:
                table = model.tables[edge] if is_first else model.tables[edge].T
                rows = np.frombuffer(domains[node].to_bytes(sizes[node]), np.bool_)
                partners[key] = int.from_bytes((table[rows] < np.inf).any(axis=0).tobytes())
            if domains[other] & ~partners[key]:
                domains[other] &= partners[key]
                pending[other] = None
    return np.frombuffer(b"".join(map(int.to_bytes, domains, sizes)), np.bool_)


def contract(model: Model) -> Mapping | None:
    """Merges each node into a neighbour whose every option allows it just one. None if there is no such node."""
    followers: dict[int, list[tuple[int, Ints]]] = {}
    forced: dict[int, list[Ints | None]] = {}
    starts = model.table.tolist()
    ends = model.first[model.hard_edges].tolist(), model.second[model.hard_edges].tolist()
    for edge, first, second in zip(model.hard_edges, *ends, strict=True):
        if starts[edge] not in forced:
            allowed = model.tables[edge] < np.inf
            forced[starts[edge]] = [allowed.argmax(k) if allowed.sum(k).max() <= 1 else None for k in (1, 0)]
        for node, other, function in zip((first, second), (second, first), forced[starts[edge]], strict=True):
            if function is not None:
                followers.setdefault(node, []).append((other, function))
    if not followers:
        return None

    leader = [-1] * len(model.sizes)
    positions = [np.arange(size) for size in model.sizes.tolist()]
    roots: list[int] = []
    for root in np.argsort(-model.sizes, kind="stable").tolist():
        if leader[root] >= 0:
            continue
        leader[root] = len(roots)
        roots.append(root)
        stack = [root]
        while stack:
            node = stack.pop()
            for other, function in followers.get(node, ()):
                if leader[other] < 0:
                    leader[other], positions[other] = leader[root], function[positions[node]]
                    stack.append(other)
    flat = np.concatenate([np.zeros(0, np.intp), *positions])
    return remap(model, np.array(leader, np.intp), model.sizes[roots], flat)


def undominated(model: Model, clock: Clock) -> Mask:
    """Drops an option if another uses no more memory and costs no more, whatever the neighbours take."""
    sides: list[list[tuple[int, bool, int]]] = [[] for _ in range(len(model.sizes))]
    edges = zip(model.table.tolist(), model.first.tolist(), model.second.tolist(), strict=True)
    for edge, (start, first, second) in enumerate(edges):
        sides[first].append((start, True, edge))
        sides[second].append((start, False, edge))
    memory = model.memory
    usage_starts = memory.starts[np.searchsorted(memory.node, np.arange(len(model.sizes) + 1))].tolist()
    keep = np.ones(len(model.costs), np.bool_)
    known: dict[object, Mask] = {}
    for node, (start, stop) in enumerate(pairwise(model.offsets.tolist())):
        costs = model.costs[start:stop]
        usage = memory.usage[usage_starts[node] : usage_starts[node + 1]].reshape(-1, stop - start)
        key = (costs.tobytes(), usage.tobytes(), *sorted([side[:2] for side in sides[node]]))
        if key not in known:
            clock.check()
            tables = [model.tables[edge] if is_first else model.tables[edge].T for _, is_first, edge in sides[node]]
            known[key] = _undominated_options(costs, usage, tables)
        keep[start:stop] = known[key]
    return keep


def _undominated_options(costs: Floats, usage: Floats, tables: list[Floats]) -> Mask:
    keep = np.ones(len(costs), np.bool_)
    if len(costs) * max([usage.size, len(costs), *[table.size for table in tables]]) > LARGEST_COMPARISON:
        return keep
    with np.errstate(invalid="ignore"):
        # Few options survive the first test, in which each neighbour takes the partner that suits the rival best.
        loss = costs[:, None] - costs
        for table in tables:
            against = table.take(table.argmin(axis=1), axis=1)
            loss += against - against.diagonal()
        better, worse = np.nonzero((loss <= 0) & (usage[:, :, None] <= usage[:, None, :]).all(axis=0) & ~np.diag(keep))
        if not len(better):
            return keep
        loss = costs[better] - costs[worse]
        for table in tables:
            # A partner that both options forbid gives no number, which fmax skips.
            loss += np.fmax.reduce(table[better] - table[worse], axis=1)
    dominates = np.zeros((len(costs), len(costs)), np.bool_)
    dominates[better, worse] = loss <= 0
    for option in reversed(np.flatnonzero(dominates.any(axis=0)).tolist()):
        keep[option] = not (dominates[:, option] & keep).any()
    return keep
