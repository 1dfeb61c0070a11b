"""Reductions, normalisations and losses. All can be split along the dims that they reduce.

Where a split stat factor is missing from the result, every device of the group gets the whole result and its whole
gradient. Means carry their divisor as the attr `count`, so it stays global under any split.
"""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.rules.pointwise import Probability, floating
from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Extra, Rule, Statistic, aligned, checked_axes, numbered, require
from planner.tensors import DType, TensorType, promote

Axes = int | tuple[int, ...]
Count = Annotated[int, Field(ge=0)] | None
Epsilon = Annotated[float, Field(ge=0)]
Reduction = Literal["mean", "sum", "none"]


def _reduce(x: TensorType, axis: Axes | None, keepdims: bool, kind: str, **traits: Any) -> Rule:
    axes, dims = checked_axes(axis, x.rank), numbered(x.rank)
    output = [None if dim in axes else factor for dim, factor in enumerate(dims) if keepdims or dim not in axes]
    traits[kind] = [dims[dim] for dim in axes]
    return Rule.of([dims], output, [x], "reduction", attrs={"axis": axes, **traits.pop("attrs", {})}, **traits)


def _count(x: TensorType, axis: Axes | None, count: int | None) -> dict[str, int]:
    return {"count": math.prod(x.shape[dim] for dim in checked_axes(axis, x.rank)) if count is None else count}


@rule("sum")
def sum_(x: TensorType, *, axis: Axes | None = None, keepdims: bool = False) -> Rule:
    dtype = x.dtype if x.is_float else "int64"
    return _reduce(x, axis, keepdims, "summed", dtype=dtype, linear=((0,),), saves={0: ()})


@rule("mean")
def mean(x: TensorType, *, axis: Axes | None = None, keepdims: bool = False, count: Count = None) -> Rule:
    attrs = _count(x, axis, count)
    return _reduce(x, axis, keepdims, "summed", dtype=floating(x.dtype), linear=((0,),), saves={0: ()}, attrs=attrs)


@rule("var")
def variance(x: TensorType, *, axis: Axes | None = None, keepdims: bool = False, correction: float = 1) -> Rule:
    axes = checked_axes(axis, x.rank)
    means = Extra(tuple(factor for dim, factor in enumerate(numbered(x.rank)) if dim not in axes), 4)
    statistics = (Statistic(), Statistic())
    return _reduce(x, axis, keepdims, "stat", dtype=floating(x.dtype), statistics=statistics, kept=(means,))


@rule("max", "min")
def extremum(x: TensorType, *, axis: Axes | None = None, keepdims: bool = False) -> Rule:
    """Ties share the gradient evenly, as in `torch.amax`."""
    statistics = (Statistic(), Statistic(phase="backward"))
    return _reduce(x, axis, keepdims, "stat", statistics=statistics, saves={0: (0, OUTPUT)})


@rule("argmax", "argmin")
def arg_extremum(x: TensorType, *, axis: int = -1, keepdims: bool = False) -> Rule:
    """The first of tied indices wins."""
    statistics = (Statistic(), Statistic(2))
    attrs = {"axis": checked_axes(axis, x.rank)[0]}
    return _reduce(x, axis, keepdims, "stat", dtype="int64", statistics=statistics, attrs=attrs)


@rule("softmax", "log_softmax")
def softmax(x: TensorType, *, axis: Axes = -1) -> Rule:
    axes, dims = checked_axes(axis, x.rank), numbered(x.rank)
    require(axes and x.is_float, "it needs a floating-point input and at least one axis.")
    return Rule.of(
        [dims],
        dims,
        [x],
        "reduction",
        stat=[dims[dim] for dim in axes],
        saves={0: (OUTPUT,)},
        attrs={"axis": axes},
        statistics=(Statistic(), Statistic(), Statistic(phase="backward")),
    )


def _norm(
    x: TensorType, affine: list[TensorType], inputs: list[Any], axes: tuple[int, ...], centred: bool, **traits: Any
) -> Rule:
    require(axes and x.is_float, "it needs a floating-point input and at least one axis.")
    dims = numbered(x.rank)
    rows = tuple(factor for dim, factor in enumerate(dims) if dim not in axes)
    statistics = (*[Statistic()] * (1 + centred), Statistic(1 + centred, "backward"))
    found = Rule.of(
        [dims, *inputs],
        dims,
        [x, *affine],
        "reduction",
        dtype=promote(x, *affine),
        broadcast=dims,
        stat=[dims[dim] for dim in axes],
        statistics=statistics,
        kept=(Extra(rows, 4 + 4 * centred),),
        passes=(1, 1.5),
        **traits,
    )
    require(found.result.shape == x.shape, "the weight and bias must broadcast to the input.")
    return found


