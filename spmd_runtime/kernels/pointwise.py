"""Kernels that treat every element alike."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.rules import OUTPUT
from planner.rules.pointwise import Scalar
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.registry import Gradients, Pass, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site

aten = torch.ops.aten

UNARY: dict[str, tuple[Pass, Pass | None]] = {
    # The forward, and the gradient from the upstream and the one operand that the rule saves.
    "relu": (torch.relu, lambda upstream, y: aten.threshold_backward.default(upstream, y, 0)),
    "tanh": (torch.tanh, aten.tanh_backward.default),
    "sigmoid": (torch.sigmoid, aten.sigmoid_backward.default),
    "exp": (torch.exp, torch.mul),
    "sqrt": (torch.sqrt, lambda upstream, y: upstream / (2 * y)),
    "rsqrt": (torch.rsqrt, lambda upstream, y: -0.5 * upstream * y.pow(3)),
    "reciprocal": (torch.reciprocal, lambda upstream, y: -upstream * (y * y)),
    "silu": (functional.silu, aten.silu_backward.default),
    "gelu": (functional.gelu, aten.gelu_backward.default),
    "log": (torch.log, torch.div),
    "log1p": (torch.log1p, lambda upstream, x: upstream / (x + 1)),
    "sin": (torch.sin, lambda upstream, x: upstream * x.cos()),
    "cos": (torch.cos, lambda upstream, x: -upstream * x.sin()),
    "abs": (torch.abs, lambda upstream, x: upstream * x.sign()),
    "mish": (functional.mish, aten.mish_backward.default),
    "hardswish": (functional.hardswish, aten.hardswish_backward.default),
    "hardsigmoid": (functional.hardsigmoid, aten.hardsigmoid_backward.default),
    "leaky_relu": (
        lambda x, slope: functional.leaky_relu(x, slope),
        lambda upstream, x, slope: aten.leaky_relu_backward.default(upstream, x, slope, False),
    ),
    "softplus": (functional.softplus, None),
    "log_sigmoid": (functional.logsigmoid, None),
    "elu": (functional.elu, None),
    **{name: (getattr(torch, name), None) for name in ("erf", "floor", "ceil", "round", "sign", "clamp")},
}
OPERATORS: dict[str, Pass] = {
    "div": operator.truediv,
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
}
"""These take a Python number on either side, which PyTorch does not round to a 16-bit operand's dtype."""


