"""Arithmetic, comparisons, activations and casts."""

import math
from typing import Any

import torch

from planner.frontends.builder import Number, Value
from planner.frontends.pytorch.aten.registry import Call, translates

Operand = Value | Number
_RENAMED = {"min": "minimum", "max": "maximum", "true_divide": "div", "__floordiv__": "floor_divide"}
_LOGICAL = {"and": "logical_and", "or": "logical_or", "xor": "logical_xor", "not": "logical_not"}


@translates("neg relu tanh sigmoid exp sqrt rsqrt reciprocal silu log log1p sin cos erf mish hardswish hardsigmoid")
@translates("log_sigmoid abs floor ceil round sign logical_not isnan isinf detach")
def same_name(call: Call, x: Value, **options: Any) -> Value | None:
    return None if options else call.op(call.name, x)


@translates("to _to_copy type_as clone contiguous alias lift_fresh lift_fresh_copy resolve_conj resolve_neg positive")
def conversion(call: Call, x: Value, *args: Any, **options: Any) -> Value:
    return x


@translates("copy")
def copy(call: Call, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return call.builder.expand(call.tensor(source), call.shape)


@translates("mul true_divide pow maximum minimum floor_divide remainder eq ne lt le gt ge")
@translates("logical_and logical_or logical_xor")
def binary(call: Call, left: Operand, right: Operand) -> Value:
    op = _RENAMED.get(call.name, call.name)
    if (
        isinstance(left, Value)
        and left.op == "random"
        and left["distribution"] == "uniform"
        and (op, right) == ("lt", 0)
    ):
        # Stochastic depth compares a draw with its rate, and branches on the answer even when the rate is zero.
        return call.builder.full(call.shape, False, "bool")
    if call.dtype == "bool" and op in ("mul", "minimum", "maximum"):
        op = "logical_or" if op == "maximum" else "logical_and"
    return call.builder.binary(op, left, right)


@translates("add sub rsub")
def add(call: Call, left: Operand, right: Operand, alpha: Number = 1) -> Value:
    if call.name == "rsub":
        left, right = right, left
    if alpha != 1:
        right = call.builder.binary("mul", right, alpha) if isinstance(right, Value) else right * alpha
    return call.builder.binary("logical_or" if call.dtype == "bool" else call.name.removeprefix("r"), left, right)


@translates("div")
def div(call: Call, left: Operand, right: Operand, *, rounding_mode: str | None = None) -> Value:
    builder = call.builder
    if rounding_mode != "trunc":
        return builder.binary("floor_divide" if rounding_mode else "div", left, right)
    left, right = call.tensor(left), call.tensor(right)
    size = call.op("floor_divide", call.op("abs", left), call.op("abs", right))
    return call.op("mul", size, call.op("mul", call.op("sign", left), call.op("sign", right)))


@translates("__and__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor bitwise_not")
def bitwise(call: Call, *operands: Operand) -> Value | None:
    if call.dtype != "bool":
        return None
    return call.op(_LOGICAL[call.name.strip("_").removeprefix("bitwise_")], *map(call.tensor, operands))


@translates("where")
def where(call: Call, condition: Value, chosen: Operand, other: Operand) -> Value:
    return call.op("where", call.builder.cast(condition, "bool"), call.tensor(chosen), call.tensor(other))


@translates("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, value: Operand) -> Value:
    return where(call, mask, value, x)


@translates("clamp clip clamp_min")
def clamp(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value | None:
    if not isinstance(min, Value) and not isinstance(max, Value):
        return call.op("clamp", x, **{key: bound for key, bound in (("min", min), ("max", max)) if bound is not None})
    if any(isinstance(operand, Value) and operand.varying for operand in (x, min, max)):
        # Who gets the gradient of a tie differs between releases of PyTorch, so it is left to decide.
        return None
    x = x if min is None else call.op("where", call.builder.binary("lt", x, min), call.tensor(min), x)
    return x if max is None else call.op("where", call.builder.binary("gt", x, max), call.tensor(max), x)


@translates("clamp_max")
def clamp_max(call: Call, x: Value, bound: Operand) -> Value | None:
    return clamp(call, x, None, bound)


@translates("hardtanh")
def hardtanh(call: Call, x: Value, low: Number = -1, high: Number = 1) -> Value:
    """Unlike `clamp`, it passes no gradient at its bounds, where zero padding and zero biases often put an input."""
    inside = call.op("logical_and", call.op("gt", x, scalar=low), call.op("lt", x, scalar=high))
    return call.op("where", inside, x, call.op("clamp", call.builder.detach(x), min=low, max=high))


@translates("relu6")
def relu6(call: Call, x: Value) -> Value:
    return hardtanh(call, x, 0, 6)


@translates("gelu")
def gelu(call: Call, x: Value, *, approximate: str = "none") -> Value:
    return call.op("gelu", x, **({} if approximate == "none" else {"approximate": approximate}))


@translates("leaky_relu")
def leaky_relu(call: Call, x: Value, slope: float = 0.01) -> Value:
    return call.op("leaky_relu", x, slope=slope)


@translates("elu")
def elu(call: Call, x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value | None:
    return call.op("mul", call.op("elu", x, alpha=alpha), scalar=scale) if input_scale == 1 else None


@translates("softplus")
def softplus(call: Call, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = call.op("mul", x, scalar=beta)
    smooth = call.op("div", call.op("softplus", scaled), scalar=beta)
    return smooth if threshold >= 20 else call.op("where", call.op("gt", scaled, scalar=threshold), x, smooth)


@translates("_prelu_kernel")
def prelu(call: Call, x: Value, slope: Value) -> Value:
    return call.op("where", call.op("gt", x, scalar=0), x, call.op("mul", x, slope))


@translates("glu")
def glu(call: Call, x: Value, dim: int = -1) -> Value:
    half = call.shape[dim]
    return call.op(
        "mul", call.builder.slice(x, dim, 0, half), call.op("sigmoid", call.builder.slice(x, dim, half, None))
    )


@translates("isfinite")
def isfinite(call: Call, x: Value) -> Value:
    return (
        call.op("lt", call.op("abs", x), scalar=math.inf) if x.type.is_float else call.builder.full(x.shape, 1, "bool")
    )


@translates("nan_to_num")
def nan_to_num(
    call: Call, x: Value, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Value:
    if not x.type.is_float:
        return x
    largest = torch.finfo(getattr(torch, x.dtype)).max
    fills = ((call.op("isnan", x), nan, 0.0), (call.op("eq", x, scalar=math.inf), high, largest))
    for found, given, default in (*fills, (call.op("eq", x, scalar=-math.inf), low, -largest)):
        x = where(call, found, default if given is None else given, x)
    return x


@translates("dropout")
def dropout(call: Call, x: Value, p: float, train: bool) -> Value:
    return call.op("dropout", x, p=p) if train else x


@translates("feature_dropout")
def feature_dropout(call: Call, x: Value, p: float, train: bool) -> Value:
    ones = call.builder.full(x.shape[:2] + (1,) * (x.rank - 2), 1, x.dtype)
    return call.op("mul", x, dropout(call, ones, p, train))


@translates("fill_diagonal_")
def fill_diagonal(call: Call, x: Value, value: Number, wrap: bool = False) -> Value | None:
    if x.rank != 2 or wrap:
        return None
    return where(call, call.op("eq", *(call.builder.arange(x.shape[dim], dim, 2) for dim in (0, 1))), value, x)


@translates("tril triu")
def triangle(call: Call, x: Value, diagonal: int = 0) -> Value:
    rows, columns = call.builder.arange(x.shape[-2], 0, 2), call.builder.arange(x.shape[-1], 1, 2)
    kept = call.op("le" if call.name == "tril" else "ge", columns, call.op("add", rows, scalar=diagonal))
    return call.op("logical_and", kept, x) if x.dtype == "bool" else where(call, kept, x, 0)
