"""Reductions and softmax. Those with a split stat factor reduce their statistics across devices."""

import math
from typing import Literal

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site, widened
from spmd_runtime.messages import AllReduce, Talk

Axes = tuple[int, ...]
Extremum = Literal["max", "min"]


def total(x: Tensor, axes: Axes, dtype: torch.dtype | None = None) -> Tensor:
    """A new tensor that keeps the dims. PyTorch would read no axes as all of them."""
    return x.sum(axes, keepdim=True, dtype=dtype) if axes else x.to(dtype or x.dtype, copy=True)


def extreme(x: Tensor, axes: Axes, kind: Extremum) -> Tensor:
    """A new tensor that keeps the dims, of at least 32 bits. An empty tile gives a value that never wins."""
    dtype = torch.promote_types(x.dtype, torch.float32 if x.is_floating_point() else torch.int32)
    if not x.numel():
        low, high = (-math.inf, math.inf) if x.is_floating_point() else _integer_range(x.dtype)
        return x.new_full(_kept_shape(x.shape, axes), low if kind == "max" else high, dtype=dtype)
    if not axes:
        return x.to(dtype, copy=True)
    return (x.amax if kind == "max" else x.amin)(axes, keepdim=True).to(dtype)


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _kept_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(1 if dim in axes else size for dim, size in enumerate(shape))


def reduced_count(site: Site, axes: Axes) -> int:
    return math.prod(site.rule.operands[0].shape[dim] for dim in axes)


@kernel("sum", "mean")
def sum_(site: Site, *, axis: Axes, keepdims: bool, count: int = 1) -> Passes:
    dtype, kept = site.dtype(OUTPUT), _kept_shape(site.shape(0), axis)

    def forward(x: Tensor) -> Tensor:
        if count == 1:
            return total(x, axis, dtype).reshape(site.shape(OUTPUT))
        return (total(x, axis, widened(dtype)) / count).to(dtype).reshape(site.shape(OUTPUT))

    def backward(upstream: Tensor, *_: object) -> Gradients:
        return ((upstream if count == 1 else upstream / count).reshape(kept).expand(site.shape(0)),)

    return Passes(forward, backward)


@kernel("var")
def variance(site: Site, *, axis: Axes, keepdims: bool, correction: float) -> Passes:
    dtype, count, kept = site.dtype(OUTPUT), reduced_count(site, axis), _kept_shape(site.shape(0), axis)
    freedom = max(count - correction, 0)

    def forward(x: Tensor) -> Talk[tuple[Tensor, Tensor]]:
        mean = (yield AllReduce(total(x, axis, widened(dtype)))) / count
        squares = yield AllReduce(total((x - mean).square(), axis))
        return (squares / freedom).to(dtype).reshape(site.shape(OUTPUT)), mean

    def backward(upstream: Tensor, saved: Saved, mean: Tensor) -> Talk[Gradients]:
        yield from ()
        return (((saved[0] - mean) * (2 * upstream.reshape(kept).to(mean.dtype) / freedom)).to(dtype),)

    return Passes(forward, backward, fresh=True)


@kernel("max", "min")
def extremum(site: Site, *, axis: Axes, keepdims: bool) -> Passes:
    kind: Extremum = "max" if site.rule.op == "max" else "min"
    dtype, kept = site.dtype(OUTPUT), _kept_shape(site.shape(0), axis)

    def forward(x: Tensor) -> Talk[Tensor]:
        return (yield AllReduce(extreme(x, axis, kind), kind)).to(dtype).reshape(site.shape(OUTPUT))

    def backward(upstream: Tensor, saved: Saved, _: None) -> Talk[Gradients]:
        winners = saved[0] == saved[OUTPUT].reshape(kept)
        ties = yield AllReduce(total(winners, axis, torch.float32))
        return ((upstream.reshape(kept) / ties).to(dtype) * winners,)

    return Passes(forward, backward, fresh=True)


@kernel("argmax", "argmin")
def arg_extremum(site: Site, *, axis: int, keepdims: bool) -> Passes:
    kind: Extremum = "max" if site.rule.op == "argmax" else "min"
    search = getattr(torch, site.rule.op)

    def local(x: Tensor, keep: bool) -> Tensor:
        found: Tensor = search(x.to(torch.uint8) if x.dtype == torch.bool else x, axis, keep)
        return found

    if not site.communicates:
        return Passes(lambda x: local(x, keepdims))
    positions, size = site.positions(0, axis), site.rule.operands[0].shape[axis]

    def forward(x: Tensor) -> Talk[Tensor]:
        mine = extreme(x, (axis,), kind)
        is_number = ~mine.isnan()
        if mine.is_floating_point():
            # As in PyTorch, a NaN wins, also over an infinity. Backends do not agree on how it compares.
            mine = mine.where(is_number, math.inf if kind == "max" else -math.inf)
        best = yield AllReduce(mine.clone(), kind)
        index = positions[local(x, True)] if x.numel() else torch.full_like(mine, size, dtype=torch.int64)
        claim = index.add_(is_number, alpha=size).masked_fill_(mine != best, 2 * size)
        return (yield AllReduce(claim, "min")).remainder_(size).reshape(site.shape(OUTPUT))

    return Passes(forward)


@kernel("softmax", "log_softmax")
def softmax(site: Site, *, axis: Axes) -> Passes:
    dtype, is_log = site.dtype(OUTPUT), site.rule.op == "log_softmax"
    if len(axis) == 1 and not site.communicates:
        fused = getattr(torch, site.rule.op)
        derivative = getattr(torch.ops.aten, f"_{site.rule.op}_backward_data").default
        return Passes(
            lambda x: fused(x, axis[0]),
            lambda upstream, saved, _: (derivative(upstream, saved[OUTPUT], axis[0], dtype),),
            fresh=True,
        )

    def forward(x: Tensor) -> Talk[Tensor]:
        shifted = x - (yield AllReduce(extreme(x.detach(), axis, "max"), "max"))
        powers = shifted.exp()
        denominator = yield AllReduce(total(powers, axis))
        return (shifted - denominator.log() if is_log else powers / denominator).to(dtype)

    def backward(upstream: Tensor, saved: Saved, _: None) -> Talk[Gradients]:
        result = saved[OUTPUT].to(widened(dtype))
        if is_log:
            return ((upstream - result.exp() * (yield AllReduce(total(upstream, axis, result.dtype)))).to(dtype),)
        return ((result * (upstream - (yield AllReduce(total(upstream * result, axis))))).to(dtype),)

    return Passes(forward, backward, fresh=True)


@kernel("cumsum")
def cumsum(site: Site, *, axis: int) -> Passes:
    return Passes(lambda x: x.cumsum(axis), lambda upstream, *_: (upstream.flip(axis).cumsum(axis).flip(axis),))
