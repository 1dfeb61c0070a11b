"""Convolution and pooling."""

from collections.abc import Sequence

from planner.frontends.builder import Value
from planner.frontends.onnx.operators.reductions import per_channel
from planner.frontends.onnx.operators.registry import Node, supported, translates

Sizes = Sequence[int]
Pairs = list[tuple[int, int]]


def _extents(kernel: Sizes, dilations: Sizes) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]


def _halved(totals: Sizes, auto_pad: str) -> Pairs:
    """SAME_UPPER puts the odd element at the end."""
    starts = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return [(start, total - start) for start, total in zip(starts, totals, strict=True)]


def _padding(x: Value, auto_pad: str, pads: Sizes, extents: Sizes, strides: Sizes) -> Pairs:
    count = x.rank - 2
    if not auto_pad.startswith("SAME"):
        return list(zip(pads[:count], pads[count:], strict=True)) if pads and auto_pad != "VALID" else [(0, 0)] * count
    dims = zip(x.shape[2:], extents, strides, strict=True)
    return _halved([max((-(-size // step) - 1) * step + extent - size, 0) for size, extent, step in dims], auto_pad)


def _with_bias(node: Node, result: Value, bias: Value | None) -> Value:
    return node.op("add", result, per_channel(node, bias, result)) if bias else result


@translates("Conv")
def conv(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    strides, dilations = (each or [1] * (x.rank - 2) for each in (strides, dilations))
    padding = _padding(x, auto_pad, pads, _extents(weight.shape[2:], dilations), strides)
    result = node.op("conv", x, weight, strides=strides, padding=padding, dilation=dilations, groups=group)
    return _with_bias(node, result, bias)


@translates("ConvTranspose")
def conv_transpose(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str,
    group: int,
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
    output_padding: Sizes = (),
) -> Value:
    strides, dilations = (each or [1] * (x.rank - 2) for each in (strides, dilations))
    extents, more = _extents(weight.shape[2:], dilations), output_padding or [0] * (x.rank - 2)
    if auto_pad.startswith("SAME"):
        totals = [extent + extra - step for extent, extra, step in zip(extents, more, strides, strict=True)]
        supported(node.version >= 11 and min(totals) >= 0, f"{auto_pad} with these strides or this opset")
        padding = _halved(totals, auto_pad)
    else:
        padding = _padding(x, auto_pad, pads, extents, strides)
    attrs = {"strides": strides, "padding": padding, "output_padding": more, "dilation": dilations, "groups": group}
    return _with_bias(node, node.op("conv_transpose", x, weight, **attrs), bias)


@translates("MaxPool AveragePool")
def pool(
    node: Node,
    x: Value,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    strides, dilations = (each or [1] * (x.rank - 2) for each in (strides, dilations))
    extents = _extents(kernel_shape, dilations)
    given = _padding(x, auto_pad, pads, extents, strides)
    padding = list(map(_rounded_up, x.shape[2:], extents, strides, given)) if ceil_mode else given
    window = {"kernel_size": kernel_shape, "strides": strides}
    if node.kind == "MaxPool":
        return node.op("max_pool", x, **window, padding=padding, dilation=dilations)
    supported(max(dilations) == 1, "a dilated average")
    if count_include_pad and padding != given:
        # The given padding counts, and what the last window reaches beyond it does not.
        x = node.op("pad", x, padding=[(0, 0), (0, 0), *given])
        beyond = [(0, new[1] - old[1]) for old, new in zip(given, padding, strict=True)]
        return node.op("avg_pool", x, **window, padding=beyond, count_include_pad=False)
    return node.op("avg_pool", x, **window, padding=padding, count_include_pad=bool(count_include_pad))


def _rounded_up(size: int, extent: int, stride: int, pair: tuple[int, int]) -> tuple[int, int]:
    """More padding at the end, for one more window, unless that window would start in the padding."""
    before, after = pair
    last_start = -(-(size + before + after - extent) // stride) * stride
    return (before, last_start + extent - size - before) if last_start < size + before else pair
