"""The baseline: a problem as one plain ILP on OR-Tools, with no folding and no reductions of ours."""

import time

import numpy as np
from ortools.linear_solver import pywraplp

from planner.solver import Problem, Solution

LARGEST_COEFFICIENT = 1e6
"""Costs and usages are scaled to this, since the solver's tolerances are absolute."""


def solve_plain_ilp(problem: Problem, time_limit_s: float, gap: float = 0.0) -> Solution:
    """A binary variable for each option, and a variable for each allowed pair. The limit includes building them."""
    deadline = time.monotonic() + time_limit_s
    out_of_time = Solution("unknown", None, np.inf, -np.inf, interrupted=True)
    solver = pywraplp.Solver.CreateSolver("SCIP")
    objective = solver.Objective()
    tables = {id(table): table for table in [*problem.costs, *(edge.costs for edge in problem.edges)]}
    largest = max((np.abs(table[table < np.inf]).max(initial=0) for table in tables.values()), default=0)
    cost_unit = float(largest) / LARGEST_COEFFICIENT or 1.0

    options = [[solver.IntVar(0, int(cost < np.inf), "") for cost in costs] for costs in problem.costs]
    for variables, costs in zip(options, problem.costs, strict=True):
        exactly_one = solver.Constraint(1, 1)
        for variable, cost in zip(variables, costs.tolist(), strict=True):
            exactly_one.SetCoefficient(variable, 1)
            objective.SetCoefficient(variable, cost / cost_unit if cost < np.inf else 0)

    for first, second, costs in problem.edges:
        if time.monotonic() > deadline:
            return out_of_time
        rows, columns = ([solver.Constraint(0, 0) for _ in options[node]] for node in (first, second))
        for constraint, variable in zip(rows + columns, options[first] + options[second], strict=True):
            constraint.SetCoefficient(variable, -1)
        for row, column in np.argwhere(costs < np.inf).tolist():
            pair = solver.NumVar(0, 1, "")
            rows[row].SetCoefficient(pair, 1)
            columns[column].SetCoefficient(pair, 1)
            objective.SetCoefficient(pair, float(costs[row, column]) / cost_unit)

    usage_unit = problem.limit / LARGEST_COEFFICIENT or 1.0
    for moment in sorted({load.start for load in problem.loads} if problem.limit < np.inf else ()):
        if time.monotonic() > deadline:
            return out_of_time
        fits = solver.Constraint(-np.inf, problem.limit / usage_unit)
        for load in problem.loads:
            if load.start <= moment < load.stop:
                for variable, usage in zip(options[load.node], load.usage.tolist(), strict=True):
                    fits.SetCoefficient(variable, fits.GetCoefficient(variable) + usage / usage_unit)

    parameters = pywraplp.MPSolverParameters()
    parameters.SetDoubleParam(parameters.RELATIVE_MIP_GAP, gap)
    solver.SetTimeLimit(max(int(1000 * (deadline - time.monotonic())), 1))
    status = solver.Solve(parameters)
    if status == solver.INFEASIBLE:
        return Solution("infeasible", None, np.inf, np.inf)
    if status not in (solver.OPTIMAL, solver.FEASIBLE):
        return out_of_time
    choices = tuple(int(np.argmax([variable.solution_value() for variable in variables])) for variables in options)
    cost, bound = objective.Value() * cost_unit, objective.BestBound() * cost_unit
    is_optimal = status == solver.OPTIMAL
    return Solution("optimal" if is_optimal else "feasible", choices, cost, bound, interrupted=not is_optimal)
