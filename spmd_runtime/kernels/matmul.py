"""Matrix products."""

import math

import torch
from torch import Tensor

from planner.rules import OUTPUT
from spmd_runtime.kernels.products import add_product, product
from spmd_runtime.kernels.registry import Gradients, Pass, Passes, Saved, kernel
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
        flat = product(a.reshape(rows, a_shape[-1]), b.t() if transpose_b else b)
        return flat.view(*a_shape[:-1], flat.shape[1])

    def backward_by_weight(upstream: Tensor, saved: Saved, _: None) -> Gradients:
        flat, of_a, of_b = upstream.reshape(rows, upstream.shape[-1]), None, None
        if wants_a:
            of_a = product(flat, saved[1] if transpose_b else saved[1].t()).view(a_shape)
        if wants_b:
            a = saved[0].reshape(rows, a_shape[-1])
            of_b = product(flat.t(), a) if transpose_b else product(a.t(), flat)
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

    if is_by_weight(site):
        rows = math.prod(a_shape[:-1])
        return Passes(by_weight, backward_by_weight, forward, fresh=True)
    return Passes(forward, backward, fresh=True)


def is_by_weight(site: Site) -> bool:
    """Whether the kernel multiplies rows by one matrix."""
    rule = site.rule
    return rule.op == "matmul" and rule.operands[1].rank == 2 and not rule.attrs["transpose_a"] and not site.is_idle


def with_bias(site: Site) -> Pass:
    """The forward of a product by a weight, which also adds a vector to each row."""
    transposed, (*rows, inner) = site.rule.attrs["transpose_b"], site.shape(0)
    flat, shape = (math.prod(rows), inner), site.shape(OUTPUT)
    return lambda a, b, bias: product(a.reshape(flat), b.t() if transposed else b, bias).view(shape)


def accumulating(site: Site) -> Pass:
    """Adds the weight's gradient to a total of its own dtype, within the product."""
    transposed, rows = site.rule.attrs["transpose_b"], math.prod(site.shape(0)[:-1])

    def add(total: Tensor, upstream: Tensor, a: Tensor) -> None:
        upstream, a = upstream.reshape(rows, upstream.shape[-1]), a.reshape(rows, a.shape[-1])
        add_product(total, *((upstream.t(), a) if transposed else (a.t(), upstream)))

    return add
