"""Whole requests in the style of each of the three systems."""

import pytest

from benchmarks.conformance.plans import checked_plan, op, received_bytes, request, with_loss
from tests.support import collective_counts

HEIGHT_AND_FEATURE = "{devices=[1,2,1,2]0,1,2,3}"
HEIGHT = "{devices=[1,2,1,1,2]0,1,2,3 last_tile_dim_replicate}"
KERNEL = "{devices=[1,1,2,1,2]0,1,2,3 last_tile_dim_replicate}"
ALIGNED_KERNEL = "{devices=[1,1,2,1,2]0,2,1,3 last_tile_dim_replicate}"


def test_mindspore_strategies_repeat_the_calculation_on_64_ranks():
    ops = [op("matmul1", "matmul", "x", "w1"), op("tanh", "tanh", "matmul1"), op("gelu", "gelu", "tanh")]
    ops += [op("matmul2", "matmul", "gelu", "w2"), op("softmax", "softmax", "matmul2", axis=[0, 1])]
    ops += [op("log_softmax", "log_softmax", "softmax")]
    counts = [[[2, 4], [4, 8]], [[2, 2]], [[2, 1]], [[2, 2], [2, 1]], [[4, 1]], [[8, 1]]]
    pins = {each["name"]: pin for each, pin in zip(ops, counts, strict=True)}
    plan = checked_plan(with_loss(request(64, {"x": (8, 4), "w1": (4, 8), "w2": (8, 4)}, ops, pins), (8, 4)))
    assert [plan.ops[name].repeat for name in pins] == [1, 16, 32, 16, 16, 8]
    assert [plan.to_dict()["ops"][name]["strategy"] for name in pins] == counts


@pytest.mark.parametrize("train", [False, True])
def test_paddles_mlp_has_one_all_reduce_in_each_pass(train):
    ops = [op("relu0", "relu", "x"), op("matmul0", "matmul", "relu0", "w0"), op("relu1", "relu", "matmul0")]
    ops += [op("matmul1", "matmul", "relu1", "w1"), op("relu2", "relu", "matmul1")]
    whole, columns = ({"mesh": [2], "dims_mapping": mapping} for mapping in ([-1, -1], [-1, 0]))
    pins = {"x": whole, "relu0": whole, "w0": columns, "relu1": columns, "relu2": whole}
    pins["w1"] = {"mesh": [2], "placements": ["Shard(0)"]}
    given = request(2, {"x": (4, 16), "w0": (16, 16), "w1": (16, 8)}, ops, pins)
    plan = checked_plan(with_loss(given, (4, 8)) if train else given)
    wanted = [("forward", "all_reduce"), ("backward", "all_reduce")]
    assert [(each.phase, each.kind) for each in plan.collectives] == wanted[: 1 + train]


def convolution(pins, channels=(12, 32), groups=1, devices=4):
    formats = {"data_format": "NHWC", "kernel_format": "HWIO", "padding": [[1, 1], [1, 1]], "groups": groups}
    shapes = {"lhs": (2, 24, 24, channels[0]), "rhs": (3, 3, channels[0] // groups, channels[1])}
    return request(devices, shapes, [op("conv", "conv", "lhs", "rhs", **formats)], pins, intra_node_gb_per_s=0.01)


def test_xlas_convolution_takes_one_halo_row_and_one_reduction():
    pin = {"inputs": [HEIGHT_AND_FEATURE, ALIGNED_KERNEL], "output": HEIGHT}
    given = convolution({"lhs": HEIGHT_AND_FEATURE, "rhs": KERNEL, "conv": pin})
    plan = checked_plan(given)
    assert plan.ops["conv"].local_shape == (2, 12, 24, 32)
    moves = {each.tensor: (each.kind, each.group_size, each.max_recv_bytes) for each in plan.collectives}
    assert len(plan.collectives) == 3
    assert moves["lhs"] == ("halo", 2, 2 * 24 * 6 * 4)
    assert moves["conv"] == ("all_reduce", 2, 2 * 12 * 24 * 32 * 4)
    searched = checked_plan(convolution({"lhs": HEIGHT_AND_FEATURE, "rhs": KERNEL, "conv": HEIGHT}))
    assert searched.estimate.step_time_s < plan.estimate.step_time_s
    assert received_bytes(searched) < received_bytes(plan) / 3
    checked_plan(with_loss(given, (2, 24, 24, 32)))


@pytest.mark.parametrize("order", ["<=[4]", "2,0,3,1"])
def test_four_groups_on_four_devices_move_nothing(order):
    pins = dict.fromkeys(("lhs", "rhs", "conv"), f"{{devices=[1,1,1,4]{order}}}")
    assert collective_counts(checked_plan(convolution(pins, (8, 16), groups=4))) == {}


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [4, 0, 5, 2, 1, 3]])
def test_the_search_follows_two_pinned_inputs_at_once(order):
    mesh = {"mesh": [3, 2], "process_ids": order}
    pins = {"lhs": {**mesh, "dims_mapping": [-1, 0, -1, -1]}, "rhs": {**mesh, "dims_mapping": [-1, -1, -1, 1]}}
    plan = checked_plan(convolution(pins, devices=6))
    assert (collective_counts(plan), plan.ops["conv"].repeat) == ({"halo": 1}, 1)
