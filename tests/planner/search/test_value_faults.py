"""Faults that users of other planners report, each with its small input and the one-device value."""

import math

import pytest
import torch

import shardwright
from tests.support import cluster_of, graph_of


def simulated(inputs, parameters, ops, pins, devices=2, mode="train", outputs=None):
    tensors = {name: torch.tensor(value) for name, value in (inputs | parameters).items()}
    specs = [
        {name: {"shape": list(tensors[name].shape), "dtype": str(tensors[name].dtype)} for name in group}
        for group in (inputs, parameters)
    ]
    plan = shardwright.plan(
        graph=graph_of(*specs, ops, outputs), cluster=cluster_of(devices), strategies=pins, mode=mode
    )
    return {name: value.tolist() for name, value in shardwright.simulate(plan, tensors).items()}


def test_uneven_and_empty_shards():
    assert simulated({}, {"x": [1.0, 2.0, 6.0]}, [("y", "mean", ["x"])], {"y": [[2]]})["y"] == 3
    assert simulated({}, {"x": [7.0]}, [("y", "mean", ["x"])], {"y": [[2]]}) == {"y": 7, "grad.x": [1]}
    rows = torch.arange(24.0).reshape(6, 4).tolist()
    flat = simulated({"x": rows}, {}, [("y", "reshape", ["x"], {"shape": [24]})], {"y": [[4, 1]]}, 4, "infer")
    assert flat["y"] == list(range(24))


def test_a_constant_or_bias_is_added_to_a_partial_sum_once():
    ops = [("total", "sum", ["x"]), ("y", "add", ["total"], {"scalar": 10})]
    assert simulated({}, {"x": [1.0, 2.0, 3.0, 4.0]}, ops, {"total": [[2]]}) == {"y": 20, "grad.x": [1] * 4}
    ops = [("product", "matmul", ["a", "b"]), ("biased", "add", ["product", "bias"]), ("y", "sum", ["biased"])]
    found = simulated({"a": [[1.0] * 4]}, {"b": [[1.0]] * 4, "bias": [1.0]}, ops, {"product": [[1, 2], [2, 1]]})
    assert (found["y"], found["grad.bias"]) == (5, [1])


@pytest.mark.parametrize("delivered", ["{replicated}", "{devices=[2]<=[2]}"])
def test_the_backward_of_a_reduction_does_not_multiply_by_the_devices(delivered):
    ops = [("columns", "sum", ["x"], {"axis": 0}), ("y", "sum", ["columns"])]
    found = simulated({}, {"x": [[1.0, 2.0], [3.0, 4.0]]}, ops, {"columns": {"inputs": [[2, 1]], "output": delivered}})
    assert found["grad.x"] == [[1, 1], [1, 1]]


@pytest.mark.parametrize("labels", [[0, -100, 0, 0], [-100, -100, 0, 0]])
@pytest.mark.parametrize("fields", [{"strategies": {"loss": [[2, 1], [2]]}}, {"recipe": {"dp": 2, "micro_batch": 1}}])
def test_a_loss_divides_by_the_global_count_of_labels(labels, fields):
    losses = torch.tensor([4.0, 9.0, 1.0, 1.0])
    logits = torch.stack([torch.zeros(4), torch.expm1(losses).log()], 1)
    ops = [("scaled", "mul", ["logits", "w"]), ("loss", "cross_entropy", ["scaled", "labels"])]
    graph = graph_of({"logits": [4, 2], "labels": {"shape": [4], "dtype": "int64"}}, {"w": []}, ops)
    plan = shardwright.plan(graph=graph, cluster=cluster_of(2), **fields)
    found = shardwright.simulate(plan, {"logits": logits, "labels": torch.tensor(labels), "w": torch.tensor(1.0)})
    assert found["loss"].item() == pytest.approx(2 if labels[0] == 0 else 1)


@pytest.mark.parametrize(("classes", "devices"), [(5, 2), (30522, 8)])
def test_an_uneven_vocabulary(classes, devices):
    ops = [("loss", "cross_entropy", ["logits", "labels"])]
    found = simulated(
        {"labels": [classes - 1]}, {"logits": [[0.0] * classes]}, ops, {"loss": [[1, devices], [1]]}, devices
    )
    assert found["loss"] == pytest.approx(math.log(classes))


def test_batch_norm_uses_the_global_batch():
    ops = [
        ("y", "batch_norm", ["x"], {"eps": 0}),
        ("mean", "mean", ["x"]),
        ("variance", "var", ["x"], {"correction": 0}),
    ]
    found = simulated(
        {"x": [[0.0], [2.0], [10.0], [12.0]]}, {}, ops, {"*": [[2, 1]]}, mode="infer", outputs=["y", "mean", "variance"]
    )
    assert (found["mean"], found["variance"], found["y"][0][0]) == pytest.approx((6, 26, -6 / math.sqrt(26)))


def test_halves_of_a_fused_projection():
    ops = [("a", "slice", ["x"], {"stop": 2}), ("b", "slice", ["x"], {"start": 2}), ("y", "mul", ["a", "b"])]
    assert simulated({"x": [1.0, 2.0, 3.0, 4.0]}, {}, ops, {"[ab]": [[2]], "y": [[2], [2]]}, mode="infer")["y"] == [
        3,
        8,
    ]


def test_an_index_is_global():
    for values, index in (([9.0, 1.0, 3.0, 4.0], 0), ([1.0, 3.0, 9.0, 9.0], 2), ([math.inf, 1.0, 2.0, math.nan], 3)):
        assert simulated({"x": values}, {}, [("y", "argmax", ["x"])], {"y": [[2]]}, mode="infer")["y"] == index


def test_more_devices_than_key_heads():
    shapes = {"q": [1, 8, 6, 4], "k": [1, 2, 6, 4], "v": [1, 2, 6, 4]}
    graph = graph_of(
        {},
        shapes,
        [("y", "attention", ["q", "k", "v"], {"causal": True}), ("z", "mul", ["y", "y"]), ("loss", "sum", ["z"])],
    )
    plan = shardwright.plan(graph=graph, cluster=cluster_of(4), strategies={"y": [[1, 4, 1, 1]] * 3})
    assert plan.ops["y"].repeat == 1
    assert shardwright.verify(plan).ok
