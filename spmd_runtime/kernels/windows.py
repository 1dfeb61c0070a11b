"""Convolution and pooling. A device holds the window that its outputs need, and pads what lies outside the tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from planner.rules import OUTPUT
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, by_autograd, kernel
from spmd_runtime.kernels.site import Site, widened
from spmd_runtime.kernels.views import reframe, undoing

Sizes = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]
Convolve = Callable[[Tensor, Tensor, Sequence[Any], Sizes], Tensor]
"""From the input, the weight, the other arguments of `torch.convolution`, and the result's shape."""


def _convolve(x: Tensor, weight: Tensor, arguments: Sequence[Any], shape: Sizes) -> Tensor:
    return torch.convolution(x, weight, None, *arguments)


class _BackwardOnly(torch.autograd.Function):
    """A convolution that skips its forward, so that autograd can undo the padding and cropping around it cheaply."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, arguments: Sequence[Any], shape: Sizes) -> Tensor:
        context.save_for_backward(x, weight)
        context.arguments = arguments
        return x.new_zeros(()).expand(shape)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        wanted = (*context.needs_input_grad[:2], False)
        gradients = torch.ops.aten.convolution_backward.default(
            *upstream, *context.saved_tensors, None, *context.arguments, wanted
        )
        return (*gradients[:2], None, None)


def _convolution(site: Site, run: Callable[[Convolve, Tensor, Tensor], Tensor]) -> Passes:
    return Passes(partial(run, _convolve), by_autograd(site, partial(run, _BackwardOnly.apply)), fresh=True)


def _order(letters: str, first: str, spatial: str) -> tuple[Sizes, Sizes]:
    """The permutation to PyTorch's order of dims, and its inverse."""
    order = tuple(map(letters.index, first + spatial))
    return order, tuple(map(order.index, range(len(order))))


def _in_order(weight: Tensor, order: Sizes) -> Tensor:
    """PyTorch's plain CPU kernel fails on some permuted weights, even where only dims of size 1 moved."""
    weight = weight.permute(order)
    return weight.reshape(-1).view(weight.shape)


def _spatial(data_format: str) -> str:
    return data_format.replace("N", "").replace("C", "")


def _needed(site: Site, dim: int, stride: int, before: int, extent: int, gap: int = 1) -> tuple[int, int]:
    """The frame of the input that gives the output's tile without further padding."""
    start, stop = site.span(OUTPUT, dim)
    return site.span(0, dim)[0] * gap + before - start * stride, (stop - start - 1) * stride + extent


def _spread(x: Tensor, dim: int, gap: int) -> Tensor:
    """Puts `gap - 1` zeros after each element."""
    return reframe(x.unsqueeze(dim + 1), {dim + 1: (0, gap)}).flatten(dim, dim + 1)


