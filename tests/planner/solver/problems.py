"""Seeded problems, and their answers worked out without the solver."""

import itertools

import numpy as np

from planner.solver import Edge, Load, Problem


def random_problem(seed, nodes=6, options=4):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, options + 1, random.integers(1, nodes + 1))

    def costs(*shape):
        values = 10 ** random.uniform(-7, 2, shape) if seed % 2 else random.integers(0, 6, shape).astype(float)
        return np.where(random.random(shape) < 0.08 * (seed % 3), np.inf, values)

    pairs = random.integers(0, len(sizes), (random.integers(0, 3 * len(sizes)), 2)).tolist()
    edges = [Edge(first, second, costs(sizes[first], sizes[second])) for first, second in pairs]
    times, unit = random.choice([1, 4]), random.choice([1, 0.37, 1e11 + 1])
    loads = []
    for node in random.integers(0, len(sizes), 2 * len(sizes)).tolist():
        start = int(random.integers(times))
        usage = random.integers(0, 20, sizes[node]) * float(unit)
        loads.append(Load(node, usage, start, int(random.integers(start, times + 1))))
    problem = Problem([costs(size) for size in sizes], edges, loads)
    limit = peak(problem, random.integers(0, sizes)) * random.choice([0.75, 0.875, 1.0])
    return Problem(problem.costs, edges, loads, limit)


def peak(problem, choices):
    moments = {load.start for load in problem.loads}
    live = [[load for load in problem.loads if load.start <= moment < load.stop] for moment in moments]
    return max((sum(load.usage[choices[load.node]] for load in loads) for loads in live), default=0)


def cost_of(problem, choices):
    if peak(problem, choices) > problem.limit * (1 + 1e-15):
        return np.inf
    nodes = sum(costs[choice] for costs, choice in zip(problem.costs, choices, strict=True))
    return nodes + sum(edge.costs[choices[edge.first], choices[edge.second]] for edge in problem.edges)


def brute_force(problem):
    return min(cost_of(problem, choices) for choices in itertools.product(*(range(len(c)) for c in problem.costs)))


def chain(seed, nodes, options=8, skips=0.4, reach=8, times=1):
    """Like a model without repeats: a chain with skips and shared tables, in which faster options use more memory."""
    random = np.random.default_rng(seed)
    tables = [random.random((options, options)) * (1 - np.eye(options)) for _ in range(5)]
    for table in tables:
        table[table > 0.9] = np.inf
        table.flags.writeable = False
    costs = [10 ** random.uniform(-1, 0.5) * random.random(options) for _ in range(nodes)]
    pairs = [(node - 1, node) for node in range(1, nodes)]
    pairs += [(node, node - int(random.integers(2, reach))) for node in range(reach, nodes) if random.random() < skips]
    edges = [Edge(first, second, tables[random.integers(len(tables))]) for first, second in pairs]
    loads = [
        Load(
            node,
            np.floor(1e9 * random.uniform(0.5, 1, options) * (1 - cost / cost.max())),
            node % times,
            node % times + 1,
        )
        for node, cost in enumerate(costs)
    ]
    return Problem(costs, edges, loads, 0.4e9 * nodes / times)
