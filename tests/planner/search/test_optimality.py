"""What the search finds when it is left alone."""

import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import shardwright
from benchmarks.graphs import captured
from planner.layouts.layout import Layout
from planner.layouts.links import links_of
from planner.layouts.mesh import Mesh
from planner.layouts.routes import route, route_s
from planner.planning import prepare
from planner.search.attempt import Attempt, Effort
from planner.search.choices import Choices, Reshards, states_of
from planner.search.space import build_space
from planner.solver import Budget, solve
from planner.tensors import TensorType
from tests.random_graphs import language_model
from tests.support import cluster_of, collective_counts, graph_of


def mlp(batch, width, inner, layers=1):
    parameters, ops, x = {}, [], "x"
    for layer in range(layers):
        parameters |= {f"up{layer}": [width, inner], f"down{layer}": [inner, width]}
        ops += [
            (f"wide{layer}", "matmul", [x, f"up{layer}"]),
            (f"relu{layer}", "relu", [f"wide{layer}"]),
            (x := f"narrow{layer}", "matmul", [f"relu{layer}", f"down{layer}"]),
        ]
    return graph_of({"x": [batch, width], "y": [batch, width]}, parameters, [*ops, ("loss", "mse_loss", [x, "y"])])


def brute_force(problem):
    """Every assignment at once, as one array with an axis for each node."""
    sizes = [len(costs) for costs in problem.costs]
    grids = np.ix_(*map(range, sizes))
    total = sum(costs[grid] for costs, grid in zip(problem.costs, grids, strict=True))
    total = total + sum(table[grids[first], grids[second]] for first, second, table in problem.edges)
    for moment in {load.start for load in problem.loads}:
        usage = sum(load.usage[grids[load.node]] for load in problem.loads if load.start == moment)
        total = np.where(usage <= problem.limit, total, np.inf)
    return total.min()


@pytest.mark.parametrize("shape", [(4096, 256, 512), (8, 2048, 4096), (512, 512, 96)])
@pytest.mark.parametrize("limit_mib", [math.inf, 60, 8, 1])
def test_the_solver_equals_brute_force(shape, limit_mib):
    batch, width, inner = shape
    ops = [("a", "matmul", ["x", "w"]), ("b", "softmax", ["a"]), ("loss", "mse_loss", ["b", "y"])]
    graph = graph_of({"x": [batch, width], "y": [batch, inner]}, {"w": [width, inner]}, ops)
    request = shardwright.Request(graph=graph, cluster=cluster_of(4), mesh=[4])
    context = prepare(request, request.graph)
    configuration = build_space(context.workload, request.recipe, request.mesh).configurations[0]
    problem = Attempt(context, configuration, request.recipe, Effort(), 0).model.problem(limit_mib * 2**20)
    assert solve(problem, Budget()).cost == pytest.approx(brute_force(problem), rel=1e-9)


def test_no_pinned_strategy_beats_the_search():
    graph = mlp(2048, 1024, 4096)
    free = shardwright.plan(graph=graph, cluster=cluster_of(2))
    cuts = [[[2, 1], [1, 1]], [[1, 2], [2, 1]], [[1, 1], [1, 2]], [[1, 1], [1, 1]]]
    pinned = [
        shardwright.plan(graph=graph, cluster=cluster_of(2), strategies={"wide0": first, "narrow0": second})
        for first, second in itertools.product(cuts, cuts)
    ]
    assert free.search.objective_s == pytest.approx(min(plan.search.objective_s for plan in pinned), rel=1e-9)
    assert (free.search.status, round(free.search.gap, 6)) == ("optimal", 0)


def test_a_large_batch_is_data_parallel():
    plan = shardwright.plan(graph=mlp(65536, 512, 512), cluster=cluster_of(8))
    assert plan.ops["wide0"].strategy == plan.ops["narrow0"].strategy == ((8, 1), (1, 1))
    assert plan.parallelism.summary.startswith("DP 8")


def test_large_weights_and_a_small_batch_are_tensor_parallel():
    plan = shardwright.plan(graph=mlp(8, 8192, 32768), cluster=cluster_of(8))
    assert plan.ops["wide0"].strategy == ((1, 1), (1, 8))
    assert plan.ops["narrow0"].strategy == ((1, 8), (8, 1))
    assert collective_counts(plan) == {"all_reduce": 1}


