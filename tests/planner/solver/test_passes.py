"""Each pass, against enumeration of every answer."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from planner.solver import Budget, Edge, Load, Problem
from planner.solver.elimination import Elimination
from planner.solver.model import Model
from planner.solver.progress import Clock
from planner.solver.reductions import reduce
from tests.planner.solver.problems import brute_force, cost_of, random_problem

CLOCK = Clock(Budget())


def answers(model):
    return [np.array(choices, np.intp) for choices in itertools.product(*map(range, model.sizes))]


@pytest.mark.parametrize("largest_table", [1, 10**6])
def test_regrets_bound_the_answers_that_take_each_option(largest_table):
    for seed in range(60):
        model = Model.build(random_problem(seed))
        cheapest = np.full(len(model.costs), np.inf)
        for choices in answers(model):
            np.minimum.at(cheapest, model.offsets[:-1] + choices, model.cost(choices))
        plan = Elimination(model, largest_table, CLOCK)
        sweep = plan.run(model.costs)
        assert sweep.bound <= cheapest.min() + 1e-9, seed
        if sweep.bound < np.inf:
            bounds = sweep.bound + sweep.regrets()
            assert (bounds <= cheapest + 1e-9).all(), seed
            assert not plan.is_exact or bounds == pytest.approx(cheapest), seed


def test_reductions_keep_a_cheapest_answer_and_every_cost():
    for seed in range(150):
        problem = random_problem(seed)
        random = np.random.default_rng(seed)
        for _, _, table in problem.edges[::3]:
            table[np.arange(table.shape[1]) != random.integers(table.shape[1], size=(len(table), 1))] = np.inf
        mapping = reduce(Model.build(problem), CLOCK)
        costs = [np.inf]
        for choices in answers(mapping.model) if mapping else ():
            costs.append(mapping.model.cost(choices) if (mapping.model.slack(choices) >= 0).all() else np.inf)
            assert costs[-1] == pytest.approx(cost_of(problem, mapping.lift(choices))), seed
        assert min(costs) == pytest.approx(brute_force(problem)), seed


def test_forced_pairs_and_dominance_decide_a_chain():
    equal = np.where(np.eye(3), 0, np.inf)
    loads = [Load(node, np.array([3.0, 2.0, 1.0]), 0, 1) for node in range(50)]
    problem = Problem([np.arange(3.0)] * 50, [Edge(node - 1, node, equal) for node in range(1, 50)], loads, 120)
    assert reduce(Model.build(problem), CLOCK).lift(np.zeros(0, np.intp)).tolist() == [1] * 50


def test_compacted_rows_allow_the_same_answers():
    dropped = 0
    for seed in range(100):
        random = np.random.default_rng(seed)
        spans = np.sort(random.integers(0, 12, (12, 2))).tolist()
        loads = [Load(index % 4, random.integers(0, 9, 2) * 1.0, *span) for index, span in enumerate(spans)]
        model = Model.build(Problem([np.zeros(2)] * 4, [], loads, float(random.integers(15, 35))))
        compact = replace(model, memory=model.memory.compacted(np.zeros(len(model.memory.room)))[0])
        dropped += len(model.memory.room) - len(compact.memory.room)
        for choices in answers(model):
            assert (model.slack(choices) >= 0).all() == (compact.slack(choices) >= 0).all(), seed
    assert dropped > 100
