"""Reductions, normalisations and losses."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from planner.frontends.builder import Value
from planner.frontends.pytorch.aten import pointwise
from planner.frontends.pytorch.aten.registry import Call, translates
from planner.rules.rule import checked_axes

Dims = int | Sequence[int] | None
_REDUCTIONS = ("none", "mean", "sum")


def _axes(x: Value, dims: Dims) -> tuple[int, ...]:
    return checked_axes(None if dims in ((), []) or not x.rank else dims, x.rank)


def _reduce(call: Call, op: str, x: Value, dims: Dims, keepdims: bool, **attrs: Any) -> Value:
    return call.op(op, x, axis=_axes(x, dims), **({"keepdims": True} if keepdims else {}), **attrs) if x.rank else x


@translates("sum mean amax amin")
def reduce(call: Call, x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _reduce(call, call.name.removeprefix("a"), call.tensor(x) if dtype else x, dims, keepdim)


@translates("any all")
def any_or_all(call: Call, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _reduce(call, "max" if call.name == "any" else "min", call.builder.cast(x, "bool"), dims, keepdim)


@translates("max min")
def extremum(call: Call, x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Value | list[Value]:
    if isinstance(dim, Value):
        return pointwise.binary(call, x, dim)
    if dim is None:
        return _reduce(call, call.name, x, None, False)
    x = x if x.rank else call.builder.reshape(x, (1,))
    # The gradient goes to the one element that was picked, even among ties.
    picked = call.op(f"arg{call.name}", x, axis=dim, keepdims=True)
    return [call.builder.reshape(value, call.shape) for value in (call.op("gather", x, picked, axis=dim), picked)]


@translates("argmax argmin")
def arg_extremum(call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    flat = call.builder.reshape(x, (x.size,)) if dim is None else x
    return call.builder.reshape(call.op(call.name, flat, axis=dim or 0, keepdims=keepdim), call.shape)


def _power(call: Call, x: Value, exponent: float) -> Value:
    """Of what is never negative. As in PyTorch's norms, a zero gets no gradient, where its own would be infinite."""
    if not x.varying or exponent >= 1:
        return call.op("pow", x, scalar=exponent)
    zero = call.op("eq", x, scalar=0)
    powered = call.op("pow", call.op("where", zero, call.builder.full((), 1, x.dtype), x), scalar=exponent)
    return call.op("where", zero, call.builder.full((), 0 if exponent > 0 else math.inf, x.dtype), powered)


@translates("var std var_mean std_mean")
def variance(call: Call, x: Value, *args: Any, correction: float | None = None, keepdim: bool = False) -> list[Value]:
    if call.overload == "default":
        args = (None, *args)
    given: list[Any] = [*args, *(None, True, keepdim)[len(args) :]]
    dims, unbiased, keepdim = given
    found = _reduce(call, "var", x, dims, keepdim, correction=int(unbiased) if correction is None else correction)
    results = [
        _power(call, found, 0.5) if call.name.startswith("std") else found,
        _reduce(call, "mean", x, dims, keepdim),
    ]
    return results[: len(call.results)]


