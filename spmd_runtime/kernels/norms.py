"""Normalisations: PyTorch's fused kernels where a device holds whole rows, and one general form otherwise."""

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.reductions import Axes, reduced_count, total
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site, widened
from spmd_runtime.messages import AllReduce, Talk

aten = torch.ops.aten
Statistics = tuple[Tensor | None, Tensor]
"""The mean, where there is one, and the inverse of the standard deviation."""


def _general(site: Site, axes: Axes, eps: float, centred: bool, affine_shape: tuple[int, ...] | None = None) -> Passes:
    dtype, wide, count = site.dtype(0), widened(site.dtype(0)), reduced_count(site, axes)
    result_dtype, wanted = site.dtype(OUTPUT), (*site.wanted, False, False)

    def aligned(affine: Tensor) -> Tensor:
        return affine if affine_shape is None else affine.reshape(len(affine), *affine_shape)

    def of_affine(position: int, gradient: Tensor) -> Tensor:
        if affine_shape is not None:
            gradient = total(gradient, axes).reshape(-1)
        return site.fit(position, gradient)

    def reference(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        y = x.to(wide) - x.to(wide).mean(axes, keepdim=True) if centred else x.to(wide)
        y = y * torch.rsqrt(y.square().mean(axes, keepdim=True) + eps)
        y = y if centred else y.to(dtype)
        y = y if weight is None else y * aligned(weight)
        return (y if bias is None else y + aligned(bias)).to(result_dtype)

    def forward(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Talk[tuple[Tensor, Statistics]]:
        mean = None
        if centred:
            mean = (yield AllReduce(total(x, axes, wide))).div_(count)
            x = x - mean
        squares = yield AllReduce(torch.linalg.vector_norm(x, dim=axes, keepdim=True, dtype=wide).square_())
        inverse = squares.div_(count).add_(eps).rsqrt_()
        y = x.mul_(inverse) if centred else (x * inverse).to(dtype)
        y = y.to(torch.promote_types(y.dtype, result_dtype))
        y = y if weight is None else y.mul_(aligned(weight))
        return (y if bias is None else y.add_(aligned(bias))).to(result_dtype), (mean, inverse)

    def backward(upstream: Tensor, saved: Saved, statistics: Statistics) -> Talk[Gradients]:
        (mean, inverse), of_x = statistics, None
        normalised = saved[0] * inverse if mean is None else (saved[0] - mean).mul_(inverse)
        product = upstream * normalised
        of_weight = of_affine(1, product).clone() if wanted[1] else None
        of_bias = of_affine(2, upstream).clone() if wanted[2] else None
        if wanted[0]:
            weight = aligned(saved[1]) if len(site.wanted) > 1 else None
            sums = [total(product if weight is None else product.mul_(weight), axes, wide)]
            # The product has served, so its memory takes the gradient.
            scaled = product.copy_(upstream) if weight is None else torch.mul(upstream, weight, out=product)
            if centred:
                sums.append(total(scaled, axes, wide))
            means = (yield AllReduce(torch.stack(sums))).div_(count)
            scaled.addcmul_(normalised, means[0], value=-1)
            of_x = (scaled.sub_(means[1]) if centred else scaled).mul_(inverse).to(dtype)
        return (of_x, of_weight, of_bias)[: len(site.wanted)]

    return Passes(forward, backward, reference, fresh=True)


def _can_fuse(site: Site, affine_shape: tuple[int, ...]) -> bool:
    affine = range(1, len(site.wanted))
    return not site.communicates and all(
        site.shape(position) == affine_shape and site.dtype(position) == site.dtype(0) for position in affine
    )


def _row_shape(site: Site, axes: Axes) -> tuple[int, ...] | None:
    """The normalised dims, if the fused kernels apply to them."""
    first = len(site.shape(0)) - len(axes)
    return site.shape(0)[first:] if min(axes) == first and _can_fuse(site, site.shape(0)[first:]) else None


def _three_inputs(saved: Saved) -> Saved:
    return (*saved[:OUTPUT], None, None)[:3]


@kernel("layer_norm")
def layer_norm(site: Site, *, axis: Axes, eps: float) -> Passes:
    general, row, wanted = _general(site, axis, eps, True), _row_shape(site, axis), (*site.wanted, False, False)[:3]
    if row is None:
        return general

    def forward(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> tuple[Tensor, Statistics]:
        y, mean, inverse = torch.native_layer_norm(x, row, weight, bias, eps)
        return y, (mean, inverse)

    def backward(upstream: Tensor, saved: Saved, statistics: Statistics) -> Gradients:
        x, weight, bias = _three_inputs(saved)
        found: Gradients = aten.native_layer_norm_backward.default(upstream, x, row, *statistics, weight, bias, wanted)
        return found[: len(site.wanted)]

    return general._replace(forward=forward, backward=backward)


@kernel("rms_norm")
def rms_norm(site: Site, *, axis: Axes, eps: float) -> Passes:
    general, row, wanted = _general(site, axis, eps, False), _row_shape(site, axis), (*site.wanted, False)[:2]
    if row is None or site.device.type != "cuda":
        return general

    def forward(x: Tensor, weight: Tensor | None = None) -> tuple[Tensor, Tensor]:
        y, inverse = aten._fused_rms_norm.default(x, row, weight, eps)
        return y, inverse

    def backward(upstream: Tensor, saved: Saved, inverse: Tensor) -> Gradients:
        x, weight, _ = _three_inputs(saved)
        found: Gradients = aten._fused_rms_norm_backward.default(upstream, x, row, inverse, weight, wanted)
        return found[: len(site.wanted)]

    return general._replace(forward=forward, backward=backward)


@kernel("batch_norm")
def batch_norm(site: Site, *, channel_axis: int, eps: float) -> Passes:
    shape, wanted = site.shape(0), (*site.wanted, False, False)[:3]
    axes = tuple(dim for dim in range(len(shape)) if dim != channel_axis)
    general = _general(site, axes, eps, True, (1,) * (len(shape) - channel_axis - 1))
    if not _can_fuse(site, (shape[channel_axis],)):
        return general

    def forward(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> tuple[Tensor, Statistics]:
        y, mean, inverse = torch.native_batch_norm(x.movedim(channel_axis, 1), weight, bias, None, None, True, 0.0, eps)
        return y.movedim(1, channel_axis), (mean, inverse)

    def backward(upstream: Tensor, saved: Saved, statistics: Statistics) -> Gradients:
        x, weight, _ = _three_inputs(saved)
        of_x, *of_affine = aten.native_batch_norm_backward.default(
            upstream.movedim(channel_axis, 1),
            x.movedim(channel_axis, 1),
            weight,
            None,
            None,
            *statistics,
            True,
            eps,
            wanted,
        )
        return (of_x.movedim(1, channel_axis) if wanted[0] else None, *of_affine)[: len(site.wanted)]

    return general._replace(forward=forward, backward=backward)