def test_an_op_is_repeated_where_a_collective_would_cost_more():
    ops = [("small", "matmul", ["x", "w"]), ("large", "matmul", ["small", "wide"])]
    plan = shardwright.plan(
        graph=graph_of({"x": [64, 64]}, {"w": [64, 64], "wide": [64, 1 << 20]}, ops),
        cluster=cluster_of(8),
        mode="infer",
    )
    assert (plan.ops["small"].repeat, plan.ops["large"].repeat, plan.collectives) == (8, 1, ())
    assert plan.estimate.repeated_compute_s == pytest.approx(plan.ops["small"].time_s * 7 / 8)


def test_folded_layers_still_alternate_columns_and_rows():
    plan = shardwright.plan(graph=mlp(8, 8192, 8192, layers=20), cluster=cluster_of(4))
    assert plan.parallelism.blocks >= 19
    assert collective_counts(plan, "forward")["all_reduce"] <= 20


def test_a_recipe_whose_overlap_the_solver_misjudges_does_not_beat_the_search():
    config = {"model_type": "gpt2", "n_embd": 1600, "n_head": 25, "n_layer": 48, "dtype": "bfloat16"}
    request = {"graph": captured(config, 4, 1024), "cluster": "l40s:1x8"}
    recipe = {"dp": 2, "tp": 2, "pp": 2, "zero": 2, "virtual_stages": 6, "micro_batch": 1, "sequence_parallel": False}
    by_hand = shardwright.plan(request, recipe=recipe)
    assert by_hand.search.objective_s > 1.05 * by_hand.estimate.step_time_s
    assert shardwright.plan(request).estimate.step_time_s <= by_hand.estimate.step_time_s


def test_a_plan_is_named_after_its_blocks_and_not_its_vocabulary():
    config = {"model_type": "xlm-roberta", "vocab_size": 250_002, "dtype": "bfloat16"}
    plan = shardwright.plan(graph=captured(config, 64, 256), cluster="l40s:2x4")
    assert plan.ops["lm_head.decoder"].strategy[1] == (8, 1)
    assert plan.parallelism.summary.startswith("DP 8")


def test_the_simpler_recipe_wins_a_near_tie():
    plan = shardwright.plan(graph=mlp(1 << 20, 256, 256), cluster=cluster_of(4))
    assert [baseline.name for baseline in plan.baselines] == ["DDP", "ZeRO-1", "FSDP", "hybrid FSDP", "Megatron 3-D"]
    assert (plan.parallelism.summary, plan.estimate.step_time_s) == ("DP 4", plan.baselines[0].step_time_s)


@pytest.mark.parametrize("backward", [False, True])
def test_reshard_tables_agree_with_the_routes_that_lowering_takes(backward):
    mesh, tensor, links = (
        Mesh((2, 4)),
        TensorType((4096, 4096), "float32"),
        links_of(shardwright.Cluster.parse("h100:1x8")),
    )
    rows = tuple(itertools.product([0, 1, -1, -2, -3], repeat=2))
    choices = Choices(states_of(rows, 2))
    table = Reshards(mesh, links).table(tensor, choices, choices, backward)
    layouts, ratios = [Layout.from_states(mesh, 2, row) for row in rows], []
    for (row, source), (column, target) in itertools.product(enumerate(layouts), repeat=2):
        ends = (target.dual(), source.dual()) if backward else (source, target)
        if (
            math.isfinite(table[row, column])
            and not ends[1].partial
            and (seconds := route_s(route(tensor, *ends, links), tensor, links))
        ):
            ratios.append(table[row, column] / seconds)
    assert np.median(ratios) == pytest.approx(1, abs=1e-4)
    assert min(ratios) > 0.8, "where named collectives do not fit, the table only estimates the exchange"


def test_the_id_is_the_same_in_any_process(tmp_path):
    request = shardwright.Request(graph=language_model().graph, cluster=cluster_of(4, memory_gib=0.0002))
    (tmp_path / "request.json").write_text(request.model_dump_json())
    script = "import json, sys, shardwright; print(shardwright.plan(json.load(open(sys.argv[1]))).id)"
    command = [sys.executable, "-c", script, tmp_path / "request.json"]
    others = {
        subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed}, text=True).strip() for seed in "12"
    }
    assert others == {shardwright.plan(request).id}


def test_a_search_that_time_cuts_short_says_so_and_still_gives_a_right_plan():
    model = language_model()
    plan = shardwright.plan(graph=model.graph, cluster=cluster_of(4), time_limit_s=1e-6)
    assert plan.search.time_limit_reached
    assert plan.search.lower_bound_s <= plan.search.objective_s
    model.assert_matched_by(plan)
