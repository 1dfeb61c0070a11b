"""Runs ops on [batch, sequence, ...] where the model flattened those dims.

Only the outermost of merged dims can be cut. The flattening reshape moves down through each op, until it meets the
reshape that undoes it.
"""

import math
from typing import Any

from planner.frontends.builder import Builder, Value
from planner.rules import OUTPUT
from planner.tensors import MAX_RANK

_BY_AXIS = ("softmax", "log_softmax", "layer_norm", "rms_norm", "cumsum", "top_indices", "gather", "slice", "concat")
_REDUCING = ("sum", "mean", "max", "min", "var", "argmax", "argmin", "cross_entropy", "mse_loss")
_OTHERS = ("matmul", "embedding", "expand", "transpose")


def merged_dims(value: Value) -> tuple[int, ...] | None:
    """The dims that a reshape merged into its first."""
    if value.op != "reshape" or not value.rank or value.shape[0] < 2 or value.constant:
        return None
    before = value.input.shape
    count = next((count for count in range(len(before) + 1) if math.prod(before[:count]) == value.shape[0]), 0)
    return before[:count] if count > 1 else None


def keep_leading_dims(builder: Builder, value: Value) -> Value | None:
    rule = value.rule
    elementwise = value.family == "pointwise" and value.op not in ("aten", "custom")
    if not rule or not (elementwise or value.op in (*_BY_AXIS, *_REDUCING, *_OTHERS)):
        return None
    for position, x in enumerate(value.inputs):
        if (leading := merged_dims(x)) and (factor := rule.dims[position][0]):
            break
    else:
        return None
    reduced = value.op in ("sum", "mean", "mse_loss", "cross_entropy") and factor in rule.summed
    if (
        any(factor in dims[1:] for dims in rule.dims)
        or not (reduced or rule.dims[OUTPUT][:1] == (factor,))
        or factor in rule.whole | rule.stat
        or any(dim == 0 for _, dim in rule.windows)
        or max(value.rank, *(other.rank for other in value.inputs)) + len(leading) > MAX_RANK
        or (value.op == "matmul" and not _multiplies_by_rows(value, position))
    ):
        return None
    inputs = []
    for dims, other in zip(rule.dims, value.inputs, strict=False):
        if dims[:1] == (factor,):
            other = builder.reshape(other, leading + other.shape[1:])
        elif value.op == "gather":
            other = builder.with_rank(other, other.rank + len(leading) - 1)
        inputs.append(other)
    return builder.reshape(builder.like(value, *inputs, **_shifted_attrs(value, leading)), value.shape)


def _multiplies_by_rows(value: Value, position: int) -> bool:
    """Whether the merged dim is a batch dim of the product, or the rows of its left matrix."""
    x = value.inputs[position]
    return x.rank > 2 or (position == 0 and x.rank == 2 and not value["transpose_a"])


def _shifted_attrs(value: Value, leading: tuple[int, ...]) -> dict[str, Any]:
    def shifted(dims: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(new for dim in dims for new in ([dim + len(leading) - 1] if dim else range(len(leading))))

    if value.op == "expand":
        return {"shape": leading + value.shape[1:]}
    if value.op == "transpose":
        return {"perm": shifted(value["perm"])}
    if value.op not in (*_BY_AXIS, *_REDUCING, "embedding") or value.op == "mse_loss":
        return {}
    if value.op == "embedding" and value["axis"] == 0:
        return {}
    axis = value["axis"]
    return {"axis": shifted((axis,))[0] if isinstance(axis, int) else shifted(axis)}
