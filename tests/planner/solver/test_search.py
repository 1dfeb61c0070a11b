import itertools

import numpy as np
import pytest

from planner.solver import Budget, Edge, Load, Problem, solve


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
    live = [[load for load in problem.loads if load.start <= other.start < load.stop] for other in problem.loads]
    return max((sum(load.usage[choices[load.node]] for load in loads) for loads in live), default=0)


def cost_of(problem, choices):
    if peak(problem, choices) > problem.limit * (1 + 1e-15):
        return np.inf
    nodes = sum(costs[choice] for costs, choice in zip(problem.costs, choices, strict=True))
    return nodes + sum(edge.costs[choices[edge.first], choices[edge.second]] for edge in problem.edges)


def brute_force(problem):
    return min(cost_of(problem, choices) for choices in itertools.product(*(range(len(c)) for c in problem.costs)))


@pytest.mark.parametrize("first_seed", range(0, 600, 100))
def test_equals_brute_force(first_seed):
    for seed in range(first_seed, first_seed + 100):
        problem = random_problem(seed)
        best = brute_force(problem)
        solution = solve(problem)
        assert solution.status == ("optimal" if best < np.inf else "infeasible"), seed
        assert solution.cost == pytest.approx(best, rel=1e-10, abs=0), seed
        assert solution.lower_bound <= best * (1 + 1e-14), seed
        if solution.choices is not None:
            assert cost_of(problem, solution.choices) == pytest.approx(best, rel=1e-10, abs=0), seed


@pytest.mark.parametrize("budget", [Budget(gap=0.2), Budget(effort=0), Budget(cutoff=9.0), Budget(memory_price=0.5)])
def test_bound_and_answer_hold_under_any_budget(budget):
    for seed in range(100):
        problem = random_problem(seed)
        best = brute_force(problem)
        solution = solve(problem, budget)
        assert solution.lower_bound <= best * (1 + 1e-14), seed
        if solution.choices is None:
            assert solution.lower_bound >= budget.cutoff, seed
        else:
            assert cost_of(problem, solution.choices) == pytest.approx(solution.cost), seed
        if solution.status == "optimal":
            assert solution.cost <= solution.lower_bound * (1 + budget.gap + 1e-10), seed
