"""Prices for memory, by cutting planes.

With memory paid for instead of limited, the cheapest answer's cost is a lower bound, and a concave function of the
prices. Every answer seen so far is a plane above that function. The next prices to try maximise the least plane.
"""

import numpy as np

from planner.solver.problem import Floats

GROWTH = 8.0
"""Prices may rise by this factor a step, since the first planes say little about far-away prices."""


class Planes:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self.slacks: list[Floats] = []
        self.rows: list[int] = []
        self.cap = 0.0

    def add(self, cost: float, slack: Floats) -> None:
        self.costs.append(cost)
        self.slacks.append(slack)
        if len(slack) and slack.min() < 0 and int(slack.argmin()) not in self.rows:
            self.rows.append(int(slack.argmin()))

    def least(self, prices: Floats) -> float:
        return float((np.array(self.costs) - np.array(self.slacks) @ prices).min())

    def best_prices(self, last: Floats) -> tuple[Floats, float]:
        """The prices to try next, and a value that no prices' bound can exceed."""
        # Imported late: most small problems never get here.
        from ortools.linear_solver import pywraplp  # type: ignore[import-untyped]

        self.rows += [row for row in np.flatnonzero(last).tolist() if row not in self.rows]
        prices = np.zeros(len(last))
        if not self.rows:
            return prices, min(self.costs)
        slacks = np.array(self.slacks)[:, self.rows]
        cost_unit = max(abs(self.costs[-1]), abs(min(self.costs))) or 1.0
        usage_unit = float(np.abs(slacks).max()) or 1.0
        self.cap = max(self.cap, GROWTH * float(last.max()) or cost_unit / usage_unit)

        solver = pywraplp.Solver.CreateSolver("GLOP")
        level = solver.NumVar(-np.inf, np.inf, "")
        variables = [solver.NumVar(0, self.cap * usage_unit / cost_unit, "") for _ in self.rows]
        for cost, slack in zip(self.costs, (slacks / usage_unit).tolist(), strict=True):
            plane = solver.Constraint(-np.inf, cost / cost_unit)
            plane.SetCoefficient(level, 1)
            for variable, coefficient in zip(variables, slack, strict=True):
                plane.SetCoefficient(variable, coefficient)
        solver.Objective().SetCoefficient(level, 1)
        solver.Objective().SetMaximization()
        if solver.Solve() != solver.OPTIMAL:
            return last, -np.inf
        prices[self.rows] = [max(variable.solution_value(), 0) * cost_unit / usage_unit for variable in variables]
        return prices, np.inf if prices.max() >= self.cap * 0.999 else self.least(prices)
