"""Reductions and normalisations."""

from planner.frontends.builder import Value
from planner.frontends.onnx.operators.registry import Node, Static, supported, translates
from planner.rules.rule import checked_axes


@translates("ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp ReduceProd")
def reduce(node: Node, x: Value, axes: Static | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
    kind = node.kind.removeprefix("Reduce")
    dims = checked_axes(node.ints(axes) or (() if noop_with_empty_axes else None), x.rank)

    def reduced(op: str, value: Value) -> Value:
        return node.op(op, value, axis=dims, keepdims=bool(keepdims)) if dims else value

    if kind == "Prod":
        # Exporters use it to count the elements of a shape.
        return node.constant(node.array(x).prod(dims, keepdims=bool(keepdims)), x.dtype)
    dtype = x.dtype
    if dtype == "float16" and kind in ("LogSumExp", "L2"):
        # Their sums overflow long before their results do.
        x = node.builder.cast(x, "float32")
    if kind == "LogSumExp":
        largest = node.op("max", x, axis=dims, keepdims=True) if dims else x
        largest = node.op("where", node.op("isinf", largest), node.builder.full((), 0, x.dtype), largest)
        logarithm = node.op("log", reduced("sum", node.op("exp", node.op("sub", x, largest))))
        result = node.op("add", logarithm, node.builder.reshape(largest, logarithm.shape))
    elif kind in ("L1", "L2", "SumSquare"):
        result = reduced("sum", node.op("abs", x) if kind == "L1" else node.op("mul", x, x))
        result = node.op("sqrt", result) if kind == "L2" else result
    else:
        result = reduced(kind.lower(), x)
    return node.builder.cast(result, dtype)


@translates("GlobalAveragePool GlobalMaxPool")
def global_pool(node: Node, x: Value) -> Value:
    return node.op("max" if "Max" in node.kind else "mean", x, axis=list(range(2, x.rank)), keepdims=True)


@translates("CumSum")
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    return node.builder.cast(node.op("cumsum", x, axis=node.number(axis)), x.dtype)


def _from(axis: int, x: Value) -> list[int]:
    return list(range(range(x.rank)[axis], x.rank))


@translates("Softmax LogSoftmax")
def softmax(node: Node, x: Value, *, axis: int) -> Value:
    """Before opset 13, it spans all dims from `axis` on."""
    op = "softmax" if node.kind == "Softmax" else "log_softmax"
    return node.op(op, x, axis=axis if node.version >= 13 else _from(axis, x))


@translates("LayerNormalization")
def layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float) -> Value:
    return node.op("layer_norm", x, scale, *filter(None, [bias]), axis=_from(axis, x), eps=epsilon)


@translates("RMSNormalization")
def rms_norm(node: Node, x: Value, scale: Value, *, axis: int, epsilon: float) -> Value:
    return node.builder.cast(node.op("rms_norm", x, scale, axis=_from(axis, x), eps=epsilon), scale.dtype)


def per_channel(node: Node, value: Value, x: Value) -> Value:
    """In the shape that broadcasts along dim 1 of `x`."""
    return node.builder.reshape(value, (value.size, *[1] * (x.rank - 2)))


@translates("BatchNormalization")
def batch_norm(
    node: Node, x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float, momentum: float
) -> Value:
    """With the stored statistics. Training mode is an attribute, or before opset 14 further results, and is refused."""
    supported(node.output_count == 1, "training mode")
    factor = node.op("mul", node.op("rsqrt", node.op("add", variance, scalar=epsilon)), scale)
    centred = node.op("sub", x, per_channel(node, mean, x))
    result = node.op("add", node.op("mul", centred, per_channel(node, factor, x)), per_channel(node, bias, x))
    return node.builder.cast(result, x.dtype)


@translates("InstanceNormalization GroupNormalization")
def group_norm(node: Node, x: Value, scale: Value, bias: Value, *, epsilon: float, num_groups: int = 0) -> Value:
    """Before opset 21, the scale and the bias have one element for each group instead of each channel."""
    builder, (batch, channels, *spatial) = node.builder, x.shape
    groups = num_groups or channels
    grouped = builder.reshape(x, (batch, groups, channels // groups, *spatial)) if num_groups else x
    result = node.op("layer_norm", grouped, axis=_from(2, grouped), eps=epsilon)
    result = result if node.version < 21 else builder.reshape(result, x.shape)
    result = node.op("add", node.op("mul", result, per_channel(node, scale, result)), per_channel(node, bias, result))
    return builder.reshape(result, x.shape)
