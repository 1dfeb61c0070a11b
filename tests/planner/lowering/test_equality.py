"""Any legal plan, not only the best one, computes what one device would."""

import random

import pytest

import shardwright
from planner.program import Compute, SendRecv
from tests.random_graphs import language_model, random_network
from tests.support import cluster_of, random_plan

MESHES = [(2,), (3,), (4,), (2, 2), (2, 3), (3, 2), (4, 2), (2, 2, 2)]


@pytest.mark.parametrize("seed", range(60))
def test_random_strategies_on_random_graphs(seed):
    twin, draw = random_network(seed), random.Random(seed)
    mesh = draw.choice(MESHES if len(twin.graph["ops"]) < 12 else MESHES[:-1])
    twin.assert_matched_by(random_plan(twin.graph, mesh, seed, mode=draw.choice(["train", "train", "infer"])))


@pytest.mark.parametrize("seed", range(20))
def test_random_strategies_with_micro_batches(seed):
    twin, draw = random_network(seed, batch=12, mixes_samples=False), random.Random(seed)
    twin.assert_matched_by(
        random_plan(twin.graph, draw.choice(MESHES[:-1]), seed, micro_batches=draw.choice([2, 3, 12]))
    )


@pytest.fixture(scope="module")
def model():
    return language_model(skip=True)


@pytest.mark.parametrize(
    ("mesh", "ranks", "virtual", "count"),
    [((2,), 2, 1, 4), ((2, 2), 2, 2, 2), ((3,), 4, 1, 2), ((), 2, 2, 8), ((2,), 3, 1, 1)],
)
def test_random_pipelines_with_a_skip_and_tied_weights(model, mesh, ranks, virtual, count):
    plan = random_plan(model.graph, mesh, count, pipeline_ranks=ranks, virtual_stages=virtual, micro_batches=count)
    model.assert_matched_by(plan)
    assert plan.tensors["table"].stages == (0, ranks * virtual - 1)


@pytest.mark.parametrize(
    "recipe",
    [
        {"dp": 4, "zero": 0},
        {"dp": 4, "zero": 1, "micro_batch": 1},
        {"dp": 4, "zero": 2, "micro_batch": 1},
        {"dp": 2, "fsdp": 2, "micro_batch": 1, "recompute": "selective"},
        {"tp": 4, "sequence_parallel": False},
        {"tp": 2, "cp": 2, "sequence_parallel": True, "recompute": "none"},
        {"cp": 4, "recompute": "full"},
        {"fsdp": 2, "tp": 2, "pp": 2, "virtual_stages": 2, "micro_batch": 1, "recompute": "full"},
    ],
    ids=str,
)
def test_recipes(model, recipe):
    degrees = [recipe.get(name, 1) for name in ("dp", "fsdp", "tp", "pp", "cp")]
    devices = degrees[0] * degrees[1] * degrees[2] * degrees[3] * degrees[4]
    plan = shardwright.plan(graph=model.graph, cluster=cluster_of(devices), recipe=recipe)
    model.assert_matched_by(plan)
    rerun = {step.op for stage in plan.program.stages for step in stage.backward if isinstance(step, Compute)}
    heavy = {op for op in rerun if plan.ops[op].op in ("matmul", "attention")}
    assert bool(heavy) == (recipe.get("recompute") == "full")
    assert plan.parallelism.pipeline_ranks == recipe.get("pp", 1)


def test_stage_boundaries_are_named_messages_between_neighbours(model):
    plan = random_plan(model.graph, (), 0, pipeline_ranks=3, micro_batches=2)
    middle = plan.program.stages[1]
    ends = [step for step in (*middle.forward, *middle.backward) if isinstance(step, SendRecv)]
    assert [(step.message, step.direction, step.role, step.previous, step.next) for step in ends] == [
        ("activations 0-1", "forward", "recv", 0, 1),
        ("activations 1-2", "forward", "send", 1, 2),
        ("gradients 1-2", "backward", "recv", 1, 2),
        ("gradients 0-1", "backward", "send", 0, 1),
    ]
    assert len(ends[1].values) == 2, "the residual stream, and the skip connection that the stage hands on"