@translates("linalg_vector_norm norm")
def norm(
    call: Call, x: Value, order: float | None = 2, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    x, order = call.tensor(x), 2 if order is None else order
    if math.isinf(order):
        return _reduce(call, "max" if order > 0 else "min", call.op("abs", x), dims, keepdim)
    if order in (0, 1):
        return _reduce(call, "sum", call.op("abs", x) if order else call.op("ne", x, scalar=0), dims, keepdim)
    x = call.builder.cast(x, "float64" if x.dtype == "float64" else "float32")
    total = _reduce(call, "sum", _power(call, x if order == 2 else call.op("abs", x), order), dims, keepdim)
    return _power(call, total, 1 / order)


@translates("logsumexp")
def logsumexp(call: Call, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    x = call.tensor(x)
    top = _reduce(call, "max", call.builder.detach(x), dims, True)
    top = pointwise.where(call, call.op("isinf", top), 0, top)
    total = _reduce(call, "sum", call.op("exp", call.op("sub", x, top)), dims, keepdim)
    return call.op("add", call.op("log", total), call.builder.reshape(top, call.shape))


@translates("softmax log_softmax _softmax _log_softmax cumsum")
def along_dim(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    x = call.tensor(x) if call.results[0].is_float else x
    return call.op(call.name.lstrip("_"), x, axis=dim % x.rank)


def _affine(call: Call, x: Value, weight: Value | None, bias: Value | None) -> list[Value]:
    """The optional inputs of a norm, in which a bias needs a weight before it."""
    if bias and not weight:
        weight = call.builder.full(bias.shape, 1, bias.dtype)
    return [x, *(operand for operand in (weight, bias) if operand)]


@translates("layer_norm")
def layer_norm(
    call: Call,
    x: Value,
    shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    return call.op(
        "layer_norm", *_affine(call, x, weight, bias), axis=list(range(x.rank - len(shape), x.rank)), eps=eps
    )


@translates("rms_norm")
def rms_norm(
    call: Call, x: Value, shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(torch.float64 if x.dtype == "float64" else torch.float32).eps if eps is None else eps
    return call.op("rms_norm", *_affine(call, x, weight, None), axis=list(range(x.rank - len(shape), x.rank)), eps=eps)


@translates("group_norm")
def group_norm(
    call: Call,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    cudnn: bool = True,
) -> Value:
    builder = call.builder
    channels = (groups,) if groups == x.shape[1] else (groups, x.shape[1] // groups)
    x, *affine = _affine(call, builder.reshape(x, (x.shape[0], *channels, *x.shape[2:])), weight, bias)
    affine = [builder.reshape(operand, channels + (1,) * (len(call.shape) - 2)) for operand in affine]
    return builder.reshape(call.op("layer_norm", x, *affine, axis=list(range(2, x.rank)), eps=eps), call.shape)


@translates("batch_norm instance_norm")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Value:
    builder = call.builder
    if not training:
        assert mean and variance
        scale = call.op("rsqrt", call.op("add", variance, scalar=eps))
        scale = call.op("mul", scale, weight) if weight else scale
        mean, scale = (builder.reshape(value, (value.size,) + (1,) * (x.rank - 2)) for value in (mean, scale))
        scaled = call.op("mul", call.op("sub", x, mean), scale)
        return call.op("add", scaled, builder.reshape(bias, scale.shape)) if bias else scaled
    by_instance = call.name == "instance_norm"
    for position, op, running in ((3, "mean", mean), (4, "var", variance)):
        if running:
            axes = [*([] if by_instance else [0]), *range(2, x.rank)]
            seen = call.op(op, builder.cast(builder.detach(x), running.dtype), axis=axes)
            seen = call.op("mul", call.op("mean", seen, axis=0) if by_instance else seen, scalar=momentum)
            call.writes[position] = call.op("add", call.op("mul", running, scalar=1 - momentum), seen)
    if by_instance:
        return group_norm(call, x, x.shape[1], weight, bias, eps)
    return call.op("batch_norm", *_affine(call, x, weight, bias), eps=eps)


def _reduced(call: Call, losses: Value, reduction: int) -> Value:
    return _reduce(call, _REDUCTIONS[reduction], losses, None, False) if reduction else losses


@translates("cross_entropy_loss nll_loss_nd nll_loss nll_loss2d")
def cross_entropy(
    call: Call,
    x: Value,
    labels: Value,
    weight: Value | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Value | None:
    builder, axis = call.builder, min(x.rank - 1, 1)
    from_logits = call.name == "cross_entropy_loss"
    if not from_logits and x.op == "log_softmax" and x["axis"] == (axis,):
        x, from_logits = x.input, True
    if weight and (smoothing or labels.type.is_float):
        return None
    attrs: dict[str, Any] = {"axis": axis, "ignore_index": ignore_index} | (
        {"label_smoothing": smoothing} if smoothing else {}
    )
    if from_logits and not weight:
        return call.op("cross_entropy", x, labels, reduction=_REDUCTIONS[reduction], **attrs)
    counted = call.op("ne", labels, scalar=ignore_index)
    classes = call.op("mul", labels, counted)
    if from_logits:
        losses = call.op("cross_entropy", x, labels, reduction="none", **attrs)
    else:
        picked = call.op("gather", x, builder.reshape(classes, (*x.shape[:axis], 1, *x.shape[axis + 1 :])), axis=axis)
        losses = pointwise.where(call, counted, call.op("neg", builder.reshape(picked, labels.shape)), 0)
    weights = call.op("mul", call.op("embedding", weight, classes), counted) if weight else call.tensor(counted)
    total = _reduced(call, call.op("mul", losses, weights) if weight else losses, 2 * bool(reduction))
    return call.op("div", total, _reduced(call, weights, 2)) if reduction == 1 else total


@translates("mse_loss")
def mse_loss(call: Call, x: Value, target: Value, reduction: int = 1) -> Value:
    if reduction == 1 and x.shape == target.shape:
        return call.op("mse_loss", x, target)
    return _reduced(call, call.op("pow", call.op("sub", x, target), scalar=2), reduction)


@translates("smooth_l1_loss huber_loss")
def huber_loss(call: Call, x: Value, target: Value, reduction: int = 1, knee: float = 1.0) -> Value:
    distance = call.op("abs", call.op("sub", x, target))
    if knee:
        near = call.op("div", call.op("pow", distance, scalar=2), scalar=2 * knee)
        distance = call.op(
            "where", call.op("lt", distance, scalar=knee), near, call.op("sub", distance, scalar=knee / 2)
        )
    return _reduced(call, call.op("mul", distance, scalar=knee if call.name == "huber_loss" else 1), reduction)


@translates("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call, x: Value, target: Value, weight: Value | None = None, positive: Value | None = None, reduction: int = 1
) -> Value:
    log_chance = call.op("log_sigmoid", x)
    if positive:
        boost = call.op("add", call.op("mul", call.op("sub", positive, scalar=1), target), scalar=1)
        log_chance = call.op("mul", log_chance, boost)
    losses = call.op("sub", call.op("mul", call.builder.binary("sub", 1, target), x), log_chance)
    return _reduced(call, call.op("mul", losses, weight) if weight else losses, reduction)


@translates("binary_cross_entropy")
def binary_cross_entropy(call: Call, x: Value, target: Value, weight: Value | None = None, reduction: int = 1) -> Value:
    arguments = [{"tensor": 0}, {"tensor": 1}, None, 0]
    losses = call.op(
        "aten",
        x,
        target,
        name="aten::binary_cross_entropy.default",
        args=arguments,
        notation="..., ... -> ...",
        dtype=call.dtype,
    )
    return _reduced(call, call.op("mul", losses, weight) if weight else losses, reduction)
