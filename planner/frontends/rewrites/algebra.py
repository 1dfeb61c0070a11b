"""Drops ops that change nothing, and folds integer and boolean constants."""

from planner.frontends.builder import Builder, Value
from planner.frontends.constants import BINARY, array_of, compact, progression, uniform

_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "logical_and": True, "logical_or": False}
_COMMUTATIVE = ("add", "mul", "logical_and", "logical_or")
_LOSSLESS = {
    "bool": ("uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
    "int32": ("int64",),
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def widens(value: Value) -> bool:
    """Whether the value is a cast that rounds nothing."""
    return value.op == "cast" and value.dtype in _LOSSLESS.get(value.input.dtype, ())


def drop_identity(builder: Builder, value: Value) -> Value:
    return value.input


def drop_detach(builder: Builder, value: Value) -> Value | None:
    return None if value.input.varying else value.input


def drop_double_negation(builder: Builder, value: Value) -> Value | None:
    return builder.cast(value.input.input, "bool") if value.input.op == "logical_not" else None


def merge_casts(builder: Builder, value: Value) -> Value | None:
    x = value.input
    if x.dtype == value.dtype:
        return x
    if x.op == "full" and x.type.is_float == value.type.is_float and (x["value"] in (0, 1) or widens(value)):
        return builder.full(x.shape, x["value"], value.dtype) if x.dtype != "float32" or x["value"] in (0, 1) else None
    return builder.cast(x.input, value.dtype) if widens(x) else None


def use_scalar(builder: Builder, value: Value) -> Value | None:
    """A uniform operand becomes the attr `scalar`."""
    if value.op not in BINARY or len(value.inputs) != 2 or value["reverse"]:
        return None
    for position in (1, 0):
        filled, other = value.inputs[position], value.inputs[1 - position]
        # A 16-bit tensor rounds its number, which an attr would not do.
        if (number := uniform(filled)) is None or (filled.dtype in ("float16", "bfloat16") and number not in (0, 1)):
            continue
        if filled.dtype == other.dtype or (filled.rank == 0 and other.rank > 0 and other.type.is_float):
            pair = (other, number) if position or value.op in _COMMUTATIVE else (number, other)
            return builder.expand(builder.binary(value.op, *pair), value.shape)
    return None


def drop_neutral(builder: Builder, value: Value) -> Value | None:
    if value.op == "dropout" and value["p"] == 0:
        return value.input
    if value.op not in _NEUTRAL or len(value.inputs) != 1 or (value["reverse"] and value.op not in _COMMUTATIVE):
        return None
    if value["scalar"] == _NEUTRAL[value.op]:
        return builder.cast(value.input, value.dtype)
    if value.op.startswith("logical") and value["scalar"] == (not _NEUTRAL[value.op]):
        return builder.full(value.shape, value["scalar"], "bool")
    return None


def known_condition(builder: Builder, value: Value) -> Value | None:
    condition, chosen, other = value.inputs
    if condition.op == "logical_not" and condition.input.dtype == "bool":
        return builder.op("where", condition.input, other, chosen)
    if (holds := uniform(condition)) is None:
        return None
    return builder.expand(builder.cast(chosen if holds else other, value.dtype), value.shape)


def pick_by_progression(builder: Builder, value: Value) -> Value | None:
    """Evenly spaced indices are a slice, and any index into a uniform table gives that table's number."""
    (table, indices), axis = value.inputs, value["axis"]
    if (number := uniform(table)) is not None:
        return builder.full(value.shape, number, value.dtype)
    found = progression(array_of(indices))
    if not found or value.attrs.get("padding_index") is not None or (value.op == "gather" and found[0] != axis):
        return None
    _, start, step = found
    if step < 1 or start < 0 or start + step * (indices.size - 1) >= table.shape[axis]:
        return None
    return builder.reshape(builder.slice(table, axis, start, start + step * indices.size, step), value.shape)


def fold(builder: Builder, value: Value) -> Value | None:
    """Floats are left to the kernels, whose rounding NumPy need not share."""
    if not value.constant or not value.inputs or value.op in ("reshape", "expand"):
        return None
    if value.op in ("transpose", "slice") and (number := uniform(value.input)) is not None:
        return builder.full(value.shape, number, value.dtype)
    if value.type.is_float or any(x.type.is_float and uniform(x) is None for x in value.inputs):
        return None
    array = array_of(value)
    return None if array is None else compact(builder, array, value.dtype)
