"""Keeps autograd's graph of an attention call without its operands and result, which the backward hands back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks


class _Entry(torch.autograd.Function):
    """Makes a tensor differentiable. A leaf would do that too, but the graph would own its memory."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


@dataclass
class _Saved:
    tensor: Tensor | None
    shape: Sequence[int]
    strides: Sequence[int]
    operand: int | None = None
    """What it is a view of, if it was let go."""
    swapped: bool = False
    """Some attention kernels save their operands with dims 1 and 2 swapped."""


class Recording:
    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        """Calls the function. `take_result` must follow."""
        saved: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor.detach(), tensor.shape, tensor.stride()))
            return saved[-1]

        anchor = torch.empty(0, requires_grad=True)
        with torch.enable_grad(), saved_tensors_hooks(pack, _unpack):
            enter: Callable[..., Tensor] = _Entry.apply
            entered = [enter(anchor, x) if wants else x for x, wants in zip(inputs, wanted, strict=True)]
            result = function(*entered)
            self._inputs = [get_gradient_edge(x) if wants else None for x, wants in zip(entered, wanted, strict=True)]
            self._output = get_gradient_edge(result)
        self._results = [result.detach()]
        operands = (*inputs, result)
        self._saved, self._strides = saved, [operand.stride() for operand in operands]
        for entry, (place, operand), swapped in product(saved, enumerate(operands), (False, True)):
            if entry.tensor is not None and _is_broadcast_of(entry, operand.transpose(1, 2) if swapped else operand):
                entry.tensor, entry.operand, entry.swapped = None, place, swapped

    def take_result(self) -> Tensor:
        return self._results.pop()

    def gradients(self, upstream: Tensor, operands: Sequence[Tensor]) -> list[Tensor | None]:
        """`operands` are the inputs and the result. They have the values that they had, with any strides."""
        for entry in self._saved:
            if entry.operand is not None:
                operand = operands[entry.operand]
                if operand.stride() != self._strides[entry.operand]:
                    operand = _with_strides(operand, self._strides[entry.operand])
                entry.tensor = (operand.transpose(1, 2) if entry.swapped else operand).expand(entry.shape)
        edges = [edge for edge in self._inputs if edge]
        found = iter(torch.autograd.grad([self._output], edges, [upstream]))
        for entry in self._saved:
            entry.tensor = None
        return [next(found) if edge else None for edge in self._inputs]


def _unpack(entry: _Saved) -> Tensor:
    assert entry.tensor is not None
    return entry.tensor


def _is_broadcast_of(entry: _Saved, operand: Tensor) -> bool:
    tensor = _unpack(entry)
    if tensor.data_ptr() != operand.data_ptr() or tensor.dtype != operand.dtype or tensor.dim() != operand.dim():
        return False
    return all(
        (size == own and (size == 1 or stride == own_stride)) or (own == 1 and stride == 0)
        for size, stride, own, own_stride in zip(
            entry.shape, entry.strides, operand.shape, operand.stride(), strict=True
        )
    )


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A dense copy whose dims lie in the order of the given strides, which fused backward kernels rely on."""
    order = sorted(range(tensor.dim()), key=lambda dim: -strides[dim])
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
