"""Kernels that rearrange elements."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from planner.rules import OUTPUT
from planner.rules.pointwise import Scalar
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site

Frames = Mapping[int, tuple[int, int]]
"""By dim: where a tensor's first element goes in the result, and the result's length."""


def reframe(x: Tensor, frames: Frames, fill: Scalar = 0) -> Tensor:
    """Crops and pads, by any amounts. It is a view if nothing is padded."""
    padding = [0] * (2 * x.dim())
    for dim, (offset, length) in frames.items():
        start = min(max(-offset, 0), x.shape[dim])
        count = min(max(length - offset, start), x.shape[dim]) - start
        before = min(max(offset, 0), length)
        if count != x.shape[dim]:
            x = x.narrow(dim, start, count)
        padding[2 * dim : 2 * dim + 2] = length - before - count, before
    return functional.pad(x, padding[::-1], value=fill) if any(padding) else x


def undoing(frames: Frames, shape: tuple[int, ...]) -> Frames:
    """The frames of the gradient, for an input of the given shape."""
    return {dim: (-offset, shape[dim]) for dim, (offset, _) in frames.items()}


@kernel("transpose")
def transpose(site: Site, *, perm: tuple[int, ...]) -> Passes:
    inverse = tuple(map(perm.index, range(len(perm))))
    return Passes(lambda x: x.permute(perm), lambda upstream, *_: (upstream.permute(inverse),))


@kernel("reshape")
def reshape(site: Site, *, shape: tuple[int, ...]) -> Passes:
    before, after = site.shape(0), site.shape(OUTPUT)
    return Passes(lambda x: x.reshape(after), lambda upstream, *_: (upstream.reshape(before),))


@kernel("expand")
def expand(site: Site, *, shape: tuple[int, ...]) -> Passes:
    local = site.shape(OUTPUT)
    return Passes(lambda x: x.expand(local), lambda upstream, *_: (site.fit(0, upstream),))


@kernel("slice")
def slice_(site: Site, *, axis: int, start: int, stop: int, step: int) -> Passes:
    low, high = site.span(OUTPUT, axis)
    first = start + low * step - site.span(0, axis)[0]
    taken = (*[slice(None)] * axis, slice(first, first + (high - low) * step, step))

    def backward(upstream: Tensor, *_: object) -> Gradients:
        if site.shape(0) == site.shape(OUTPUT):
            return (upstream,)
        gradient = site.zeros(0)
        gradient[taken] = upstream
        return (gradient,)

    return Passes(lambda x: x[taken], backward)


@kernel("concat")
def concat(site: Site, *, axis: int) -> Passes:
    dtype, (low, high) = site.dtype(OUTPUT), site.span(OUTPUT, axis)
    frames, lengths, begin = [], [], 0
    for position, operand in enumerate(site.rule.operands):
        first, end = max(low, begin), begin + operand.shape[axis]
        lengths.append(max(min(high, end) - first, 0))
        frames.append({axis: (begin + site.span(position, axis)[0] - first, lengths[-1])})
        begin = end

    def forward(*inputs: Tensor) -> Tensor:
        return torch.cat([reframe(x, frame) for x, frame in zip(inputs, frames, strict=True)], axis).to(dtype)

    def backward(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        return [
            reframe(part, undoing(frames[position], site.shape(position))).to(site.dtype(position))
            if site.wanted[position]
            else None
            for position, part in enumerate(upstream.split(lengths, axis))
        ]

    return Passes(forward, backward, lambda *inputs: torch.cat(inputs, axis).to(dtype))


@kernel("pad")
def pad(site: Site, *, padding: tuple[tuple[int, int], ...], value: Scalar) -> Passes:
    frames = {
        dim: (site.span(0, dim)[0] + pair[0] - site.span(OUTPUT, dim)[0], site.shape(OUTPUT)[dim])
        for dim, pair in enumerate(padding)
        if any(pair)
    }
    back = undoing(frames, site.shape(0))
    return Passes(lambda x: reframe(x, frames, value), lambda upstream, *_: (reframe(upstream, back),))
