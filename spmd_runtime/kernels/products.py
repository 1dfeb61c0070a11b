"""The product of two matrices, by the faster of PyTorch's libraries.

PyTorch multiplies float32 on a CPU with MKL, which on AMD's processors with AVX-512 runs at half the rate of oneDNN.
"""

import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

_LEAST_SIDE = 8
_LEAST_VOLUME = 1 << 21
_COPIED_ELEMENTS = 1 << 18
_LEAST_ROWS_COPIED = 128


@cache
def _prefers_onednn() -> bool:
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in _processor()
    )


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    return info.read_text() if info.exists() else platform.processor()


def takes_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        a.is_cpu
        and a.dtype == torch.float32
        and a.numel() * b.shape[1] >= _LEAST_VOLUME
        and min(*a.shape, b.shape[1]) >= _LEAST_SIDE
        and (b.is_contiguous() or b.t().is_contiguous())
        and _prefers_onednn()
    )


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """`a @ b`, plus a vector on each row. It is not differentiable."""
    return _by_onednn(a, b, bias) if takes_onednn(a, b) else a.mm(b) if bias is None else torch.addmm(bias, a, b)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if takes_onednn(a, b):
        total.add_(_by_onednn(a, b, None))
    else:
        total.addmm_(a, b)


def _by_onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    def linear(rows: Tensor) -> Tensor:
        vector = None if bias is None else bias.expand(b.shape[1]).contiguous()
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, b.t(), vector, "none", [], "")
        return result

    # oneDNN copies an `a` that is not contiguous, and a whole copy of the logits' gradient would break the estimate.
    step = max(_COPIED_ELEMENTS // a.shape[1], _LEAST_ROWS_COPIED)
    if a.is_contiguous() or len(a) <= step:
        return linear(a)
    whole = a.new_empty(len(a), b.shape[1])
    for rows, part in zip(a.split(step), whole.split(step), strict=True):
        part.copy_(linear(rows))
    return whole
