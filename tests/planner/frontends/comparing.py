"""Captures a function of trainable tensors, and compares the graph with eager PyTorch."""

import torch
from torch import nn

from planner.frontends.pytorch import capture
from spmd_runtime.reference import evaluate


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def floats(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def weighted_sum(result):
    """A loss that tells all of a result's elements apart."""
    parts = result if isinstance(result, list | tuple) else [result]
    return sum((part * torch.arange(part.numel()).double().cos().reshape(part.shape)).sum() for part in parts)


def check(function, *tensors, tolerance=1e-9):
    """Returns the graph without the loss, for a look at its ops."""
    graph = capture(Function(function), tensors, loss=weighted_sum)
    found = evaluate(graph, {f"tensors.{index}": tensor for index, tensor in enumerate(tensors)})
    loss = weighted_sum(function(*tensors))
    torch.testing.assert_close(found["loss"], loss.detach(), rtol=tolerance, atol=tolerance)
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad:
            (gradient,) = torch.autograd.grad(loss + 0 * tensor.sum(), tensor, retain_graph=True)
            torch.testing.assert_close(found[f"grad.tensors.{index}"], gradient, rtol=tolerance, atol=tolerance)
    return capture(Function(function), tensors)


def kinds(graph):
    return [op.op for op in graph.ops]


def only(graph, kind):
    (op,) = (op for op in graph.ops if op.op == kind)
    return op
