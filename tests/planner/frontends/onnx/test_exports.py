"""Tiny models from both of PyTorch's exporters, sharded, against onnxruntime."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import shardwright
from tests.planner.frontends.onnx.running import assert_as_onnxruntime, random_inputs, sharded
from tests.support import random_plan

pytestmark = pytest.mark.filterwarnings("ignore")


class Transformer(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal, self.embedding, self.norm = causal, nn.Embedding(11, 16), nn.LayerNorm(16)
        self.qkv, self.mlp = nn.Linear(16, 48), nn.Sequential(nn.Linear(16, 24), nn.GELU(), nn.Linear(24, 16))
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, ids, mask):
        x = self.embedding(ids)
        heads = (each.view(*ids.shape, 4, 4).transpose(1, 2) for each in self.qkv(self.norm(x)).split(16, -1))
        mixed = nn.functional.scaled_dot_product_attention(
            *heads, None if self.causal else mask[:, None, None], is_causal=self.causal
        )
        return (x + self.mlp(mixed.transpose(1, 2).flatten(2))) * mask[..., None]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 7, 2, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1, groups=2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
        self.block[0].running_mean.normal_()

    def forward(self, images):
        x = self.stem(images)
        return self.head(torch.relu(x + self.block(x)))


def exported(folder, model, examples, axes, opset):
    """From opset 18 on, by the exporter that builds on torch.export."""
    dynamic = (
        {"dynamic_shapes": [axes] * len(examples)} if opset >= 18 else {"dynamic_axes": dict.fromkeys(examples, axes)}
    )
    torch.onnx.export(
        model.eval(), tuple(examples.values()), folder / "model.onnx", input_names=list(examples), output_names=["y"],
        opset_version=opset, dynamo=opset >= 18, verbose=False, **dynamic,
    )  # fmt: skip
    return folder / "model.onnx"


def assert_sharded_as_onnxruntime(path, graph, inputs):
    assert_as_onnxruntime(path, sharded(path, graph, inputs), inputs)
    for seed in range(2):
        plan = random_plan(graph, (2, 3), seed, mode="infer")
        assert_as_onnxruntime(
            path, shardwright.simulate(plan, {**shardwright.load_onnx_weights(path), **inputs}), inputs
        )


@pytest.mark.parametrize(("opset", "causal"), [(14, False), (17, True), (18, False)])
def test_a_transformer_keeps_its_coarse_ops_and_its_names(tmp_path, opset, causal):
    torch.manual_seed(0)
    examples = {"ids": torch.randint(11, (2, 5)), "mask": torch.ones(2, 5, dtype=torch.bool)}
    path = exported(tmp_path, Transformer(causal), examples, {0: "batch", 1: "sequence"}, opset)
    graph = shardwright.load_onnx(path, batch=4, seq=7)
    ops, counts = {op.name: op for op in graph.ops}, Counter(op.op for op in graph.ops)
    assert [counts[op] for op in ("attention", "layer_norm", "gelu", "softmax")] == [1, 1, 1, 0]
    assert (ops["mlp.0"].op, len(ops["norm"].inputs)) == ("matmul", 3)
    assert next(op for op in graph.ops if op.op == "attention").attrs.get("causal", False) == causal
    assert_sharded_as_onnxruntime(path, graph, {**random_inputs(graph), "mask": np.arange(7) < np.c_[[7, 3, 0, 5]]})


def test_a_resnet_runs_cut_by_height(tmp_path):
    torch.manual_seed(0)
    path = exported(tmp_path, ResNet(), {"images": torch.randn(1, 3, 30, 30)}, {0: "N"}, 13)
    graph = shardwright.load_onnx(path, batch=3)
    inputs = random_inputs(graph)
    assert_sharded_as_onnxruntime(path, graph, inputs)
    pins = dict.fromkeys(("stem.0", "block.2"), ((1, 1, 4, 1), (1, 1, 1, 1)))
    pins = {name: [list(each) for each in pin] for name, pin in pins.items()}
    assert_as_onnxruntime(path, sharded(path, graph, inputs, strategies=pins), inputs)
