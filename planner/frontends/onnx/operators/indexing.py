"""Ops that pick elements by index. In ONNX, a negative index counts from the end."""

import numpy as np

from planner.frontends.builder import Value
from planner.frontends.onnx.operators.registry import Node, Static, supported, translates
from planner.frontends.onnx.operators.views import squeeze
from planner.frontends.onnx.stored import MAX_LISTED_ELEMENTS
from planner.frontends.picking import pick, scattered


def _from_start(node: Node, indices: Value, size: int) -> Value:
    array = node.known(indices) if indices.constant else None
    if array is not None and (array >= 0).all():
        return indices
    if array is not None and array.size <= MAX_LISTED_ELEMENTS:
        return node.constant(np.where(array < 0, array + size, array))
    return node.op("where", node.op("lt", indices, scalar=0), node.op("add", indices, scalar=size), indices)


@translates("Gather")
def gather(node: Node, x: Value, indices: Value, *, axis: int) -> Value:
    axis = range(x.rank)[axis]
    if indices.constant and indices.size == 1:
        start = range(x.shape[axis])[node.number(indices)]
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return node.builder.reshape(node.builder.slice(x, axis, start, start + 1), shape)
    return node.op("embedding", x, _from_start(node, indices, x.shape[axis]), axis=axis)


@translates("GatherElements")
def gather_elements(node: Node, x: Value, indices: Value, *, axis: int) -> Value:
    for dim, size in enumerate(indices.shape):
        x = x if dim == axis % x.rank else node.builder.slice(x, dim, 0, size)
    return node.op("gather", x, _from_start(node, indices, x.shape[axis]), axis=axis)


@translates("GatherND")
def gather_nd(node: Node, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    builder = node.builder
    by_dim = {dim: builder.arange(x.shape[dim], dim, indices.rank - 1) for dim in range(batch_dims)}
    shape = indices.shape[:-1]
    for place in range(indices.shape[-1]):
        index = squeeze(node, builder.slice(indices, -1, place, place + 1), [-1])
        # Exporters broadcast all indices to one shape, which hides those that only count through a dim.
        array = node.known(index) if index.constant else None
        index = index if array is None else node.constant(array)
        by_dim[batch_dims + place] = index.input if index.op == "expand" else index
    picked = pick(builder, x, {dim: builder.with_rank(index, len(shape)) for dim, index in by_dim.items()})
    return builder.expand(picked, (*shape, *x.shape[len(by_dim) :]))


@translates("ScatterND")
def scatter_nd(node: Node, x: Value, indices: Value, new: Value, *, reduction: str = "none") -> Value:
    supported(reduction in ("none", "add"), f"the reduction {reduction}")
    by_dim = [squeeze(node, node.builder.slice(indices, -1, dim, dim + 1), [-1]) for dim in range(indices.shape[-1])]
    args = [{"tensor": 0}, [{"tensor": 2 + dim} for dim in range(len(by_dim))], {"tensor": 1}, reduction == "add"]
    return scattered(node.builder, "index_put.default", args, x, new, *by_dim)


@translates("ScatterElements")
def scatter_elements(node: Node, x: Value, indices: Value, new: Value, *, axis: int, reduction: str = "none") -> Value:
    operands = (x, node.builder.cast(_from_start(node, indices, x.shape[axis]), "int64"), new)
    args = [{"tensor": 0}, axis, {"tensor": 1}, {"tensor": 2}]
    if reduction == "none":
        return scattered(node.builder, "scatter.src", args, *operands)
    kind = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(reduction)
    supported(kind, f"the reduction {reduction}")
    return scattered(node.builder, "scatter_reduce.two", [*args, kind], *operands)


@translates("TopK")
def top_k(node: Node, x: Value, k: Static, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    indices = node.op("top_indices", x, k=node.number(k), axis=axis, largest=bool(largest), stable=True)
    return node.op("gather", x, indices, axis=axis), indices


@translates("ArgMax ArgMin")
def arg_extremum(node: Node, x: Value, *, axis: int, keepdims: int) -> Value:
    supported(x.dtype != "bool", "a bool input")
    return node.op(node.kind.lower(), x, axis=axis, keepdims=bool(keepdims))
