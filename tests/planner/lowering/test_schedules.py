"""Exact counts of kernels and collectives: a program wastes no step."""

from collections import Counter
from itertools import product
from random import Random

import pytest

import shardwright
from planner.program import Compute
from planner.schedule import Schedule
from tests.random_graphs import language_model
from tests.support import cluster_of, collective_counts, graph_of

ROWS, COLUMNS, WHOLE = "{devices=[2,1]<=[2]}", "{devices=[1,2]<=[2]}", "{replicated}"


def kernels(plan):
    """Forward steps that launch something."""
    rules = [
        plan.program.kernels[step.kernel].rule for step in plan.program.stages[0].forward if isinstance(step, Compute)
    ]
    return Counter(rule.op for rule in rules if not rule.is_view)


def planned(inputs, parameters, ops, outputs=None, devices=2, **fields):
    return shardwright.plan(
        graph=graph_of(inputs, parameters, ops, outputs), cluster=cluster_of(devices), **{"mode": "infer", **fields}
    )


def test_dead_code_vanishes():
    plan = planned({"x": [8, 8]}, {"unused": [8, 8]}, [("dead", "matmul", ["x", "unused"]), ("y", "relu", ["x"])])
    assert (kernels(plan), list(plan.ops), plan.program.parameters) == ({"relu": 1}, ["y"], ())


def test_constants_fold():
    ops = [
        ("two", "full", [], {"shape": [], "value": 2.0}),
        ("wide", "expand", ["two"], {"shape": [8, 8]}),
        ("four", "mul", ["wide", "wide"]),
        ("one", "sub", ["four"], {"scalar": 3}),
        ("same", "mul", ["one", "x"]),
        ("y", "sub", ["four", "same"]),
    ]
    plan = planned({"x": [8, 8]}, {}, ops)
    assert kernels(plan) == {"sub": 1}
    assert shardwright.verify(plan).ok


def test_views_cost_nothing_and_equal_layouts_need_no_step():
    ops = [("a", "reshape", ["x"], {"shape": [8, 2, 4]}), ("b", "transpose", ["a"], {"perm": [1, 0, 2]})]
    plan = planned({"x": [8, 8]}, {}, ops, strategies={"x": ROWS, "b": {"mesh": [2], "dims_mapping": [-1, 0, -1]}})
    assert [step.step for step in plan.program.steps()] == ["compute", "compute"]
    assert (plan.estimate.step_time_s, plan.estimate.peak_memory_bytes) == (0, 4 * 8 * 4)


def test_readers_share_one_reshard_and_its_gradient():
    ops = [(name, "matmul", ["x", f"w{name}"]) for name in "qkv"]
    ops += [("qk", "mul", ["q", "k"]), ("qkv", "mul", ["qk", "v"]), ("loss", "sum", ["qkv"])]
    pins = {"x": ROWS, "[qkv]": [[1, 1], [1, 2]], "qk*": [[1, 2], [1, 2]], "loss": [[1, 2]]}
    weights = {f"w{name}": [64, 64] for name in "qkv"}
    plan = planned({"x": {"shape": [64, 64], "requires_grad": True}}, weights, ops, mode="train", strategies=pins)
    assert collective_counts(plan, "forward") == {"all_gather": 1, "all_reduce": 1}
    assert collective_counts(plan, "backward") == {"reduce_scatter": 1}


def test_small_gradients_share_a_bucket():
    model = language_model()
    plan = shardwright.plan(graph=model.graph, cluster=cluster_of(2), recipe={"dp": 2, "zero": 0})
    (reduction,) = (each for each in plan.collectives if each.phase == "backward")
    assert sorted(reduction.tensors) == sorted(f"grad.{each.name}" for each in plan.graph.parameters)


def test_a_pointwise_chain_and_its_reduction_fuse():
    ops = [
        ("a", "tanh", ["x"]),
        ("other", "matmul", ["x", "w"]),
        ("b", "mul", ["a", "other"]),
        ("c", "sum", ["b"], {"axis": 1}),
    ]
    ops.append(("d", "relu", ["c"]))
    eager, compiled = (
        planned({"x": [4096, 4096]}, {"w": [4096, 4096]}, ops, devices=1, training={"compile": on})
        for on in (False, True)
    )
    assert eager.fusion_groups == compiled.fusion_groups == (("a", "b", "c"),)
    streamed = [sum(plan.ops[name].time_s for name in "abc") for plan in (eager, compiled)]
    assert streamed[1] / streamed[0] == pytest.approx(2 / 6, rel=0.1), (
        "two tensors are read, in place of six reads and writes"
    )


def test_megatron_has_two_all_reduces_a_layer_each_way():
    model = language_model(layers=4, vocabulary=20)
    plan = shardwright.plan(graph=model.graph, cluster=cluster_of(2), recipe={"tp": 2, "sequence_parallel": False})
    in_blocks = Counter(
        (each.kind, each.phase)
        for each in plan.collectives
        if each.max_recv_bytes == 8 * 8 * 16 * 8 and "logits" not in each.tensor
    )
    assert in_blocks == {("all_reduce", "forward"): 2 * 4 + 1, ("all_reduce", "backward"): 2 * 4 + 1}


@pytest.mark.parametrize(
    ("ranks", "virtual", "count"), [(1, 1, 3), (4, 1, 2), (4, 1, 9), (2, 2, 2), (4, 3, 8), (3, 4, 3)]
)
def test_schedules_run_everything_once_with_the_textbook_bubble(ranks, virtual, count):
    schedule = Schedule(ranks, virtual, count, True)
    orders = [schedule.actions(rank) for rank in range(ranks)]
    assert len({action for order in orders for action in order}) == sum(map(len, orders)) == 2 * ranks * virtual * count
    _, stops = schedule.play(lambda kind: (1 + kind.backward, 1 + kind.backward, 0))
    assert stops.max() == 3 * (count * virtual + ranks - 1)


@pytest.mark.parametrize("training", [False, True])
def test_an_action_starts_as_soon_as_its_rank_is_free_and_its_message_has_come(training):
    random = Random(0)
    for ranks, virtual, count in product(range(1, 7), range(1, 5), range(1, 19)):
        if virtual > 1 and count % ranks:
            continue
        schedule = Schedule(ranks, virtual, count, training)
        timings = {kind: (random.randint(1, 9), random.randint(1, 20), random.randint(0, 2)) for kind in schedule.kinds}
        starts, stops = schedule.play(timings.get)
        found = {
            action: (
                starts[rank, turn],
                stops[rank, turn - 1] if turn else 0,
                schedule.kinds[schedule.kind_of[rank, turn]],
            )
            for rank in range(ranks)
            for turn, action in enumerate(schedule.actions(rank))
        }
        for (stage, micro_batch, backward), (start, free, kind) in found.items():
            assert kind == (stage, backward, micro_batch == 0, micro_batch == count - 1)
            sender = found.get((stage + 1 if backward else stage - 1, micro_batch, backward))
            arrival = sender[0] + timings[sender[2]][1] if sender else 0
            assert start == max(free, arrival - timings[kind][2])