@kernel("conv")
def conv(
    site: Site,
    *,
    data_format: str,
    kernel_format: str,
    strides: Sizes,
    padding: Pairs,
    dilation: Sizes,
    input_dilation: Sizes,
    groups: int,
) -> Passes:
    order, back = _order(data_format, "NC", _spatial(data_format))
    weight_order, _ = _order(kernel_format, "OI", _spatial(data_format))
    frames, native_padding = {}, [0] * len(strides)
    for place, (stride, step, gap) in enumerate(zip(strides, dilation, input_dilation, strict=True)):
        dim, (first_tap, end_tap) = order[2 + place], site.span(1, weight_order[2 + place])
        extent = (end_tap - first_tap - 1) * step + 1
        offset, length = _needed(site, dim, stride, padding[place][0] - first_tap * step, extent, gap)
        held = site.shape(0)[dim] * gap
        if held and offset >= 0 and 0 <= held + 2 * offset - length < stride:
            native_padding[place] = offset
        else:
            frames[2 + place] = offset, length

    out_per_group, in_per_group = (site.rule.operands[1].shape[dim] for dim in weight_order[:2])
    out_per_group //= groups
    (first, end), inputs = site.span(1, weight_order[0]), slice(*site.span(1, weight_order[1]))
    local_groups = -(-end // out_per_group) - first // out_per_group
    # A tile that starts or ends inside a group is filled up to whole groups with zero weights.
    filled = (first % out_per_group, local_groups * out_per_group) if local_groups > 1 else (0, end - first)
    arguments = strides, native_padding, dilation, False, [0] * len(strides), local_groups
    batch, _, *positions = (site.shape(OUTPUT)[dim] for dim in order)

    def run(convolve: Convolve, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = x.permute(order), reframe(_in_order(weight, weight_order), {0: filled})
        if groups > 1 and weight.shape[1] != in_per_group:
            x = x.unflatten(1, (local_groups, in_per_group))[:, :, inputs].flatten(1, 2)
        for dim, gap in enumerate(input_dilation, 2):
            x = _spread(x, dim, gap) if gap > 1 else x
        result = convolve(reframe(x, frames), weight, arguments, (batch, filled[1], *positions))
        return reframe(result, {1: (-filled[0], end - first)}).permute(back)

    return _convolution(site, run)


@kernel("conv_transpose")
def conv_transpose(
    site: Site,
    *,
    data_format: str,
    kernel_format: str,
    strides: Sizes,
    padding: Pairs,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Passes:
    if 0 in site.shape(0):
        return Passes(lambda *_: site.zeros(OUTPUT))
    order, back = _order(data_format, "NC", _spatial(data_format))
    weight_order, _ = _order(kernel_format, "IO", _spatial(data_format))
    frames, native_padding, shape = {}, [], [site.shape(OUTPUT)[dim] for dim in order]
    for place, (stride, step) in enumerate(zip(strides, dilation, strict=True)):
        dim, taps = order[2 + place], site.shape(1)[weight_order[2 + place]]
        (first, end), (start, stop) = site.span(0, dim), site.span(OUTPUT, dim)
        offset, produced = (
            first * stride - padding[place][0] - start,
            (end - first - 1) * stride + (taps - 1) * step + 1,
        )
        trimmed = max(min(-offset, offset + produced - (stop - start)), 0)
        native_padding.append(trimmed)
        frames[2 + place], shape[2 + place] = (offset + trimmed, stop - start), produced - 2 * trimmed
    local_groups = site.shape(0)[order[1]] // site.rule.sizes["I"] if groups > 1 else 1
    arguments = strides, native_padding, dilation, True, [0] * len(strides), local_groups

    def run(convolve: Convolve, x: Tensor, weight: Tensor) -> Tensor:
        result = convolve(x.permute(order), _in_order(weight, weight_order), arguments, tuple(shape))
        return reframe(result, frames).permute(back)

    return _convolution(site, run)


def _pool_frames(
    site: Site, order: Sizes, kernel_size: Sizes, strides: Sizes, padding: Pairs, dilation: Sizes
) -> dict[int, tuple[int, int]]:
    return {
        2 + place: _needed(site, order[2 + place], stride, padding[place][0], (size - 1) * step + 1)
        for place, (size, stride, step) in enumerate(zip(kernel_size, strides, dilation, strict=True))
    }


@kernel("max_pool")
def max_pool(
    site: Site, *, kernel_size: Sizes, strides: Sizes, padding: Pairs, dilation: Sizes, data_format: str
) -> Passes:
    order, back = _order(data_format, "NC", _spatial(data_format))
    frames = _pool_frames(site, order, kernel_size, strides, padding, dilation)
    pool, shape = getattr(functional, f"max_pool{len(strides)}d"), tuple(site.shape(0)[dim] for dim in order)
    padded_shape = (*shape[:2], *(length for _, length in frames.values()))

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        padded = reframe(x.permute(order), frames, -torch.inf)
        result, winners = pool(padded, kernel_size, strides, 0, dilation, return_indices=True)
        return result.permute(back), winners

    def backward(upstream: Tensor, saved: Saved, winners: Tensor) -> Gradients:
        gradient = upstream.new_zeros(padded_shape)
        gradient.flatten(2).scatter_add_(2, winners.flatten(2), upstream.permute(order).flatten(2))
        return (reframe(gradient, undoing(frames, shape)).permute(back),)

    return Passes(forward, backward, fresh=True)


@kernel("avg_pool")
def avg_pool(
    site: Site, *, kernel_size: Sizes, strides: Sizes, padding: Pairs, count_include_pad: bool, data_format: str
) -> Passes:
    order, back = _order(data_format, "NC", _spatial(data_format))
    frames = _pool_frames(site, order, kernel_size, strides, padding, (1,) * len(strides))
    pool, dtype = getattr(functional, f"avg_pool{len(strides)}d"), site.dtype(OUTPUT)
    # PyTorch has no 16-bit 3-D kernel on the CPU.
    working = widened(dtype) if len(strides) == 3 else dtype

    def average(x: Tensor) -> Tensor:
        result: Tensor = pool(reframe(x.to(working), frames), kernel_size, strides)
        return result

    def forward(x: Tensor) -> Tensor:
        x = x.permute(order)
        result = average(x) if count_include_pad else average(x) / average(x.new_ones((1, 1, *x.shape[2:])))
        return result.to(dtype).permute(back)

    return Passes(forward)


@kernel("repeat_elements")
def repeat_elements(site: Site, *, repeats: Sizes) -> Passes:
    sources = {
        dim: site.positions(OUTPUT, dim) // count - site.span(0, dim)[0]
        for dim, count in enumerate(repeats)
        if count > 1
    }

    def forward(x: Tensor) -> Tensor:
        for dim, source in sources.items():
            x = x.index_select(dim, source)
        return x

    return Passes(forward)
