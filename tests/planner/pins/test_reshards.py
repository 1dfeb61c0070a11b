"""Plans between random pins, against plain PyTorch and the lower bound on bytes."""

import numpy as np
import pytest

from benchmarks.conformance.plans import checked_plan, op, received_bytes, request, slices, with_loss, without_empty
from planner.layouts.links import links_of
from planner.layouts.routes import route
from planner.pins.resolve import parse_layout
from planner.tensors import TensorType
from tests.planner.layouts.drawing import DEVICE_COUNTS, lower_bound_elements, random_pin, random_shape


def as_parameters(given, *names):
    graph = given["graph"]
    inputs = [source for source in graph["inputs"] if source["name"] not in names]
    parameters = [source for source in graph["inputs"] if source["name"] in names]
    return {**given, "graph": {**graph, "inputs": inputs, "parameters": parameters}}


def assert_held_as_pinned(plan, name, pin, shape):
    port = next(
        each for each in (*plan.program.outputs, *plan.program.inputs, *plan.program.parameters) if each.name == name
    )
    assert (
        plan.program.layout_of(port.value).canonical()
        == parse_layout(name, pin, shape, plan.program.devices).canonical()
    )


@pytest.mark.parametrize("seed", range(48))
def test_two_pins_are_joined_by_the_fewest_bytes(seed):
    random = np.random.default_rng(seed)
    shape, devices = random_shape(random), int(random.choice(DEVICE_COUNTS))
    source, target = (random_pin(random, shape, devices) for _ in range(2))
    pin = [target, {"inputs": [source], "output": target}, {"inputs": [target], "output": target}][seed % 3]
    given = request(devices, {"x": shape}, [op("y", ["identity", "tanh"][seed % 2], "x")], {"x": source, "y": pin})
    given = with_loss(given, shape) if seed % 8 < 4 else given
    plan = checked_plan(as_parameters(given, "x") if seed % 4 < 2 else given)
    assert_held_as_pinned(plan, "x", source, shape)
    assert_held_as_pinned(plan, "y", target, shape)
    if plan.mode == "infer":
        layouts = (parse_layout("x", each, shape, devices) for each in (source, target))
        assert received_bytes(plan) == 4 * lower_bound_elements(shape, *layouts)
    assert "ZeRO" not in plan.parallelism.summary and "FSDP" not in plan.parallelism.summary
    assert plan.tensors["x"].zero == 0


@pytest.mark.parametrize("seed", range(30))
def test_partial_sums_may_be_given_and_asked_for(seed):
    random = np.random.default_rng(seed)
    shape, devices = random_shape(random), int(random.choice(DEVICE_COUNTS))
    source, target = (random_pin(random, shape, devices, partial=True) for _ in range(2))
    given = request(devices, {"x": shape}, [op("y", ["identity", "tanh"][seed % 2], "x")], {"x": source, "y": target})
    plan = checked_plan(with_loss(given, shape) if seed % 3 else given)
    assert_held_as_pinned(plan, "x", source, shape)
    assert_held_as_pinned(plan, "y", target, shape)
    if plan.mode == "infer" and plan.ops["y"].op == "identity":
        layouts = (parse_layout("x", each, shape, devices) for each in (source, target))
        hops = route(TensorType(shape, "float32"), *layouts, links_of(plan.cluster), fewest_bytes=True)
        assert received_bytes(plan) == pytest.approx(4 * sum(hop.recv_elements for hop in hops), abs=1)


@pytest.mark.parametrize("seed", range(12))
def test_the_search_completes_pins_on_unrelated_meshes(seed):
    random = np.random.default_rng(seed)
    devices = int(random.choice([4, 6, 12]))
    shapes = {"x": (7, 12), "w": (12, 10), "b": (10,), "product": (7, 10), "y": (7, 10)}
    pins = {
        name: random_pin(random, shape, devices, partial=name not in ("w", "b"))
        for name, shape in shapes.items()
        if random.random() < 0.7
    }
    ops = [op("product", "matmul", "x", "w"), op("biased", "add", "product", "b"), op("y", "softmax", "biased")]
    given = with_loss(request(devices, {name: shapes[name] for name in "xwb"}, ops, pins), shapes["y"])
    plan = checked_plan(as_parameters(given, "w", "b"))
    for name in pins.keys() - {"product"}:
        assert_held_as_pinned(plan, name, pins[name], shapes[name])


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize(
    "step", [op("y", "softmax", "x", axis=0), op("y", "cumsum", "x", axis=0)], ids=["stat", "whole"]
)
def test_an_op_reads_its_input_exactly_as_pinned(seed, step):
    random = np.random.default_rng(seed)
    shape, devices = (int(random.choice([3, 7, 12])), *random_shape(random)[1:]), int(random.choice([4, 6, 12]))
    pin = random_pin(random, shape, devices)
    plan = checked_plan(with_loss(request(devices, {"x": shape}, [step], {"y": [pin]}), shape))
    layout = parse_layout("x", pin, shape, devices)
    assert plan.ops["y"].strategy == (layout.counts,)
    assert slices(plan, plan.ops["y"].inputs[0], shape) == without_empty(
        [layout.box(shape, each) for each in range(devices)]
    )
