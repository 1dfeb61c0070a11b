"""Builds requests, and reads from plans what the cases record."""

import math
from collections.abc import Sequence
from typing import Any

import shardwright
from benchmarks.conformance.plain import Json, evaluate, random_tensors
from benchmarks.conformance.report import DifferenceError
from planner.plan import Notations, Plan

TOLERANCE = 2e-4
"""Of float32 against float64, relative to a tensor's largest element."""
Slices = list[list[list[int]] | None]


def op(name: str, kind: str, *inputs: str, **attrs: Any) -> Json:
    return {"name": name, "op": kind, "inputs": list(inputs), "attrs": attrs}


def request(
    devices: int,
    shapes: dict[str, Sequence[int]],
    ops: list[Json],
    pins: Json,
    indices: Sequence[str] = (),
    **links: float,
) -> Json:
    """Inference, with the last op as the output. `indices` are the inputs that hold integers."""
    inputs = [
        {"name": name, "shape": list(shape), "dtype": "int64" if name in indices else "float32"}
        for name, shape in shapes.items()
    ]
    per_node = devices if devices <= 8 else math.gcd(devices, 8)
    return {
        "graph": {"inputs": inputs, "parameters": [], "ops": ops, "outputs": [ops[-1]["name"]]},
        "cluster": {"device": "h100-sxm", "nodes": devices // per_node, "devices_per_node": per_node, **links},
        "mode": "infer",
        "strategies": pins,
    }


def with_loss(inference: Json, result_shape: Sequence[int]) -> Json:
    """The same request in training, with a gradient for every input."""
    graph = inference["graph"]
    inputs = [{**source, "requires_grad": source["dtype"] == "float32"} for source in graph["inputs"]]
    trained = {
        **graph,
        "inputs": [*inputs, {"name": "loss_target", "shape": list(result_shape)}],
        "ops": [*graph["ops"], op("loss", "mse_loss", graph["outputs"][0], "loss_target")],
        "outputs": ["loss", *graph["outputs"]],
    }
    return {**inference, "graph": trained, "mode": "train"}


def checked_plan(given: Json, index_limit: int = 2) -> Plan:
    """Plans a request, and compares its simulation with plain PyTorch on every output and gradient."""
    plan, tensors = shardwright.plan(given), random_tensors(given["graph"], index_limit)
    found = shardwright.simulate(plan, tensors)
    for name, wanted in evaluate(given["graph"], tensors, given.get("mode", "train") == "train").items():
        if found[name].shape != wanted.shape:
            raise DifferenceError(f"{name} has the shape {list(found[name].shape)}, not {list(wanted.shape)}")
        error = float((found[name] - wanted).abs().max() / wanted.abs().max().clamp(min=1e-6))
        if not error <= TOLERANCE:
            raise DifferenceError(f"{name} differs from PyTorch's by {error:.2g} of its largest element")
    return plan


def received_bytes(plan: Plan, phase: str = "forward") -> int:
    return sum(each.max_recv_bytes * each.runs for each in plan.collectives if each.phase == phase)


def slices(plan: Plan, notations: Notations, shape: Sequence[int]) -> Slices:
    """What each device holds, with None for nothing."""
    layout = plan.program.layouts[notations.layout]
    return without_empty([layout.box(tuple(shape), device) for device in range(plan.program.devices)])


def without_empty(boxes: Sequence[Sequence[Sequence[int]] | None]) -> Slices:
    return [
        None if box is None or any(start >= stop for start, stop in box) else [list(span) for span in box]
        for box in boxes
    ]


def mapped_slices(mesh: Sequence[int], dims_mapping: Sequence[int], shape: Sequence[int]) -> Slices:
    """The slices of a mapping from dims to mesh axes, worked out without the planner."""

    def span(device: int, axis: int, size: int) -> list[int]:
        if axis < 0:
            return [0, size]
        tile, step = device // math.prod(mesh[axis + 1 :]) % mesh[axis], math.ceil(size / mesh[axis])
        return [tile * step, min((tile + 1) * step, size)]

    dims = list(zip(dims_mapping, shape, strict=True))
    return without_empty([[span(device, *dim) for dim in dims] for device in range(math.prod(mesh))])


def held(pin: object, shape: Sequence[int], devices: int) -> tuple[Slices, Notations]:
    """How a plan holds an input with this pin."""
    plan = checked_plan(request(devices, {"x": shape}, [op("y", "identity", "x")], {"x": pin}))
    return slices(plan, plan.tensors["x"].layout, shape), plan.tensors["x"].layout
