"""The solver: choices at least cost under a memory limit, with a lower bound. It knows no op."""

from planner.solver.problem import Budget, Edge, Load, Problem, Solution
from planner.solver.search import solve

__all__ = ["Budget", "Edge", "Load", "Problem", "Solution", "solve"]
