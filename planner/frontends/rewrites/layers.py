"""Recognises norms, rotary embeddings and activations that a model spells out in small ops."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from planner.frontends.builder import Builder, Value
from planner.frontends.constants import UNARY, Array, compute
from planner.frontends.rewrites.algebra import widens


def both_orders(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    """The operands of a commutative op, either way round; nothing if the value is another op."""
    if value.op == op and len(value.inputs) == 2:
        yield value.inputs[0], value.inputs[1]
        yield value.inputs[1], value.inputs[0]


def scalar_of(value: Value, op: str) -> float | None:
    """The number in `x op number`."""
    plain = value.op == op and len(value.inputs) == 1 and (op in ("add", "mul") or not value["reverse"])
    return value["scalar"] if plain else None


def _root(value: Value, inverse: bool) -> Value | None:
    """The x in sqrt(x), or in its reciprocal."""
    if value.op == ("rsqrt" if inverse else "sqrt") or scalar_of(value, "pow") == (-0.5 if inverse else 0.5):
        return value.input
    one_over = value.op == "div" and value["reverse"] and value["scalar"] == 1
    return _root(value.input, not inverse) if value.op == "reciprocal" or one_over else None


def rms_norm(builder: Builder, value: Value) -> Value | None:
    dividing = value.op == "div" and len(value.inputs) == 2
    for x, scale in [value.inputs] if dividing else both_orders(value, "mul"):
        shifted = _root(scale, inverse=not dividing)
        eps = scalar_of(shifted, "add") if shifted else None
        if not shifted or eps is None or eps < 0 or shifted.input.op != "mean" or not shifted.input["keepdims"]:
            continue
        square = shifted.input.input
        if scalar_of(square, "pow") == 2 or (square.op == "mul" and square.inputs == (square.input,) * 2):
            squared = square.input
            if squared.type == value.type and (squared is x or (widens(squared) and squared.input is x)):
                return builder.op("rms_norm", squared, axis=shifted.input["axis"], eps=eps)
    return None


def norm_in_own_dtype(builder: Builder, value: Value) -> Value | None:
    """`rms_norm` computes in float32 by itself, so the casts around it can go."""
    norm = value.input
    if norm.op == "rms_norm" and len(norm.inputs) == 1 and widens(norm.input) and norm.dtype == "float32":
        return builder.like(norm, norm.input.input) if norm.input.input.dtype == value.dtype else None
    return None


def norm_weight(builder: Builder, value: Value) -> Value | None:
    for norm, weight in both_orders(value, "mul"):
        if norm.op == "rms_norm" and len(norm.inputs) == 1 and weight.shape == norm.shape[-1:] and weight.type.is_float:
            return builder.like(norm, norm.input, weight)
    return None


def rope(builder: Builder, value: Value) -> Value | None:
    for straight, turned in both_orders(value, "add"):
        for rotated, sin in both_orders(turned, "mul"):
            for x, cos in both_orders(straight, "mul"):
                tables_fit = cos.shape[-1:] == sin.shape[-1:] == x.shape[-1:] and cos.dtype == sin.dtype
                if tables_fit and x.shape == value.shape and _rotates_halves(rotated, x):
                    return builder.op("rope", x, cos, sin)
    return None


def _rotates_halves(rotated: Value, x: Value) -> bool:
    if rotated.op != "concat" or len(rotated.inputs) != 2 or rotated["axis"] != x.rank - 1 or x.shape[-1] % 2:
        return False
    half = x.shape[-1] // 2
    return rotated.input.op == "neg" and all(
        part.op == "slice"
        and part.input is x
        and (part["axis"], part["start"], part["stop"], part["step"]) == (x.rank - 1, start, start + half, 1)
        for part, start in ((rotated.input.input, half), (rotated.inputs[1], 0))
    )


def loss_without_cast(builder: Builder, value: Value) -> Value | None:
    """The loss computes in float32 by itself, so no float32 copy of the logits need be kept."""
    logits = value.input
    if widens(logits) and logits.dtype == "float32" and logits.input.type.is_float:
        return builder.like(value, logits.input, *value.inputs[1:], dtype=value.dtype)
    return None


_ANALYTIC = ("add", "sub", "mul", "div", "pow", "neg", "exp", "tanh", "erf", "sigmoid")
_MAX_FORMULA_OPS = 12
_PROBES = np.linspace(-6.1, 6.3, 24)
_ACTIVATIONS: list[tuple[str, dict[str, Any], Array]] = [
    ("silu", {}, _PROBES * UNARY["sigmoid"](_PROBES)),
    ("gelu", {}, _PROBES / 2 * (1 + UNARY["erf"](_PROBES / math.sqrt(2)))),
    (
        "gelu",
        {"approximate": "tanh"},
        _PROBES / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_PROBES + 0.044715 * _PROBES**3))),
    ),
]


def activation(builder: Builder, value: Value) -> Value | None:
    """A short analytic formula of one tensor is known by its values, however its terms are arranged."""
    formula: list[Value] = []
    frontier = {value}
    while len(formula) < _MAX_FORMULA_OPS:
        latest = max(frontier, key=lambda operand: operand.serial)
        if latest.op not in _ANALYTIC or latest.type != value.type:
            return None
        formula.append(latest)
        frontier = (frontier - {latest}) | set(latest.inputs)
        if len(frontier) == 1 and len(formula) > 1 and (x := next(iter(frontier))).type == value.type:
            results = {x: _PROBES}
            with np.errstate(all="ignore"):
                for step in reversed(formula):
                    results[step] = compute(step, *(results[operand] for operand in step.inputs))
            for op, attrs, expected in _ACTIVATIONS:
                if np.abs(results[value] - expected).max() < 1e-7:
                    return builder.op(op, x, **attrs)
    return None
