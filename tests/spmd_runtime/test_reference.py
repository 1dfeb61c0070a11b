"""The reference shares code with the kernels, so it is itself checked against PyTorch's own functions."""

import pytest
import torch
from torch.nn import functional as F

from planner.graph.schema import Graph
from spmd_runtime.reference import evaluate
from tests.spmd_runtime.op_cases import KEY, LABELS, QUERY, Case, flags, integers, positive
from tests.support import graph_of

BAND = torch.ones(12, 12, dtype=torch.bool).tril().triu(-2)


def spread(x, gap):
    return F.conv_transpose1d(x, x.new_ones(x.shape[1], 1, 1), stride=gap, groups=x.shape[1])


def experts(x, choices, gates, gate_up, down):
    gate, up = torch.einsum("th,tkpih->ptki", x, gate_up[choices])
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[choices], gates)


PAIRS = [
    (Case("gelu", (9,)), F.gelu),
    (Case("sub", (5,), scalar=1, reverse=True), lambda x: 1 - x),
    (Case("remainder", (5,), scalar=0.7), lambda x: x % 0.7),
    (Case("slice", (2, 13), axis=1, start=-11, stop=-1, step=3), lambda x: x[:, -11:-1:3]),
    (Case("pad", (4, 5), padding=[[5, 1], [-1, 2]], value=2), lambda x: F.pad(x, (-1, 2, 5, 1), value=2)),
    (Case("repeat_elements", (1, 1, 2, 5), repeats=[1, 1, 2, 3]), lambda x: F.interpolate(x, scale_factor=(2, 3))),
    (Case("arange", length=4, start=3, step=2), lambda: torch.arange(3, 11, 2)),
    (Case("mean", (2, 4, 5), axis=[0, 2]), lambda x: x.mean((0, 2))),
    (Case("var", (4, 5), axis=0, keepdims=True), lambda x: x.var(0, keepdim=True)),
    (Case("min", (4, 5), axis=1), lambda x: x.amin(1)),
    (Case("softmax", (2, 4, 5), axis=[1, 2]), lambda x: x.flatten(1).softmax(1).view_as(x)),
    (Case("log_softmax", (2, 4, 5), axis=[1, 2]), lambda x: x.flatten(1).log_softmax(1).view_as(x)),
    (Case("layer_norm", (4, 5), (5,), (5,)), lambda x, *affine: F.layer_norm(x, (5,), *affine)),
    (Case("rms_norm", (4, 5), (5,)), lambda x, weight: F.rms_norm(x, (5,), weight, 1e-6)),
    (Case("batch_norm", (2, 4, 5), (4,), (4,)), lambda x, *affine: F.batch_norm(x, None, None, *affine, training=True)),
    (Case("mse_loss", (4, 5), (4, 5)), F.mse_loss),
    (
        Case("cross_entropy", (2, 5, 4), LABELS, axis=1, ignore_index=1),
        lambda *both: F.cross_entropy(*both, ignore_index=1),
    ),
    (Case("cross_entropy", (3, 4), positive(3, 4)), F.cross_entropy),
    (Case("embedding", (4, 5), integers(4, 9), padding_index=1), lambda table, ids: F.embedding(ids, table, 1)),
    (Case("gather", (5, 4), integers(4, 5, 2)), lambda x, indices: x.gather(1, indices)),
    (Case("matmul", (2, 4, 5), (3, 4), transpose_a=True, transpose_b=True), lambda a, b: a.mT @ b.T),
    (
        Case("attention", QUERY, KEY, KEY, causal=True, window=3),
        lambda *operands: F.scaled_dot_product_attention(*operands, BAND, enable_gqa=True),
    ),
    (Case("attention", QUERY, QUERY, QUERY, flags(12, 12)), F.scaled_dot_product_attention),
    (Case("moe", (7, 3), integers(4, 7, 2), (7, 2), (4, 2, 5, 3), (4, 3, 5)), experts),
    (
        Case("conv", (2, 4, 11), (6, 2, 3), strides=2, padding=[[3, 0]], dilation=2, groups=2),
        lambda x, weight: F.conv1d(F.pad(x, (3, 0)), weight, stride=2, dilation=2, groups=2),
    ),
    (
        Case("conv", (1, 2, 5), (1, 2, 3), input_dilation=3, padding=2, strides=2),
        lambda x, weight: F.conv1d(spread(x, 3), weight, stride=2, padding=2),
    ),
    (
        Case("conv", (1, 7, 5, 2), (3, 2, 2, 4), data_format="NHWC", kernel_format="HWIO", padding=1),
        lambda x, weight: F.conv2d(x.movedim(3, 1), weight.permute(3, 2, 0, 1).contiguous(), padding=1).movedim(1, 3),
    ),
    (Case("conv", (1, 1, 5, 4, 3), (2, 1, 3, 1, 3), padding="same"), lambda *both: F.conv3d(*both, padding="same")),
    (
        Case(
            "conv_transpose", (1, 4, 4, 3), (4, 3, 2, 3), groups=2, dilation=2, strides=2, padding=1, output_padding=1
        ),
        lambda *both: F.conv_transpose2d(*both, None, 2, 1, 1, 2, 2),
    ),
    (
        Case("max_pool", (2, 1, 11), kernel_size=3, strides=2, padding=1, dilation=2),
        lambda x: F.max_pool1d(x, 3, 2, 1, 2),
    ),
    (Case("avg_pool", (1, 2, 11), kernel_size=3, strides=2, padding=1), lambda x: F.avg_pool1d(x, 3, 2, 1)),
    (
        Case("avg_pool", (1, 1, 7, 5), kernel_size=3, strides=1, padding=1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
    ),
]


@pytest.mark.parametrize(("case", "function"), PAIRS, ids=[repr(case) for case, _ in PAIRS])
def test_the_reference_is_pytorch(case, function):
    tensors = {f"x{at}": tensor.requires_grad_(tensor.is_floating_point()) for at, tensor in enumerate(case.tensors())}
    sources = {name: tensor._asdict() for name, tensor in zip(tensors, case.types(), strict=True)}
    ops = [("y", case.op, list(tensors), case.attrs), ("wave", "sin", ["y"]), ("loss", "sum", ["wave"])]
    found = evaluate(Graph.model_validate(graph_of({}, sources, ops, ["loss", "y"])), tensors)
    expected = function(*tensors.values())
    torch.testing.assert_close(found["y"], expected.detach())
    if expected.requires_grad:
        expected.sin().sum().backward()
    for name, tensor in tensors.items():
        torch.testing.assert_close(found.get(f"grad.{name}"), tensor.grad)
