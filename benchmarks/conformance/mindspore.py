"""MindSpore's rank tables, and its chains of ops with strategies."""

import math
from collections.abc import Iterator

import shardwright
from benchmarks.conformance.plain import Json
from benchmarks.conformance.plans import checked_plan, held, mapped_slices, op, request, slices, with_loss
from benchmarks.conformance.report import DifferenceError, Report, expect
from planner.plan import Plan

_SAME_ATTRS = {
    "MatMul": "matmul",
    "BatchMatMul": "matmul",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GeLU": "gelu",
    "Sigmoid": "sigmoid",
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": "div",
    "RealDiv": "div",
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Transpose": "transpose",
    "Reshape": "reshape",
    "Gather": "embedding",
    "Concat": "concat",
}


def check_rank_slices(cases: list[Json], report: Report) -> None:
    for case in cases:
        with report.case(case["what"]):
            mesh = case["dev_matrix"]
            mapping = [-1 if axis < 0 else len(mesh) - 1 - axis for axis in case["tensor_map"]]
            found, _ = held({"mesh": mesh, "dims_mapping": mapping}, case["tensor_shape"], math.prod(mesh))
            expect("the slices", found, case["rank_slices"])


def _pair(value: int | list[int]) -> list[int]:
    return [value, value] if isinstance(value, int) else value[-2:]


def _padding(step: Json, extents: list[int], strides: list[int]) -> list[list[int]]:
    if step["attrs"]["pad_mode"] == "pad":
        pad = step["attrs"]["pad"]
        return [[pad, pad]] * 2 if isinstance(pad, int) else [pad[:2], pad[2:]]
    dims = zip(step["input_shapes"][0][2:], step["output_shapes"][0][2:], extents, strides, strict=True)
    totals = [max((after - 1) * stride + extent - before, 0) for before, after, extent, stride in dims]
    return [[total // 2, total - total // 2] for total in totals]


def _translated(name: str, step: Json) -> Iterator[Json]:
    kind, attrs, inputs, shape = step["op"], step["attrs"], step["inputs"], step["input_shapes"][0]
    if kind in _SAME_ATTRS:
        yield op(name, _SAME_ATTRS[kind], *inputs, **attrs)
    elif kind.startswith("Reduce"):
        axis = None if attrs["axis"] == [] else attrs["axis"]
        yield op(name, kind.removeprefix("Reduce").lower(), *inputs, axis=axis, keepdims=attrs["keep_dims"])
    elif kind == "LayerNorm":
        yield op(name, "layer_norm", *inputs, axis=list(range(len(shape)))[attrs["begin_norm_axis"] :])
    elif kind == "BatchNorm":
        yield op(name, "batch_norm", *inputs[:3])
    elif kind == "SoftmaxCrossEntropyWithLogits":
        yield op(name, "cross_entropy", *inputs, reduction="none")
    elif kind == "Conv2D":
        strides, dilation = _pair(attrs["stride"]), _pair(attrs["dilation"])
        extents = [(size - 1) * gap + 1 for size, gap in zip(step["input_shapes"][1][2:], dilation, strict=True)]
        padding = _padding(step, extents, strides)
        yield op(name, "conv", *inputs, strides=strides, dilation=dilation, padding=padding, groups=attrs["group"])
    elif kind in ("MaxPool", "AvgPool"):
        window = {"kernel_size": _pair(attrs["kernel_size"]), "strides": _pair(attrs["strides"])}
        more = {"count_include_pad": False} if kind == "AvgPool" else {}
        yield op(name, f"{kind[:3].lower()}_pool", *inputs, **window, padding=_padding(step, *window.values()), **more)
    elif kind == "Split":
        axis = attrs["axis"] % len(shape)
        length = shape[axis] // attrs["output_num"]
        for part in range(attrs["output_num"]):
            span = {"start": part * length, "stop": (part + 1) * length}
            yield op(f"{name}:{part}" if part else name, "slice", *inputs, axis=axis, **span)
    elif kind == "StridedSlice":
        spans = list(zip(attrs["begin"], attrs["end"], attrs["strides"], strict=True))
        for axis, (start, stop, stride) in enumerate(spans):
            result = name if axis == len(spans) - 1 else f"{name}.{axis}"
            yield op(result, "slice", *inputs, axis=axis, start=start, stop=stop, step=stride)
            inputs = [result]
    else:
        raise DifferenceError(f"this script cannot translate {kind}")


def _request(case: Json) -> Json:
    ops, pins = [], {}
    for number, step in enumerate(case["ops"]):
        for each in _translated(f"t{number}", step):
            ops.append(each)
            if strategy := step["strategy"]:
                # Running statistics are not inputs of `batch_norm`.
                pins[each["name"]] = {"inputs": strategy[:3] if step["op"] == "BatchNorm" else strategy}
            if "out_strategy" in step:
                pins[each["name"]]["output"] = step["out_strategy"]
    indices = [step["inputs"][1] for step in case["ops"] if step["op"] == "Gather"]
    return with_loss(
        request(case["device_num"], case["inputs"], ops, pins, indices), case["ops"][-1]["output_shapes"][0]
    )


def _check_matmul(plan: Plan, name: str, step: Json) -> None:
    """Each rank must hold what MindSpore's device matrix gives it."""
    found, mesh = plan.ops[name], [*step["derived_dev_matrix"], step["derived_repeat"]]
    expect(f"the repeat of {name}", found.repeat, step["derived_repeat"])
    *batch, rows, inner, columns = range(len(mesh) - 1)
    right = [columns, inner] if step["attrs"]["transpose_b"] else [inner, columns]
    for printed, shape, last in zip(found.inputs, step["input_shapes"], ([rows, inner], right), strict=True):
        wanted = mapped_slices(mesh, [*batch, *last][-len(shape) :], shape)
        expect(f"the slices of an input of {name}", slices(plan, printed, shape), wanted)


def check_strategies(cases: list[Json], report: Report) -> None:
    for case in cases:
        with report.case(f"{case['id']} ({case.get('reason', 'accepted')})"):
            given = _request(case)
            if case.get("rejection_class") == "inconsistent":
                try:
                    shardwright.plan(given)
                except shardwright.StrategyError as error:
                    expect("the op that is refused", str(error).split(":")[0], f"t{case['rejected_op_index']}")
                    report.figures.append(f"{case['id']} is refused: {error}")
                    continue
                raise DifferenceError("it was accepted")
            gathers = (step for step in case["ops"] if step["op"] == "Gather")
            entries = min((step["input_shapes"][0][step["attrs"]["axis"]] for step in gathers), default=2)
            plan = checked_plan(given, entries)
            for name, pin in given["strategies"].items():
                if name in plan.ops:
                    expect(f"the strategy of {name}", list(map(list, plan.ops[name].strategy)), pin["inputs"])
            for number, step in enumerate(case["ops"]):
                if "derived_dev_matrix" in step:
                    _check_matmul(plan, f"t{number}", step)
