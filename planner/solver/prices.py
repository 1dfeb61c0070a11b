"""Prices for memory, by cutting planes.

With memory paid for instead of limited, the cheapest answer's cost is a lower bound, and a concave function of the
prices. Every answer seen so far is a plane above that function. The next prices to try maximise the least plane.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.solver.arrays import Ints
from planner.solver.model import Model
from planner.solver.problem import Floats

MOST_ROWS = 64
GROWTH = 8.0
"""Prices may rise by this factor a step, since the first planes say little about far-away prices."""


class Answer(NamedTuple):
    choices: Ints
    cost: float
    slack: Floats
    fits: bool

    @staticmethod
    def of(model: Model, choices: Ints) -> "Answer":
        slack = model.slack(choices)
        return Answer(choices, model.cost(choices), slack, bool(slack.min(initial=0) >= 0))


def next_prices(answers: Sequence[Answer], last: Floats, highest_price: float) -> tuple[Floats, float]:
    """The prices to try next, and a value that no prices' bound can exceed. Only rows that overflowed get a price."""
    costs = np.array([answer.cost for answer in answers])
    prices = np.zeros(len(last))
    slacks = np.array([answer.slack for answer in answers])
    rows = np.flatnonzero(slacks.min(axis=0) < 0)
    if len(rows) > MOST_ROWS:
        rows = np.intersect1d(rows, np.union1d(slacks.argmin(axis=1), np.argsort(-last, kind="stable")[:MOST_ROWS]))
    if not len(rows):
        return prices, float(costs.min())
    # Imported late: most small problems never get here.
    from ortools.linear_solver import pywraplp  # type: ignore[import-untyped]

    slacks = slacks[:, rows]
    cost_unit = max(abs(answers[-1].cost), abs(float(costs.min()))) or 1.0
    price_unit = cost_unit / float(np.abs(slacks).max())
    cap = max(GROWTH * highest_price, 0.1 * price_unit)
    solver = pywraplp.Solver.CreateSolver("GLOP")
    level = solver.NumVar(-np.inf, np.inf, "")
    variables = [solver.NumVar(0, cap / price_unit, "") for _ in rows]
    for cost, slack in zip((costs / cost_unit).tolist(), (slacks * (price_unit / cost_unit)).tolist(), strict=True):
        plane = solver.Constraint(-np.inf, cost)
        plane.SetCoefficient(level, 1)
        for variable, coefficient in zip(variables, slack, strict=True):
            plane.SetCoefficient(variable, coefficient)
    solver.Objective().SetCoefficient(level, 1)
    solver.Objective().SetMaximization()
    if solver.Solve() != solver.OPTIMAL:
        return last, -np.inf
    prices[rows] = [max(variable.solution_value(), 0) * price_unit for variable in variables]
    return prices, np.inf if prices.max() >= 0.999 * cap else float((costs - slacks @ prices[rows]).min())
