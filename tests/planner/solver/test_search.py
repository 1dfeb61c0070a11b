import itertools
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.plain_ilp import solve_plain_ilp
from planner.solver import Budget, Edge, Load, Problem, search, solve
from tests.planner.solver.problems import brute_force, chain, cost_of, random_problem


@pytest.fixture(params=["narrowing", "rounds"])
def either_search(request, monkeypatch):
    """Sends small problems, whose answers are known, through the search for large ones too."""
    if request.param == "rounds":
        monkeypatch.setattr(search, "MOST_NODES_TO_NARROW", 0)
        monkeypatch.setattr(search, "MOST_PRICES_TO_NARROW", -1)


def test_equals_brute_force(either_search):
    statuses = set()
    for seed in range(200):
        problem = random_problem(seed)
        best = brute_force(problem)
        solution = solve(problem)
        statuses.add(solution.status)
        assert solution.status == ("optimal" if best < np.inf else "infeasible"), seed
        assert solution.cost == pytest.approx(best, rel=1e-10, abs=0), seed
        assert solution.lower_bound <= best * (1 + 1e-14), seed
        if solution.choices is not None:
            assert cost_of(problem, solution.choices) == pytest.approx(best, rel=1e-10, abs=0), seed
    assert statuses == {"optimal", "infeasible"}


@pytest.mark.parametrize("budget", [Budget(gap=0.2), Budget(effort=0), Budget(cutoff=9.0), Budget(memory_price=0.5)])
def test_bound_and_answer_hold_under_any_budget(budget, either_search):
    for seed in range(200, 240):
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


@pytest.mark.parametrize("times", [1, 3])
def test_equals_the_plain_ilp(times, either_search):
    problem = chain(seed=times, nodes=24, options=5, times=times)
    solution = solve(problem)
    assert solution.status == "optimal"
    assert solution.cost == pytest.approx(solve_plain_ilp(problem, 60).cost, rel=1e-6)


@pytest.mark.parametrize(("times", "skips"), [(1, 0.1), (1, 0.4), (16, 0.4)])
def test_large_problem_is_within_its_gap_and_repeatable(times, skips):
    problem = chain(seed=0, nodes=1000, skips=skips, times=times)
    solution = solve(problem, Budget(gap=0.02))
    assert solution.status == "optimal"
    assert solution.memory_price > 0
    assert cost_of(problem, solution.choices) == pytest.approx(solution.cost)
    assert solution.cost <= 1.02 * solution.lower_bound
    assert solve(problem, Budget(gap=0.02, time_limit_s=1000)) == solution


@pytest.mark.parametrize("nodes", [60, 700])
def test_stopping_at_any_moment_keeps_the_best_answer(nodes):
    problem = chain(seed=1, nodes=nodes)

    def stopped_after(checks):
        calls = itertools.count()
        return solve(problem, Budget(effort=np.inf, should_stop=lambda: next(calls) >= checks))

    solutions = [stopped_after(checks) for checks in (0, 3, 12, nodes + 60, nodes + 200)]
    assert (solutions[0].status, solutions[0].interrupted) == ("unknown", True)
    assert cost_of(problem, solutions[-1].choices) == pytest.approx(solutions[-1].cost)
    assert max(solution.lower_bound for solution in solutions) <= min(solution.cost for solution in solutions)


def test_time_limit_is_reported():
    assert solve(chain(seed=1, nodes=60), Budget(time_limit_s=0)).interrupted


def test_cutoff_ends_the_search_without_an_answer():
    solution = solve(chain(seed=1, nodes=60), Budget(cutoff=1e-3))
    assert (solution.status, solution.choices, solution.interrupted) == ("unknown", None, False)
    assert solution.lower_bound >= 1e-3


@pytest.mark.parametrize("nodes", [40, 200])
def test_memory_that_only_edges_rule_out_is_proven_infeasible(nodes, either_search):
    unequal = np.array([[np.inf, 0, 0], [0, 0, 0], [0, 0, 0]])
    edges = [Edge(node - 1, node, unequal) for node in range(1, nodes)]
    loads = [Load(node, np.array([1e9, 2e9, 3e9]), 0, 1) for node in range(nodes)]
    problem = Problem([np.array([3.0, 2.0, 1.0])] * nodes, edges, loads, 1.45e9 * nodes)
    assert solve(problem, Budget(effort=0)).status == "infeasible"
    assert solve(replace(problem, limit=1.5e9 * nodes), Budget(gap=0.01)).cost == 2.5 * nodes


def test_one_byte_decides(either_search):
    loads = [Load(node, np.array([5e12, 0]), 0, 1) for node in range(2)]
    problem = Problem([np.array([0.0, 1.0]), np.array([0.0, 2.0])], [], loads, 1e13)
    assert solve(problem).choices == (0, 0)
    assert solve(replace(problem, limit=1e13 - 1)).choices == (1, 0)


def test_ties_go_to_the_lower_option(either_search):
    edges = [Edge(node, (node + 1) % 5, np.zeros((3, 3))) for node in range(5)]
    assert solve(Problem([np.array([2.0, 1.0, 1.0])] * 5, edges)).choices == (1,) * 5


def test_no_nodes_and_no_options():
    assert solve(Problem([], [])).choices == ()
    assert solve(Problem([np.zeros(0)], [])).status == "infeasible"


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        (Problem([np.array([np.nan])], []), "not a number"),
        (Problem([np.zeros(2), np.zeros(3)], [Edge(0, 1, np.zeros((3, 2)))]), r"edge \(0, 1\)"),
        (Problem([np.zeros(2)], [], [Load(0, np.zeros(3), 0, 1)], 1), "one usage for each option"),
        (Problem([np.zeros(1)], [], [Load(0, -np.ones(1), 0, 1)], 1), "negative"),
    ],
)
def test_malformed_problems_are_refused(problem, message):
    with pytest.raises(ValueError, match=message):
        solve(problem)
