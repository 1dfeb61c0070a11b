"""Matrix products."""

import math

import torch
from torch import Tensor

from spmd_runtime.kernels.registry import Gradients, Passes, Saved, kernel
from spmd_runtime.kernels.site import Site


@kernel("matmul")
def matmul(site: Site, *, transpose_a: bool, transpose_b: bool) -> Passes:
    a_shape, b_shape = site.shape(0), site.shape(1)
    transpose_a, transpose_b = transpose_a and len(a_shape) > 1, transpose_b and len(b_shape) > 1
    wants_a, wants_b = site.wanted

    def forward(a: Tensor, b: Tensor) -> Tensor:
        return torch.matmul(a.mT if transpose_a else a, b.mT if transpose_b else b)

    def by_weight(a: Tensor, b: Tensor) -> Tensor:
        # `matmul` would broadcast the weight over the batch where `a` has unusual strides.
        product = a.reshape(rows, a_shape[-1]).mm(b.t() if transpose_b else b)
        return product.view(*a_shape[:-1], product.shape[1])

    def backward_by_weight(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        flat, of_a, of_b = upstream.reshape(rows, upstream.shape[-1]), None, None
        if wants_a:
            of_a = flat.mm(saved[1] if transpose_b else saved[1].t()).view(a_shape)
        if wants_b:
            a = saved[0].reshape(rows, a_shape[-1])
            of_b = flat.t().mm(a) if transpose_b else a.t().mm(flat)
        return of_a, of_b

    def backward(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        of_a = of_b = None
        upstream = upstream.unsqueeze(-1) if len(b_shape) == 1 else upstream
        upstream = upstream.unsqueeze(-2) if len(a_shape) == 1 else upstream
        if wants_a:
            b = saved[1].unsqueeze(-1) if len(b_shape) == 1 else saved[1].mT if transpose_b else saved[1]
            of_a = site.fit(0, b @ upstream.mT if transpose_a else upstream @ b.mT)
        if wants_b:
            a = saved[0].unsqueeze(0) if len(a_shape) == 1 else saved[0].mT if transpose_a else saved[0]
            of_b = site.fit(1, upstream.mT @ a if transpose_b or len(b_shape) == 1 else a.mT @ upstream)
        return of_a, of_b

    if len(b_shape) == 2 and not transpose_a:
        rows = math.prod(a_shape[:-1])
        return Passes(by_weight, backward_by_weight, forward, fresh=True)
    return Passes(forward, backward, fresh=True)
