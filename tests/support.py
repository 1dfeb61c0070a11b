"""Builds graphs and arbitrary legal plans for tests."""

import math
from collections import Counter

import numpy as np

from planner.assembly import assemble
from planner.layouts.mesh import Mesh
from planner.plan import Search
from planner.planning import prepare
from planner.request import Request
from planner.search.attempt import Attempt, Effort
from planner.search.space import Axes, Configuration
from planner.solver import Budget, Edge, Problem, solve


def graph_of(inputs, parameters, ops, outputs=None):
    """Tensors are `name: shape` or `name: dict`; ops are `(name, op, inputs)` or `(name, op, inputs, attrs)`."""

    def tensors(given):
        return [{"name": name, **(spec if isinstance(spec, dict) else {"shape": spec})} for name, spec in given.items()]

    listed = [dict(zip(("name", "op", "inputs", "attrs"), op, strict=False)) for op in ops]
    return {
        "inputs": tensors(inputs),
        "parameters": tensors(parameters),
        "ops": listed,
        "outputs": outputs or [ops[-1][0]],
    }


def cluster_of(devices, device="h100-sxm", **overrides):
    per_node = math.gcd(devices, 8) if devices > 8 else devices
    return {"device": device, "nodes": devices // per_node, "devices_per_node": per_node, **overrides}


def collective_counts(plan, phase=None):
    return Counter(each.kind for each in plan.collectives if phase in (None, each.phase))


def random_plan(graph, mesh, seed, *, pipeline_ranks=1, virtual_stages=1, micro_batches=1, **fields):
    """A legal plan on a mesh such as (2, 3), with every strategy, ZeRO level and recomputation drawn at random."""
    cluster = cluster_of(math.prod(mesh) * pipeline_ranks)
    request = Request.model_validate({"graph": graph, "cluster": cluster, **fields})
    context = prepare(request, request.graph)
    assert micro_batches == 1 or context.analysis.batching.obstacle is None, context.analysis.batching.obstacle
    axes = Axes(Mesh(tuple(mesh)), ("free",) * len(mesh))
    configuration = Configuration(axes, pipeline_ranks, virtual_stages, micro_batches)
    attempt = Attempt(context, configuration, request.recipe, Effort(), 0.0)
    problem, random = attempt.model.problem(math.inf), np.random.default_rng(seed)
    costs = [np.where(np.isinf(each), np.inf, random.random(len(each))) for each in problem.costs]
    edges = [Edge(first, second, np.where(np.isinf(table), np.inf, 0.0)) for first, second, table in problem.edges]
    outcome = attempt.lowered(solve(Problem(costs, edges), Budget(effort=0)).choices, 0.0)
    search = Search(
        status="feasible",
        gap=1.0,
        space="random",
        objective_s=0,
        lower_bound_s=0,
        time_limit_reached=False,
        problems_solved=1,
    )
    return assemble(request.graph, context.analysis, outcome.decisions, outcome.priced, search, [])
