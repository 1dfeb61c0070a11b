"""Convolution, pooling and upsampling."""

from collections.abc import Callable, Sequence
from typing import Any

from planner.frontends.builder import Value
from planner.frontends.pytorch.aten.registry import Call, translates

Sizes = Sequence[int]


def _per_dim(sizes: Sizes, count: int) -> list[int]:
    return list(sizes) * (count if len(sizes) == 1 else 1)


def _batched(call: Call, x: Value, count: int, run: Callable[[Value], Value]) -> Value:
    return call.builder.reshape(run(call.builder.with_rank(x, count + 2)), call.shape)


@translates("convolution")
def convolution(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    count = weight.rank - 2
    attrs = {"strides": strides, "padding": padding, "dilation": dilation}
    attrs |= {"output_padding": output_padding} if transposed else {}
    attrs = {name: attr if isinstance(attr, str) else _per_dim(attr, count) for name, attr in attrs.items()}
    op = "conv_transpose" if transposed else "conv"
    result = _batched(call, x, count, lambda images: call.op(op, images, weight, **attrs, groups=groups))
    return call.op("add", result, call.builder.reshape(bias, (bias.size,) + (1,) * count)) if bias else result


@translates("conv1d conv2d conv3d")
def conv(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    strides: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Value:
    return convolution(call, x, weight, bias, strides, padding, dilation, False, (), groups)


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    call: Call,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    strides: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Value:
    return convolution(call, x, weight, bias, strides, padding, dilation, True, output_padding, groups)


def _pool_window(
    call: Call, x: Value, kernel: Sizes, strides: Sizes, padding: Sizes, dilation: Sizes
) -> dict[str, Any]:
    """With `ceil_mode`, the last window reaches past the padding, which is the same as more padding at the end."""
    count = int(call.name[-2])
    kernel, strides, padding, dilation = (
        _per_dim(sizes, count) for sizes in (kernel, strides or kernel, padding, dilation)
    )
    reaches = [
        (size - 1) * s + (k - 1) * d + 1
        for size, s, k, d in zip(call.shape[-count:], strides, kernel, dilation, strict=True)
    ]
    pairs = [
        (pad, max(pad, reach - size - pad)) for pad, reach, size in zip(padding, reaches, x.shape[-count:], strict=True)
    ]
    return {"kernel_size": kernel, "strides": strides, "padding": pairs}


@translates("max_pool1d max_pool2d max_pool3d")
def max_pool(
    call: Call,
    x: Value,
    kernel: Sizes,
    strides: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Value:
    count, attrs = int(call.name[-2]), _pool_window(call, x, kernel, strides, padding, dilation)
    return _batched(
        call, x, count, lambda images: call.op("max_pool", images, **attrs, dilation=_per_dim(dilation, count))
    )


@translates("avg_pool1d avg_pool2d avg_pool3d")
def avg_pool(
    call: Call,
    x: Value,
    kernel: Sizes,
    strides: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Value | None:
    attrs = _pool_window(call, x, kernel, strides, padding, (1,))
    overhangs = any(before != after for before, after in attrs["padding"])
    if divisor or (overhangs and count_include_pad and any(padding)):
        return None
    attrs["count_include_pad"] = count_include_pad and not overhangs
    return _batched(call, x, int(call.name[-2]), lambda images: call.op("avg_pool", images, **attrs))


@translates("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def adaptive_avg_pool(call: Call, x: Value, sizes: Sizes) -> Value | None:
    count = int(call.name[-2])
    pairs = list(zip(x.shape[-count:], call.shape[-count:], strict=True))
    if all(new == 1 for _, new in pairs):
        return call.op("mean", x, axis=list(range(x.rank - count, x.rank)), keepdims=True)
    if any(old % new for old, new in pairs):
        return None
    return _batched(
        call, x, count, lambda images: call.op("avg_pool", images, kernel_size=[old // new for old, new in pairs])
    )


@translates("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
@translates("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")
def upsample_nearest(call: Call, x: Value, sizes: Sizes | None, *scales: Any) -> Value | None:
    given = (scales[0] or ()) if call.overload == "vec" else scales
    if any(new % old for new, old in zip(call.shape, x.shape, strict=True)) or any(
        scale and scale % 1 for scale in given
    ):
        return None
    return call.op("repeat_elements", x, repeats=[new // old for new, old in zip(call.shape, x.shape, strict=True)])
