"""Losses. Cross-entropy works on blocks of rows, so it never holds a float32 copy of all the logits."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from planner.rules import OUTPUT
from spmd_runtime.kernels.indexing import localise
from spmd_runtime.kernels.pointwise import each_wanted
from spmd_runtime.kernels.reductions import extreme
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site, widened
from spmd_runtime.messages import AllReduce, Talk

CPU_BLOCK_ELEMENTS = 1 << 16
"""Small enough to stay in a core's cache."""
GPU_BLOCK_ELEMENTS = 1 << 23
"""Large enough to hide the launches."""


@kernel("mse_loss")
def mse_loss(site: Site, *, count: int) -> Passes:
    dtype, wide = site.dtype(OUTPUT), widened(site.dtype(OUTPUT))

    def forward(prediction: Tensor, target: Tensor) -> Tensor:
        return (functional.mse_loss(prediction.to(wide), target.to(wide), reduction="sum") / count).to(dtype)

    def slope(upstream: Tensor, saved: Saved) -> Tensor:
        difference: Tensor = saved[0].to(wide) - saved[1]
        return difference.mul_(2 * upstream.to(wide) / count)

    return Passes(forward, each_wanted(site, slope, lambda upstream, saved: slope(-upstream, saved)), fresh=True)


def row_blocks(shape: tuple[int, ...], elements: int) -> Iterator[tuple[slice, ...]]:
    """Indices that cover a tensor in blocks of whole rows, of about `elements` each."""
    if len(shape) == 1 or not math.prod(shape):
        yield ()
        return
    dim = next((dim for dim in range(len(shape) - 1) if math.prod(shape[dim + 1 :]) <= elements), len(shape) - 2)
    step = max(elements // math.prod(shape[dim + 1 :]), 1)
    for *outer, start in product(*map(range, shape[:dim]), range(0, shape[dim], step)):
        yield (*(slice(index, index + 1) for index in outer), slice(start, start + step))


@kernel("cross_entropy")
def cross_entropy(
    site: Site, *, axis: int, ignore_index: int, reduction: str, label_smoothing: float, dtype: str | None
) -> Passes:
    """With target probabilities t, a row's loss is `sum(t) * log(sum(exp(z))) - sum(t * z)`, for z = logits - max."""
    wide = torch.promote_types(widened(site.dtype(0)), site.dtype(OUTPUT))
    soft, span, classes = site.rule.operands[1].is_float, site.span(0, axis), site.rule.operands[0].shape[axis]
    confidence, floor = 1 - label_smoothing, label_smoothing / max(classes, 1)
    shape = (*site.shape(0)[:axis], *site.shape(0)[axis + 1 :], site.shape(0)[axis])
    blocks = list(row_blocks(shape, CPU_BLOCK_ELEMENTS if site.device.type == "cpu" else GPU_BLOCK_ELEMENTS))
    picks = not soft and shape[-1] > 0

    def targets(labels: Tensor, block: tuple[slice, ...]) -> Tensor:
        return labels.movedim(axis, -1)[block].to(wide) * confidence + floor

    def classes_of(labels: Tensor) -> tuple[Tensor, Tensor]:
        """The labels as a column with 0 for the ignored ones, and where those are."""
        column = labels.long().unsqueeze(-1)
        ignored = column == ignore_index
        return column.masked_fill(ignored, 0), ignored

    def forward(logits: Tensor, labels: Tensor, divisor: Tensor | None = None) -> Talk[tuple[Tensor, Saved]]:
        logits = logits.movedim(axis, -1)
        if not soft:
            index, ignored = classes_of(labels)
            site.check_indices(index, classes, f"a label other than the ignored {ignore_index}")
        top = (yield AllReduce(extreme(logits, (len(shape) - 1,), "max"), "max")).to(wide)
        powers, weighted, weight = sums = top.new_zeros((3, *top.shape))
        for block in blocks:
            shifted = logits[block] - top[block]
            if soft:
                target = targets(labels, block)
                weight[block] = target.sum(-1, keepdim=True)
                weighted[block] = target.mul_(shifted).sum(-1, keepdim=True)
            elif floor:
                weighted[block] = floor * shifted.sum(-1, keepdim=True)
            powers[block] = shifted.exp_().sum(-1, keepdim=True)
            del shifted
        if picks:
            local, missing = localise(index, span, classes)
            picked = logits.gather(-1, local) - top
            weighted.add_(picked if missing is None else picked.masked_fill_(missing, 0), alpha=confidence)
        powers, weighted, weight = yield AllReduce(sums)
        losses = powers.log() * weight - weighted if soft else (powers.log() - weighted).masked_fill_(ignored, 0)
        result = losses.squeeze(-1) if reduction == "none" else losses.sum()
        tape = top, powers.clone(), weight.clone() if soft else 1
        return (result if divisor is None else result / divisor).to(site.dtype(OUTPUT)), tape

    def backward(upstream: Tensor, saved: Saved, tape: Saved) -> Talk[Gradients]:
        yield from ()
        (top, powers, weight), logits, labels = tape, saved[0].movedim(axis, -1), saved[1]
        scale = upstream.to(wide) if len(site.wanted) == 2 else upstream.to(wide) / saved[2]
        scale = scale.unsqueeze(-1).expand(top.shape)
        if not soft:
            index, ignored = classes_of(labels)
            scale = scale.masked_fill(ignored, 0)
            local, missing = localise(index, span, classes)
            at_label = -confidence * (scale if missing is None else scale.masked_fill(missing, 0))
        per_power = scale * weight / powers
        of_logits, of_labels = (
            logits.new_empty(site.shape(position), dtype=site.dtype(position)) if site.wanted[position] else None
            for position in (0, 1)
        )
        for block in blocks:
            shifted = logits[block] - top[block]
            if of_labels is not None:
                of_labels.movedim(axis, -1)[block] = (powers[block].log() - shifted) * (confidence * scale[block])
            if of_logits is not None:
                shifted.exp_().mul_(per_power[block])
                if soft:
                    shifted.addcmul_(targets(labels, block), scale[block], value=-1)
                elif floor:
                    shifted.sub_(scale[block], alpha=floor)
                if picks:
                    shifted.scatter_add_(-1, local[block], at_label[block])
                of_logits.movedim(axis, -1)[block] = shifted
            del shifted
        return (of_logits, of_labels, None)[: len(site.wanted)]

    def reference(logits: Tensor, labels: Tensor, divisor: Tensor | None = None) -> Tensor:
        rows = logits.movedim(axis, -1).reshape(-1, classes).to(wide)
        if soft:
            labels = labels.movedim(axis, -1).reshape(-1, classes).to(wide)
        else:
            labels = labels.reshape(-1).long()
            site.check_indices(labels[labels != ignore_index], classes, "a label")
        result = functional.cross_entropy(
            rows,
            labels,
            ignore_index=-100 if soft else ignore_index,
            reduction=reduction if divisor is None else "sum",
            label_smoothing=label_smoothing,
        )
        return (result if divisor is None else result / divisor).to(site.dtype(OUTPUT)).reshape(site.shape(OUTPUT))

    return Passes(forward, backward, reference, fresh=True)
