"""A request's graph in plain PyTorch, written apart from the runtime's kernels so that they share no fault."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Json = dict[str, Any]


def _softmax(x: Tensor, axis: int | list[int] = -1) -> Tensor:
    return (x - x.logsumexp(axis, keepdim=True)).exp()


def _matmul(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _padded(x: Tensor, padding: Sequence[Sequence[int]], value: float = 0.0) -> Tensor:
    return functional.pad(x, [amount for pair in reversed(padding) for amount in pair], value=value)


def _conv(
    x: Tensor, weight: Tensor, data_format: str = "NCHW", kernel_format: str = "OIHW", groups: int = 1, **window: Any
) -> Tensor:
    spatial = "".join(letter for letter in data_format if letter not in "NC")
    x, weight = torch.einsum(f"{data_format}->NC{spatial}", x), torch.einsum(f"{kernel_format}->OI{spatial}", weight)
    strides, dilation, gaps = (
        window.get(name, [1] * len(spatial)) for name in ("strides", "dilation", "input_dilation")
    )
    spaced = x.new_zeros(*x.shape[:2], *((size - 1) * gap + 1 for size, gap in zip(x.shape[2:], gaps, strict=True)))
    spaced[(..., *(slice(None, None, gap) for gap in gaps))] = x
    convolve = getattr(functional, f"conv{len(spatial)}d")
    result = convolve(_padded(spaced, window.get("padding", ())), weight, None, strides, 0, dilation, groups)
    return torch.einsum(f"NC{spatial}->{data_format}", result)


def _max_pool(x: Tensor, kernel_size: Any, strides: Any, padding: Sequence[Sequence[int]]) -> Tensor:
    return functional.max_pool2d(_padded(x, padding, -torch.inf), kernel_size, strides)


def _avg_pool(
    x: Tensor, kernel_size: Any, strides: Any, padding: Sequence[Sequence[int]], count_include_pad: bool
) -> Tensor:
    counted = _padded(torch.ones_like(x), padding, float(count_include_pad))
    sums, counts = (functional.avg_pool2d(each, kernel_size, strides) for each in (_padded(x, padding), counted))
    return sums / counts


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, axis: list[int], eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(x, x.shape[axis[0] :], eps=eps) * weight + bias


def _cross_entropy(logits: Tensor, labels: Tensor, axis: int = -1, **attrs: Any) -> Tensor:
    labels = labels.movedim(axis, 1) if labels.is_floating_point() else labels
    return functional.cross_entropy(logits.movedim(axis, 1), labels, **attrs)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims)


OPS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "relu", "tanh", "sigmoid", "reshape")},
    "identity": lambda x: x,
    "gelu": functional.gelu,
    "matmul": _matmul,
    "softmax": _softmax,
    "log_softmax": lambda x, axis=-1: x - x.logsumexp(axis, keepdim=True),
    "mse_loss": functional.mse_loss,
    "cross_entropy": _cross_entropy,
    "conv": _conv,
    "max_pool": _max_pool,
    "avg_pool": _avg_pool,
    "layer_norm": _layer_norm,
    "batch_norm": lambda x, weight, bias: functional.batch_norm(x, None, None, weight, bias, training=True),
    "sum": _reduction(torch.sum),
    "mean": _reduction(torch.mean),
    "max": _reduction(torch.amax),
    "min": _reduction(torch.amin),
    "cumsum": lambda x, axis=-1: x.cumsum(axis),
    "transpose": lambda x, perm: x.permute(perm),
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "slice": lambda x, axis, start, stop, step=1: x[(*[slice(None)] * axis, slice(start, stop, step))],
    "embedding": lambda table, indices, axis=0: table[(*[slice(None)] * axis, indices)],
    "attention": lambda *qkv, causal=False: functional.scaled_dot_product_attention(
        *qkv, is_causal=causal, enable_gqa=True
    ),
}


def random_tensors(graph: Json, index_limit: int = 2) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        source["name"]: torch.randint(index_limit, source["shape"], generator=generator)
        if source.get("dtype") == "int64"
        else torch.randn(source["shape"], generator=generator)
        for source in (*graph["inputs"], *graph["parameters"])
    }


def evaluate(graph: Json, tensors: dict[str, Tensor], train: bool) -> dict[str, Tensor]:
    """Outputs by name and, with `train`, `grad.<name>`. It computes in float64."""
    values = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    trained = [*graph["parameters"], *(source for source in graph["inputs"] if source.get("requires_grad"))]
    leaves = {source["name"]: values[source["name"]].requires_grad_() for source in trained if train}
    for op in graph["ops"]:
        values[op["name"]] = OPS[op["op"]](*(values[name] for name in op["inputs"]), **op.get("attrs", {}))
    if leaves:
        values[graph["outputs"][0]].backward()
    gradients = {f"grad.{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {name: values[name].detach() for name in graph["outputs"]} | gradients
