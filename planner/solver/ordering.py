"""The order in which nodes are eliminated, which decides the size of the tables."""

import heapq
import math
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from planner.solver.arrays import Ints, Mask
from planner.solver.model import Model
from planner.solver.progress import Clock

Weight = TypeVar("Weight", int, float)


def order(
    sizes: list[int], scopes: list[tuple[int, ...]], largest_table: int, clock: Clock
) -> list[tuple[int, list[tuple[list[int], int]]]]:
    """Takes the node with the smallest output next. Appends each bucket's output to `scopes`."""
    touching: list[set[int]] = [set() for _ in sizes]
    links: list[dict[int, int]] = [{} for _ in sizes]
    weights = [0] * len(sizes)
    # Whole-number logarithms add up the same in any order. The constant prefers few neighbours to small ones.
    logs = [round(1024 * math.log2(size)) + 256 for size in sizes]

    def count(factor: int, change: int) -> None:
        for node in scopes[factor]:
            (touching[node].add if change > 0 else touching[node].discard)(factor)
            near = links[node]
            for other in scopes[factor]:
                if other != node:
                    before = near.get(other, 0)
                    near[other] = before + change
                    if before == 0 or before + change == 0:
                        weights[node] += change * logs[other]

    for factor in range(len(scopes)):
        count(factor, 1)
    queue = sorted((weight, node) for node, weight in enumerate(weights))
    done = [False] * len(sizes)
    steps = []
    for weight, node in clock.paced(_drain(queue)):
        if done[node] or weight != weights[node]:
            continue
        done[node] = True
        groups = []
        changed: set[int] = set()
        for factors, scope in _partition(sorted(touching[node]), scopes, sizes, largest_table):
            for factor in factors:
                count(factor, -1)
            scope.discard(node)
            groups.append((factors, len(scopes)))
            scopes.append(tuple(scope))
            count(len(scopes) - 1, 1)
            changed |= scope
        for other in changed:
            heapq.heappush(queue, (weights[other], other))
        steps.append((node, groups))
    return steps


def _drain(queue: list[tuple[Weight, int]]) -> Iterator[tuple[Weight, int]]:
    while queue:
        yield heapq.heappop(queue)


def _partition(
    factors: list[int], scopes: list[tuple[int, ...]], sizes: list[int], largest_table: int
) -> list[tuple[list[int], set[int]]]:
    whole = {node for factor in factors for node in scopes[factor]}
    if len(whole) <= 2 or math.prod([sizes[node] for node in whole]) <= largest_table:
        return [(factors, whole)]
    groups: list[tuple[list[int], set[int]]] = []
    for factor in sorted(factors, key=lambda factor: -len(scopes[factor])):
        for members, scope in groups[-16:]:
            joined = scope.union(scopes[factor])
            if len(joined) == len(scope) or math.prod([sizes[node] for node in joined]) <= largest_table:
                members.append(factor)
                scope.update(joined)
                break
        else:
            groups.append(([factor], set(scopes[factor])))
    return groups


def cutset(model: Model, counts: Ints, largest_table: int, random: np.random.Generator, clock: Clock) -> Mask:
    """Random nodes to hold fixed, so that the others, with `counts` options each, can be eliminated exactly."""
    logs = np.log(counts).tolist()
    noise = random.random(len(logs)).tolist()
    links = [
        {other for other in near if logs[other]} if logs[node] else set() for node, near in enumerate(model.neighbours)
    ]
    weights = [sum([logs[other] for other in near]) for near in links]
    queue = sorted((weights[node], node) for node in range(len(logs)) if links[node])
    fixed = np.zeros(len(logs), np.bool_)
    for weight, node in clock.paced(_drain(queue)):
        if weight != weights[node] or not links[node]:
            continue
        if len(links[node]) > 1 and weight + logs[node] > math.log(largest_table):
            node = max(links[node], key=lambda other: weights[other] * noise[other] ** 2)
            fixed[node] = True
        near, links[node] = links[node], set()
        for other in near:
            links[other].remove(node)
            added = set() if fixed[node] else near - links[other] - {other}
            links[other] |= added
            weights[other] += sum([logs[new] for new in added]) - logs[node]
            heapq.heappush(queue, (weights[other], other))
    return fixed
