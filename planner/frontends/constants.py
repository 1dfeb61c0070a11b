"""Computes constants with NumPy, for shape arithmetic, masks and branches that depend on no data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from planner.frontends.builder import Builder, Number, Value

Array = NDArray[Any]
MAX_COMPUTED_ELEMENTS = 1 << 22

UNARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "floor", "ceil", "round", "sign", "sqrt", "exp", "log", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "cos", "logical_not", "isnan", "isinf")},
    **dict.fromkeys(("identity", "detach", "cast"), np.asarray),
    "neg": np.negative,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
BINARY: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "maximum", "minimum", "floor_divide", "remainder")},
    **{name: getattr(np, name) for name in ("logical_and", "logical_or", "logical_xor")},
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.true_divide,
    "pow": np.power,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _pad(value: Value, x: Array) -> Array:
    kept = x[
        tuple(
            slice(max(-low, 0), size - max(-high, 0))
            for (low, high), size in zip(value["padding"], x.shape, strict=True)
        )
    ]
    return np.pad(kept, np.maximum(value["padding"], 0), constant_values=value["value"])


def _reducing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, x: function(x, axis=value["axis"], keepdims=value["keepdims"])


_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: _reducing(getattr(np, name)) for name in ("sum", "mean", "max", "min", "argmax", "argmin")},
    "full": lambda value: np.broadcast_to(value["value"], value.shape),
    "arange": lambda value: value["start"] + value["step"] * np.arange(value["length"]),
    "constant": lambda value: np.reshape(value["values"], value.shape),
    "reshape": lambda value, x: x.reshape(value.shape),
    "expand": lambda value, x: np.broadcast_to(x, value.shape),
    "transpose": lambda value, x: x.transpose(value["perm"]),
    "slice": lambda value, x: x[
        (slice(None),) * value["axis"] + (slice(value["start"], value["stop"], value["step"]),)
    ],
    "concat": lambda value, *parts: np.concatenate(parts, value["axis"]),
    "pad": _pad,
    "where": lambda value, *operands: np.where(*operands),
    "clamp": lambda value, x: np.clip(x, value["min"], value["max"]),
    "cumsum": lambda value, x: np.cumsum(x, value["axis"]),
    "embedding": lambda value, table, indices: np.take(table, indices, value["axis"]),
    "gather": lambda value, x, indices: np.take_along_axis(x, indices, value["axis"]),
}


def compute(value: Value, *operands: Array) -> Array:
    """The op of `value` on arrays, before rounding to its dtype."""
    if value.op in UNARY:
        return np.asarray(UNARY[value.op](*operands))
    if value.op in BINARY:
        pair = operands if len(operands) == 2 else (operands[0], value["scalar"])
        return np.asarray(BINARY[value.op](*(reversed(pair) if value["reverse"] else pair)))
    return np.asarray(_OTHERS[value.op](value, *operands))


def array_of(value: Value) -> Array | None:
    """The elements of a constant, or None if they are unknown or too many."""
    waiting = [value]
    while waiting:
        top = waiting[-1]
        known = top.op in UNARY or top.op in BINARY or top.op in _OTHERS
        if not (top.constant and known and top.dtype != "bfloat16" and top.size <= MAX_COMPUTED_ELEMENTS):
            top.facts.setdefault("array", None)
        elif "array" not in top.facts:
            if missing := [operand for operand in top.inputs if "array" not in operand.facts]:
                waiting += missing
                continue
            top.facts["array"] = _computed(top)
        waiting.pop()
    array: Array | None = value.facts["array"]
    return array


def _computed(value: Value) -> Array | None:
    operands = [operand.facts["array"] for operand in value.inputs]
    if any(operand is None for operand in operands):
        return None
    try:
        with np.errstate(all="ignore"):
            return compute(value, *operands).astype(value.dtype, copy=False)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        # Where NumPy is stricter than PyTorch, the op stays in the graph.
        return None


def uniform(value: Value) -> Number | None:
    """The number that fills a value, if it is made that way."""
    while value.op in ("expand", "reshape"):
        value = value.input
    return value["value"] if value.op == "full" else None


def progression(array: Array | None) -> tuple[int, int, int] | None:
    """The dim, start and step of integers that change evenly along their only long dim."""
    if array is None or array.dtype.kind != "i" or array.size < 2 or array.size not in array.shape:
        return None
    line = array.reshape(-1).astype(np.int64, copy=False)
    first, last = int(line[0]), int(line[-1])
    step = int(line[1]) - first
    # NumPy's differences wrap around, so the ends are compared as Python's integers.
    is_even = last - first == step * (len(line) - 1) and abs(last - first) < 2**63 and (np.diff(line) == step).all()
    return (array.shape.index(array.size), first, step) if is_even else None


def compact(builder: Builder, array: Array, dtype: str) -> Value | None:
    """A uniform array or a progression as an op that does not list its elements."""
    if array.size == 0 or (array == array.flat[0]).all():
        return builder.full(array.shape, array.flat[0].item() if array.size else 0, dtype)
    if found := progression(array):
        attrs = {"start": found[1], "step": found[2], "dtype": dtype}
        given = {name: attr for name, attr in attrs.items() if attr != {"start": 0, "step": 1, "dtype": "int64"}[name]}
        return builder.reshape(builder.op("arange", length=array.size, **given), array.shape)
    return None


def from_array(builder: Builder, array: Array, dtype: str) -> Value:
    """A constant, stored once along every dim in which it repeats, so that it has no batch dim of its own."""
    shape = array.shape
    for axis in range(array.ndim if array.size else 0):
        if (array == (first := array.take([0], axis))).all():
            array = first
    stored = compact(builder, array, dtype)
    return builder.expand(
        stored or builder.op("constant", shape=array.shape, values=array.ravel().tolist(), dtype=dtype), shape
    )
