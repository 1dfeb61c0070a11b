"""Paddle's SPMD rules, and its two-layer MLP."""

import math
from typing import Any

import shardwright
from benchmarks.conformance.plain import Json
from benchmarks.conformance.plans import checked_plan, mapped_slices, op, request, slices, with_loss
from benchmarks.conformance.report import ExplainedError, Report, expect
from planner.graph.schema import Graph
from planner.graph.typed import infer_types
from planner.plan import Notations, Plan

LARGEST_DIM_SIMULATED = 40
Rows = list[list[int]]


def _translated(case: Json, shapes: Rows, mappings: Rows, outputs: Rows) -> tuple[Json, Rows, Rows, list[int]]:
    """Our op, the shapes and mappings of its inputs, and the mapping of its result."""
    kind, attrs, output = case["op"], case["attrs"], outputs[0]
    ours: dict[str, Any] = attrs
    if kind == "matmul":
        ours = {"transpose_a": attrs["trans_x"], "transpose_b": attrs["trans_y"]}
    elif kind in ("max", "min", "sum", "mean"):
        ours = {"axis": attrs["axis"], "keepdims": attrs["keep_dim"]}
    elif kind == "reshape":
        ours = {"shape": [size or shapes[0][dim] for dim, size in enumerate(attrs["shape"])]}
    elif kind == "layer_norm":
        # Paddle flattens the weight and the bias.
        ours = {"axis": list(range(attrs["begin_norm_axis"], len(shapes[0]))), "eps": attrs["epsilon"]}
        shapes = [shapes[0], *[shapes[0][attrs["begin_norm_axis"] :]] * 2]
        mappings = [
            mapping + [-1] * (len(shape) - len(mapping)) for mapping, shape in zip(mappings, shapes, strict=True)
        ]
    elif kind == "lookup_table_v2":
        kind, ours, shapes, mappings = "embedding", {}, shapes[::-1], mappings[::-1]
    elif kind == "cross_entropy_with_softmax":
        # Paddle keeps the class dim, with size 1, in hard labels and in the loss, which is its second result.
        axis = attrs["axis"] % len(shapes[0])
        kind, ours = "cross_entropy", {"axis": axis, "reduction": "none"}
        labels, mapping, output = (each[:axis] + each[axis + 1 :] for each in (shapes[0], mappings[1], outputs[-1]))
        shapes = [shapes[0], shapes[0] if attrs["soft_label"] else labels]
        mappings = mappings if attrs["soft_label"] else [mappings[0], mapping]
    return op("y", kind, *(f"x{number}" for number in range(len(shapes))), **ours), shapes, mappings, output


def _pinned(case: Json, step: Json, shapes: Rows, mappings: Rows) -> tuple[Json, list[int]]:
    """The request with the op's inputs pinned, and the shape of the result."""
    mesh = case["mesh_shape"]
    pins = {"y": [{"mesh": mesh, "dims_mapping": mapping} for mapping in mappings]}
    has_indices = step["op"] == "embedding" or case["attrs"].get("soft_label") is False
    given = request(math.prod(mesh), dict(zip(step["inputs"], shapes, strict=True)), [step], pins, ["x1"] * has_indices)
    return given, list(infer_types(Graph.model_validate(given["graph"])).types["y"].shape)


def _check_values(case: Json, step: Json, shapes: Rows, mappings: Rows) -> None:
    """Layouts are checked at the recorded size, and values with long dims shortened, since some take gigabytes."""
    if step["op"] != "reshape":
        shapes = [[min(size, LARGEST_DIM_SIMULATED + size % 7) for size in shape] for shape in shapes]
    checked_plan(with_loss(*_pinned(case, step, shapes, mappings)), LARGEST_DIM_SIMULATED)


def _expect_layout(what: str, plan: Plan, found: Notations, mesh: list[int], tensor: Json) -> None:
    shape, layout = tensor["shape"], plan.program.layouts[found.layout]
    expect(f"the slices of {what}", slices(plan, found, shape), mapped_slices(mesh, tensor["dims_mapping"], shape))
    terms = math.prod(mesh[axis] for axis in tensor.get("partial_dims") or ())
    expect(f"the number of terms of {what}", layout.mesh.count(layout.partial), terms)


def check_rules(cases: list[Json], report: Report) -> None:
    for case in cases:
        with report.case(f"{case['id']} {case['op']}"):
            mesh, shapes = case["mesh_shape"], case.get("wellformed_variant", case)["input_shapes"]
            mappings = case["expected_input_dims_mapping"] or case["input_dims_mapping"]
            outputs = case["expected_output_dims_mapping"] or mappings
            step, shapes, mappings, output = _translated(case, shapes, mappings, outputs)
            given, result_shape = _pinned(case, step, shapes, mappings)
            try:
                plan = shardwright.plan(given)
            except shardwright.StrategyError:
                if case["expected_error"]:
                    continue
                raise
            _check_values(case, step, shapes, mappings)
            if case["expected_error"]:
                raise ExplainedError(f"Paddle refuses it ({case['note']}); we run it, with PyTorch's values")
            for found, shape, mapping in zip(plan.ops["y"].inputs, shapes, mappings, strict=True):
                _expect_layout("an input", plan, found, mesh, {"shape": shape, "dims_mapping": mapping})
            is_resolved = case["op"] in ("max", "min") and case["expected_partial_dims"]
            partial = None if is_resolved else case["expected_partial_dims"]
            result = {"shape": result_shape, "dims_mapping": output, "partial_dims": partial}
            _expect_layout("the result", plan, plan.ops["y"].output, mesh, result)
            if is_resolved:
                raise ExplainedError("Paddle leaves a partial max; we resolve it inside the op")


def check_mlps(cases: list[Json], report: Report) -> None:
    for number, case in enumerate(cases):
        with report.case(number):
            mesh, tensors = case["mesh_shape"], {tensor["name"]: tensor for tensor in case["tensors"]}
            ops = [op("relu0", "relu", "x"), op("matmul0", "matmul", "relu0", "w0"), op("relu1", "relu", "matmul0")]
            ops += [op("matmul1", "matmul", "relu1", "w1"), op("relu2", "relu", "matmul1")]
            pinned = ("x", "relu0", "relu1", "relu2")
            pins = {name: {"mesh": mesh, "dims_mapping": tensors[name]["dims_mapping"]} for name in pinned}
            pins |= {name: {"mesh": mesh, "placements": [each]} for name, each in case["placements"].items()}
            shapes = {name: tensors[name]["shape"] for name in ("x", "w0", "w1")}
            given = with_loss(request(math.prod(mesh), shapes, ops, pins), tensors["label"]["shape"])
            plan = checked_plan(given)
            for name in ("matmul0", "matmul1"):
                _expect_layout(name, plan, plan.ops[name].output, mesh, tensors[name])
            found = [(each.phase, each.kind.replace("_", "-"), each.group_size) for each in plan.collectives]
            wanted = [(each["phase"], each["kind"], each["group_size"]) for each in case["collectives"]]
            expect("the list of collectives", found, wanted)
