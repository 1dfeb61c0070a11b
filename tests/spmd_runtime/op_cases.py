"""Single ops with sizes that a (2, 3) mesh cuts unevenly, down to empty tiles."""

from typing import NamedTuple

import torch

from planner.rules import rule_for
from planner.tensors import TensorType
from spmd_runtime.tiles import DTYPES


class Operand(NamedTuple):
    shape: tuple
    dtype: str = "float64"
    low: float = -2
    high: float = 2


def positive(*shape):
    return Operand(shape, low=0.5)


def integers(high, *shape, low=0):
    return Operand(shape, "int64", low, high)


def flags(*shape):
    return Operand(shape, "bool", 0, 2)


class Case:
    """An operand is an `Operand` or just a shape."""

    def __init__(self, op, *operands, **attrs):
        self.op, self.attrs = op, attrs
        self.operands = [each if isinstance(each, Operand) else Operand(each) for each in operands]

    def __repr__(self):
        return f"{self.op}{[list(each.shape) for each in self.operands]}{self.attrs or ''}".replace(" ", "")

    def types(self, floats="float64"):
        return tuple(TensorType(each.shape, each.dtype.replace("float64", floats)) for each in self.operands)

    def rule(self, floats="float64"):
        return rule_for(self.op, self.types(floats), self.attrs)

    def tensors(self, floats="float64", device="cpu"):
        generator, made = torch.Generator().manual_seed(0), []
        for operand, tensor in zip(self.operands, self.types(floats), strict=True):
            values = torch.empty(operand.shape, dtype=torch.float64).uniform_(
                operand.low, operand.high, generator=generator
            )
            made.append((values if tensor.is_float else values.floor()).to(device, DTYPES[tensor.dtype]))
        return made


UNARY = "identity detach neg relu tanh sigmoid exp silu sin cos erf softplus mish hardswish hardsigmoid log_sigmoid"
UNARY += " abs floor ceil round sign gelu leaky_relu elu isnan isinf logical_not"
BINARY = "add sub mul div pow maximum minimum floor_divide remainder"
COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
LABELS = integers(5, 2, 4)

