"""Ops that pick elements by index. Where the indexed dim is split, a device gives zero for indices that it lacks."""

from typing import Annotated, Any

from pydantic import Field

from planner.rules.registry import rule
from planner.rules.rule import Rule, checked_axes, numbered, require
from planner.tensors import TensorType


def _check_indices(indices: TensorType) -> None:
    require(indices.dtype in ("int32", "int64"), "the indices must be int32 or int64.")


def _splitting(table: TensorType) -> dict[str, Any]:
    return {"whole" if table.dtype == "bool" else "summed": ["entry"]}


@rule("embedding")
def embedding(table: TensorType, indices: TensorType, *, axis: int = 0, padding_index: int | None = None) -> Rule:
    """Replaces the table's dim `axis` by the dims of the indices. The entry `padding_index` gets no gradient."""
    _check_indices(indices)
    (axis,), dims = checked_axes(axis, table.rank), numbered(table.rank)
    picked = tuple(f"i{dim}" for dim in range(indices.rank))
    return Rule.of(
        [(*dims[:axis], "entry", *dims[axis + 1 :]), picked],
        dims[:axis] + picked + dims[axis + 1 :],
        [table, indices],
        "index",
        dtype=table.dtype,
        saves={0: (1,)},
        attrs={"axis": axis},
        **_splitting(table),
    )


@rule("gather")
def gather(x: TensorType, indices: TensorType, *, axis: int = -1) -> Rule:
    """`torch.gather`. Apart from `axis`, the input has the shape of the indices or broadcasts to it."""
    _check_indices(indices)
    (axis,), dims = checked_axes(axis, x.rank), numbered(x.rank)
    return Rule.of(
        [(*dims[:axis], "entry", *dims[axis + 1 :]), dims],
        dims,
        [x, indices],
        "index",
        dtype=x.dtype,
        broadcast=dims,
        saves={0: (1,)},
        attrs={"axis": axis},
        **_splitting(x),
    )


@rule("top_indices")
def top_indices(
    x: TensorType, *, k: Annotated[int, Field(ge=1)], axis: int = -1, largest: bool = True, stable: bool = False
) -> Rule:
    """The indices of `torch.topk`. Its values are a `gather` by them. With `stable`, the first of equals wins."""
    (axis,), dims = checked_axes(axis, x.rank), numbered(x.rank)
    require(k <= x.shape[axis], f"k is {k}, but there are {x.shape[axis]} elements.")
    output = (*dims[:axis], "k", *dims[axis + 1 :])
    return Rule.of(
        [dims], output, [x], "index", dtype="int64", sizes={"k": k}, whole=[dims[axis], "k"], attrs={"axis": axis}
    )
