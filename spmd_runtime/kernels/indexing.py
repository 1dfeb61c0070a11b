"""Kernels that pick elements by index. A device gives zero for the entries that it lacks."""

import math

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site


def localise(indices: Tensor, span: tuple[int, int], size: int) -> tuple[Tensor, Tensor | None]:
    """Indices into a tile of a dim, and where they miss it, if the dim is split."""
    start, stop = span
    if stop - start == size:
        return indices, None
    missing = (indices < start) | (indices >= stop)
    return (indices - start).masked_fill_(missing, 0), missing


@kernel("embedding")
def embedding(site: Site, *, axis: int, padding_index: int | None) -> Passes:
    table_shape, shape = site.shape(0), site.shape(OUTPUT)
    size, span, rows = site.rule.sizes["entry"], site.span(0, axis), table_shape[axis]
    before, after, count = table_shape[:axis], table_shape[axis + 1 :], math.prod(site.shape(1))
    spread = (*[1] * len(before), *site.shape(1), *[1] * len(after))
    padding = None if padding_index is None else padding_index % max(size, 1)

    def forward(table: Tensor, indices: Tensor) -> Tensor:
        site.check_indices(indices, size, "an index")
        local, missing = localise(indices, span, size)
        picked = table.index_select(axis, local.reshape(-1)).view(shape)
        return picked if missing is None else picked.masked_fill_(missing.reshape(spread), 0)

    def backward(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        indices = saved[1].reshape(-1)
        local, missing = localise(indices, span, size)
        # What gets no gradient goes to a spare row, which is then dropped.
        if missing is not None:
            local = local.masked_fill(missing, rows)
        if padding is not None:
            local = local.masked_fill(indices == padding, rows)
        flat = upstream.reshape(*before, count, *after).movedim(axis, 0).reshape(count, -1)
        gradient = torch.ops.aten.embedding_dense_backward.default(flat, local, rows + 1, rows, False)
        return gradient[:rows].view(rows, *before, *after).movedim(0, axis), None

    def reference(table: Tensor, indices: Tensor) -> Tensor:
        picked = forward(table, indices)
        return picked if padding is None else torch.where((indices == padding).reshape(spread), picked.detach(), picked)

    return Passes(forward, backward, reference, fresh=True)


@kernel("gather")
def gather(site: Site, *, axis: int) -> Passes:
    size, span, shape = site.rule.sizes["entry"], site.span(0, axis), site.shape(OUTPUT)
    broadcast = (*shape[:axis], site.shape(0)[axis], *shape[axis + 1 :])

    def forward(x: Tensor, indices: Tensor) -> Tensor:
        site.check_indices(indices, size, "an index")
        local, missing = localise(indices, span, size)
        picked = x.expand(broadcast).gather(axis, local.long().expand(shape))
        return picked if missing is None else picked.masked_fill_(missing, 0)

    def backward(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        local, missing = localise(saved[1], span, size)
        held = upstream if missing is None else upstream.masked_fill(missing, 0)
        return site.fit(0, upstream.new_zeros(broadcast).scatter_add_(axis, local.long().expand(shape), held)), None

    return Passes(forward, backward, fresh=True)


@kernel("top_indices")
def top_indices(site: Site, *, k: int, axis: int, largest: bool, stable: bool) -> Passes:
    if stable:
        return Passes(lambda x: x.argsort(dim=axis, descending=largest, stable=True).narrow(axis, 0, k).clone())
    return Passes(lambda x: x.topk(k, axis, largest).indices)
