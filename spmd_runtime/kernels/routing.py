"""Multiplies rows by the matrices that they choose, one expert at a time."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site


@kernel("expert_matmul")
def expert_matmul(site: Site, *, transpose_b: bool) -> Passes:
    experts, (first, last) = site.rule.sizes["expert"], site.span(2, 0)
    rows_shape, width = (*site.shape(1), site.shape(0)[-1]), site.shape(OUTPUT)[-1]

    def rows_of(x: Tensor) -> Tensor:
        return x.expand(rows_shape).reshape(-1, rows_shape[-1])

    def matrices(weights: Tensor) -> Tensor:
        return weights.mT if transpose_b else weights

    def forward(x: Tensor, choices: Tensor, weights: Tensor) -> tuple[Tensor, list[Tensor]]:
        site.check_indices(choices, experts, "a chosen expert")
        rows, order = rows_of(x), choices.flatten().argsort(stable=True)
        bounds = list(accumulate(torch.bincount(choices.flatten(), minlength=experts).tolist(), initial=0))
        members = [order[start:stop] for start, stop in pairwise(bounds[first : last + 1])]
        result = rows.new_zeros((len(rows), width))
        for matrix, chosen in zip(matrices(weights), members, strict=True):
            result.index_copy_(0, chosen, rows[chosen] @ matrix)
        return result.view(site.shape(OUTPUT)), members

    def backward(upstream: Tensor, saved: Saved, members: list[Tensor]) -> Gradients:
        (x, _, weights, _), upstream = saved, upstream.reshape(-1, width)
        of_x = of_weights = None
        if site.wanted[0]:
            of_rows = upstream.new_zeros((len(upstream), rows_shape[-1]))
            for matrix, chosen in zip(matrices(weights), members, strict=True):
                of_rows.index_copy_(0, chosen, upstream[chosen] @ matrix.T)
            of_x = site.fit(0, of_rows.view(rows_shape))
        if site.wanted[2]:
            rows, of_weights = rows_of(x), site.zeros(2)
            for gradient, chosen in zip(matrices(of_weights), members, strict=True):
                gradient.copy_(rows[chosen].T @ upstream[chosen])
        return of_x, None, of_weights

    return Passes(forward, backward, fresh=True)