@rule("layer_norm")
def layer_norm(
    x: TensorType,
    weight: TensorType | None = None,
    bias: TensorType | None = None,
    *,
    axis: Axes = -1,
    eps: Epsilon = 1e-5,
) -> Rule:
    """Normalises over any dims. The weight and bias broadcast from the right."""
    axes, affine = checked_axes(axis, x.rank), [operand for operand in (weight, bias) if operand]
    return _norm(
        x, affine, [aligned(numbered(x.rank), operand) for operand in affine], axes, True, attrs={"axis": axes}
    )


@rule("rms_norm")
def rms_norm(x: TensorType, weight: TensorType | None = None, *, axis: Axes = -1, eps: Epsilon = 1e-6) -> Rule:
    """Normalises in at least float32, rounds to the input's dtype, and then scales."""
    axes, affine = checked_axes(axis, x.rank), [weight] if weight else []
    return _norm(
        x, affine, [aligned(numbered(x.rank), operand) for operand in affine], axes, False, attrs={"axis": axes}
    )


@rule("batch_norm")
def batch_norm(
    x: TensorType,
    weight: TensorType | None = None,
    bias: TensorType | None = None,
    *,
    channel_axis: int = 1,
    eps: Epsilon = 1e-5,
) -> Rule:
    """Normalises each channel by the statistics of the global batch. Running statistics are buffers with updates."""
    (channel,), affine = checked_axes(channel_axis, x.rank), [operand for operand in (weight, bias) if operand]
    axes = tuple(dim for dim in range(x.rank) if dim != channel)
    return _norm(x, affine, [[numbered(x.rank)[channel]]] * len(affine), axes, True, attrs={"channel_axis": channel})


@rule("mse_loss")
def mse_loss(prediction: TensorType, target: TensorType, *, count: Count = None) -> Rule:
    require(prediction.shape == target.shape, "the prediction and the target must have the same shape.")
    dims, operands = numbered(prediction.rank), [prediction, target]
    attrs = _count(prediction, None, count)
    return Rule.of(
        [dims, dims], [], operands, "reduction", dtype=floating(promote(*operands)), summed=dims, attrs=attrs
    )


@rule("cross_entropy")
def cross_entropy(
    logits: TensorType,
    labels: TensorType,
    divisor: TensorType | None = None,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: Probability = 0.0,
    dtype: DType | None = None,
) -> Rule:
    """Labels are class indices or, in the logits' shape, probabilities. It computes in at least float32.

    A mean divides by the scalar `divisor`. The planner adds that input, as the number of labels that are not ignored in
    the global batch, so a kernel never sees a mean without it.
    """
    (axis,), dims = checked_axes(axis, logits.rank), numbered(logits.rank)
    require(logits.is_float, "the logits must be floating point.")
    require(divisor is None or reduction == "mean", "only a mean takes a divisor.")
    tokens = dims[:axis] + dims[axis + 1 :]
    operands = [logits, labels, *([divisor] if divisor else [])]
    inputs = [dims, dims if labels.is_float else tokens, ()][: len(operands)]
    everything = tuple(range(len(operands)))
    return Rule.of(
        inputs,
        tokens if reduction == "none" else [],
        operands,
        "reduction",
        dtype=dtype or logits.dtype,
        summed=() if reduction == "none" else tokens,
        stat=[dims[axis]],
        statistics=(Statistic(), Statistic(3)),
        saves={0: everything, 1: everything},
        kept=(Extra(tokens, 8),),
        passes=(4, 3),
        attrs={"axis": axis},
    )


@rule("cumsum")
def cumsum(x: TensorType, *, axis: int = -1) -> Rule:
    (axis,), dims = checked_axes(axis, x.rank), numbered(x.rank)
    dtype = x.dtype if x.is_float else "int64"
    return Rule.of([dims], dims, [x], "reduction", dtype=dtype, whole=[dims[axis]], saves={0: ()}, attrs={"axis": axis})