POINTWISE = [
    *(Case(op, (5,)) for op in UNARY.split()),
    *(Case(op, positive(5)) for op in ("log", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(Case(op, positive(2, 5), positive(5)) for op in BINARY.split()),
    *(Case(op, positive(5), scalar=1.5, reverse=reverse) for op in BINARY.split() for reverse in (False, True)),
    *(Case(op, positive(5), positive(), reverse=True) for op in ("sub", "div")),
    *(Case(op, integers(3, 5), integers(3, 5)) for op in COMPARISONS.split()),
    Case("gelu", (5,), approximate="tanh"),
    Case("clamp", (5,), min=-1, max=0.5),
    Case("cast", (5,), dtype="float32"),
    Case("exp", integers(3, 5)),
    Case("where", flags(4, 1), (4, 5), (5,)),
    Case("dropout", (4, 5), p=0.3),
    Case("rope", (2, 5, 4), (5, 4), (5, 4)),
]
VIEWS = [
    Case("transpose", (2, 5, 3), perm=[2, 0, 1]),
    Case("reshape", (6, 4), shape=[24]),
    Case("reshape", (4, 15), shape=[2, 2, 5, 3]),
    Case("expand", (5, 1), shape=[2, 5, 4]),
    Case("slice", (2, 13), axis=1, start=2, stop=12, step=3),
    Case("slice", (7,), start=1),
    Case("concat", (2, 3), (2, 1), (2, 4), axis=1),
    Case("pad", (4, 5), padding=[[5, 1], [-1, 2]]),
    Case("pad", (5,), padding=[[2, 3]], value=1.5),
    Case("repeat_elements", (2, 5), repeats=[2, 3]),
    Case("full", shape=[2, 5], value=2.5),
    Case("arange", length=7, start=3, step=2),
    Case("constant", shape=[5], values=[1, 2, 3, 4, 5]),
    Case("random", shape=[2, 5]),
    Case("random", shape=[5], distribution="normal"),
]
REDUCTIONS = [
    *(Case(op, (4, 5), axis=1) for op in ("sum", "mean", "var", "max", "min", "argmax", "argmin", "cumsum")),
    *(Case(op, (4, 5), keepdims=True) for op in ("mean", "var", "max")),
    *(Case(op, integers(3, 2, 7), axis=1) for op in ("sum", "max", "argmax")),
    Case("max", flags(2, 4), axis=1),
    *(Case(op, (2, 4, 5), axis=axis) for op in ("softmax", "log_softmax") for axis in (1, [0, 2])),
    Case("layer_norm", (4, 5), (5,), (5,)),
    Case("layer_norm", (2, 4, 5), (4, 1), (4, 1), axis=[1, 2]),
    Case("layer_norm", (4, 5), axis=0),
    Case("rms_norm", (4, 5), (5,)),
    Case("rms_norm", (4, 5)),
    Case("batch_norm", (2, 4, 5), (4,), (4,)),
    Case("batch_norm", (5, 4), channel_axis=-1),
    Case("mse_loss", (4, 5), (4, 5)),
    Case("cross_entropy", (2, 4, 5), LABELS, positive(), ignore_index=1),
    Case("cross_entropy", (2, 5, 4), LABELS, axis=1, reduction="none", label_smoothing=0.1, ignore_index=0),
    Case("cross_entropy", (2, 4), positive(2, 4), reduction="sum", label_smoothing=0.2),
]
INDEXING = [
    Case("embedding", (4, 5), integers(4, 2, 5), padding_index=1),
    Case("embedding", (2, 7), integers(7, 4), axis=1),
    Case("gather", (1, 4), integers(4, 5, 2)),
    Case("top_indices", (5, 4), k=2),
]
QUERY, KEY = (2, 4, 12, 8), (2, 2, 12, 8)
CONTRACTIONS = [
    Case("matmul", (2, 5, 4), (4, 7)),
    Case("matmul", (5, 4), (2, 4), transpose_b=True),
    Case("matmul", (2, 1, 4, 5), (3, 2, 4), transpose_a=True, transpose_b=True),
    Case("matmul", (4,), (2, 4, 5)),
    Case("matmul", (2, 5, 4), (4,)),
    Case("matmul", (4, 5), (4,), transpose_a=True),
    Case("matmul", (4,), (4,)),
    Case("attention", QUERY, KEY, KEY, causal=True),
    Case("attention", (1, 9, 5, 8), (1, 3, 7, 8), (1, 3, 7, 16), scale=0.3),
    Case("attention", (1, 2, 7, 8), (1, 1, 4, 8), (1, 1, 4, 8), causal=True),
    Case("attention", QUERY, KEY, KEY, causal=True, window=3),
    Case("attention", QUERY, QUERY, QUERY, flags(2, 1, 1, 12), causal=True),
    Case("attention", QUERY, KEY, KEY, flags(12, 12)),
    Case("attention", QUERY, KEY, KEY, (4, 12, 12), causal=True),
    Case("attention", QUERY, KEY, KEY, causal=True, dropout=0.3),
    Case("moe", (2, 5, 3), integers(4, 2, 5, 2), (2, 5, 2), (4, 2, 4, 3), (4, 3, 4)),
    Case("moe", (7, 3), integers(2, 7, 1), (7, 1), (7, 2, 2, 3), (7, 3, 2), activation="gelu_tanh"),
    Case("expert_matmul", (5, 1, 4), integers(4, 5, 2), (4, 4, 2)),
]
WINDOWS = [
    Case("conv", (2, 4, 11), (5, 4, 3), strides=2, padding=[[3, 0]], dilation=2),
    Case("conv", (1, 1, 7), (1, 1, 7), padding=6),
    Case("conv", (1, 1, 4), (1, 1, 2), padding=5),
    Case("conv", (1, 1, 13), (1, 1, 2), strides=4, padding=[[-1, 1]]),
    Case("conv", (1, 2, 5), (1, 2, 3), input_dilation=3, padding=2, strides=2),
    Case("conv", (1, 8, 5), (12, 2, 2), groups=4),
    Case("conv", (1, 5, 5, 4), (5, 1, 3, 1), groups=5, padding="same"),
    Case("conv", (1, 7, 5, 2), (3, 2, 2, 4), data_format="NHWC", kernel_format="HWIO", padding=1),
    Case("conv", (1, 1, 5, 4, 3), (2, 1, 3, 1, 2), strides=[2, 1, 1], padding=[1, 0, 1]),
    Case("conv_transpose", (2, 4, 5), (4, 2, 3), strides=2, padding=1, output_padding=1),
    Case("conv_transpose", (1, 1, 3), (1, 1, 2), strides=5),
    Case("conv_transpose", (1, 4, 4, 3), (4, 3, 2, 3), groups=2, dilation=2, strides=[1, 2], padding=[[2, 0], 1]),
    Case("conv_transpose", (1, 1, 2, 3, 2), (1, 1, 2, 2, 2), strides=2),
    Case("max_pool", (2, 1, 11), kernel_size=3, strides=2, padding=1, dilation=2),
    Case("max_pool", (1, 7, 5, 2), kernel_size=3, strides=1, padding="same", data_format="NHWC"),
    Case("max_pool", (1, 1, 4, 5, 4), kernel_size=2),
    Case("avg_pool", (1, 2, 11), kernel_size=3, strides=2, padding=1),
    Case("avg_pool", (1, 1, 7, 5), kernel_size=3, strides=1, padding=1, count_include_pad=False),
    Case("avg_pool", (1, 1, 4, 5, 4), kernel_size=2),
]
CASES = [*POINTWISE, *VIEWS, *REDUCTIONS, *INDEXING, *CONTRACTIONS, *WINDOWS]