def each_wanted(site: Site, *formulas: Callable[[Tensor, Saved], Tensor]) -> Pass:
    """A backward from one formula per input, which need not undo broadcasting or promotion."""
    chosen = [formula if wanted else None for formula, wanted in zip(formulas, site.wanted, strict=False)]

    def backward(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        return [formula and site.fit(position, formula(upstream, saved)) for position, formula in enumerate(chosen)]

    return backward


def _unchanged(upstream: Tensor, _: Saved) -> Tensor:
    return upstream


def _negated(upstream: Tensor, _: Saved) -> Tensor:
    return -upstream


@kernel(*UNARY)
def unary(site: Site, **attrs: Any) -> Passes:
    function, derivative = UNARY[site.rule.op]
    forward, dtype = partial(function, **attrs), site.dtype(OUTPUT)
    if not site.rule.operands[0].is_float:
        return Passes(lambda x: forward(x.to(dtype)))
    if derivative is None:
        return Passes(forward)
    (read,) = site.rule.saves[0]
    return Passes(forward, lambda upstream, saved, _: (derivative(upstream, saved[read], **attrs),), fresh=True)


@kernel("logical_not", "isnan", "isinf")
def predicate(site: Site) -> Passes:
    return Passes(getattr(torch, site.rule.op))


@kernel("identity")
def identity(site: Site) -> Passes:
    return Passes(lambda x: x, each_wanted(site, _unchanged))


@kernel("detach")
def detach(site: Site) -> Passes:
    return Passes(Tensor.detach)


@kernel("cast")
def cast(site: Site, *, dtype: str) -> Passes:
    target = site.dtype(OUTPUT)
    return Passes(lambda x: x.to(target), each_wanted(site, _unchanged), fresh=target != site.dtype(0))


@kernel("neg")
def negate(site: Site) -> Passes:
    return Passes(torch.neg, each_wanted(site, _negated), fresh=True)


@kernel("dropout")
def dropout(site: Site, *, p: float) -> Passes:
    def forward(draws: Draws, x: Tensor) -> Tensor:
        return draws.drop(x, p, site.rule.result.shape, site.spans[OUTPUT])

    return Passes(forward, lambda draws, upstream, *_: (forward(draws, upstream),))


@kernel("where")
def where(site: Site) -> Passes:
    backward = each_wanted(
        site,
        _unchanged,
        lambda upstream, saved: torch.where(saved[0], upstream, 0),
        lambda upstream, saved: torch.where(saved[0], 0, upstream),
    )
    return Passes(torch.where, backward, fresh=True)


def _binary(site: Site, scalar: Scalar | None, reverse: bool) -> Pass:
    op = site.rule.op
    # `torch.floor_divide` has no derivative.
    function = OPERATORS.get(op) or (
        partial(torch.div, rounding_mode="floor") if op == "floor_divide" else getattr(torch, op)
    )
    if scalar is None:
        return (lambda a, b: function(b, a)) if reverse else function
    constant: Scalar | Tensor = scalar
    if op not in OPERATORS and (reverse or op not in ("floor_divide", "remainder")):
        constant = torch.tensor(scalar, dtype=site.dtype(OUTPUT), device=site.device)
    return (lambda a: function(constant, a)) if reverse else (lambda a: function(a, constant))


@kernel("maximum", "minimum", "floor_divide", "remainder", "eq", "ne", "lt", "le", "gt", "ge")
@kernel("logical_and", "logical_or", "logical_xor")
def binary(site: Site, *, scalar: Scalar | None, reverse: bool) -> Passes:
    return Passes(_binary(site, scalar, reverse))


@kernel("add", "sub")
def add(site: Site, *, scalar: Scalar | None, reverse: bool) -> Passes:
    formulas = [_unchanged, _negated if site.rule.op == "sub" else _unchanged]
    return Passes(_binary(site, scalar, reverse), each_wanted(site, *formulas[:: -1 if reverse else 1]))


@kernel("mul")
def mul(site: Site, *, scalar: Scalar | None, reverse: bool) -> Passes:
    backward = each_wanted(
        site,
        lambda upstream, saved: upstream * (saved[1] if scalar is None else scalar),
        lambda upstream, saved: upstream * saved[0],
    )
    return Passes(_binary(site, scalar, reverse), backward, fresh=True)


@kernel("div")
def div(site: Site, *, scalar: Scalar | None, reverse: bool) -> Passes:
    backward = each_wanted(
        site,
        lambda upstream, saved: upstream / (saved[1] if scalar is None else scalar),
        lambda upstream, saved: -upstream * (saved[0] / saved[1] / saved[1]),
    )
    return Passes(_binary(site, scalar, reverse), None if reverse else backward)


@kernel("pow")
def power(site: Site, *, scalar: Scalar | None, reverse: bool) -> Passes:
    forward = _binary(site, scalar, reverse)
    if reverse or not scalar:
        return Passes(forward)
    return Passes(forward, lambda upstream, saved, _: (upstream * (scalar * saved[0].pow(scalar - 1)),), fresh=True)


def _rotated(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat((-second, first), -1)


@kernel("rope")
def rope(site: Site) -> Passes:
    """Works on halves in place, which saves the rotated copy and keeps the strides that attention prefers."""
    dtype, shape = site.dtype(OUTPUT), site.shape(OUTPUT)

    def turn(x: Tensor, cos: Tensor, into_first: Tensor, into_second: Tensor, sign: int) -> Tensor:
        result = (x.expand(shape) * cos).to(dtype)
        (first, second), (low, high) = x.chunk(2, -1), result.chunk(2, -1)
        low.addcmul_(second, into_first, value=-sign)
        high.addcmul_(first, into_second, value=sign)
        return result

    def forward(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        low, high = sin.chunk(2, -1)
        return turn(x, cos, low, high, 1)

    def turn_back(upstream: Tensor, saved: Saved) -> Tensor:
        low, high = saved[2].chunk(2, -1)
        return turn(upstream, saved[1], high, low, -1)

    backward = each_wanted(
        site,
        turn_back,
        lambda upstream, saved: upstream * saved[0],
        lambda upstream, saved: upstream * _rotated(saved[0]),
    )
    return Passes(forward, backward, lambda x, cos, sin: x * cos + _rotated(x) * sin, fresh=True)
