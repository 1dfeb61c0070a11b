"""ATen ops that are a line of other ops, where PyTorch's own decompositions have none that a graph can hold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
_COPIED_VIEWS = ("as_strided", "narrow", "permute", "select", "slice", "split", "unbind", "view")


def _copying(name: str) -> Callable[..., Any]:
    def copied(*args: Any, **kwargs: Any) -> Any:
        views = getattr(aten, name)(*args, **kwargs)
        return views.clone() if isinstance(views, Tensor) else [view.clone() for view in views]

    return copied


def _diagonal_scatter(x: Tensor, new: Tensor, *args: int) -> Tensor:
    x = x.clone()
    x.diagonal(*args).copy_(new)
    return x


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    blind = x.isneginf().all(dim, keepdim=True)
    return x.masked_fill(blind, 0).softmax(dim, dtype).masked_fill(blind, 0)


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    variance, mean = torch.var_mean(x.detach(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return functional.layer_norm(x, shape, weight, bias, eps), mean, (variance + eps).rsqrt()


def _rrelu(x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, **_: Any) -> Tensor:
    return torch.where(x > 0, x, x * (torch.empty_like(x).uniform_(lower, upper) if training else (lower + upper) / 2))


def _linear_cross_entropy(x: Tensor, matrix: Tensor, labels: Tensor, bias: Any, weight: Any, *settings: Any) -> Any:
    """PyTorch's chunks only save memory, which is the planner's job. The other results only serve its backward."""
    reduction, ignored = settings[:2]
    logits = functional.linear(x, matrix, bias)
    return functional.cross_entropy(logits, labels, weight, ignore_index=ignored, reduction=reduction), None, None, None


def _unreduced_linear_cross_entropy(*args: Any) -> Any:
    return _linear_cross_entropy(*args[:5], "none", args[5])[0]


FORMULAS: dict[str, Callable[..., Any]] = {
    **{f"{name}_copy": _copying(name) for name in _COPIED_VIEWS},
    "diagonal_scatter": _diagonal_scatter,
    "_safe_softmax": _safe_softmax,
    "native_layer_norm": _layer_norm,
    "_linear_cross_entropy_batch_chunked": _linear_cross_entropy,
    "_linear_cross_entropy_batch_chunked_no_reduction": _unreduced_linear_cross_entropy,
    "rrelu": _rrelu,
    "addbmm": lambda x, a, b, **scales: torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales),
    "dist": lambda a, b, p=2: torch.linalg.vector_norm(a - b, p),
    "cauchy": lambda x, median=0, sigma=1, **_: median + sigma * (math.pi * (torch.rand_like(x) - 0.5)).tan(),
    "log_normal": lambda x, mean=1, std=2, **_: torch.empty_like(x).normal_(mean, std).exp(),
    "geometric": lambda x, p, **_: (
        x.new_empty(x.shape, dtype=torch.float64).exponential_(-math.log1p(-p)) + 1
    ).floor(),
}
