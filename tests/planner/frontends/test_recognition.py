"""Coarse ops are recognised from structure, and only where they give exactly the same result."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from planner.frontends.pytorch import capture
from planner.graph.typed import infer_types
from spmd_runtime.reference import evaluate
from tests.models.eager import assert_matches, captured, run_eagerly, tensors_of
from tests.models.zoo import Case
from tests.planner.frontends.comparing import Function, check, floats, kinds, only

HEADS, SHARED_HEADS = (3, 4, 5, 2), (3, 2, 5, 2)
LEFT_PADDED = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1], [0, 0, 0, 0, 0]], dtype=torch.bool)
LOWEST = torch.finfo(torch.float64).min


def distance(length=5):
    return torch.arange(length)[:, None] - torch.arange(length)


def attend(q, k, v, change):
    return change(q @ k.transpose(-1, -2) / math.sqrt(2)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("hide", "window"),
    [
        (lambda scores: scores.masked_fill(torch.ones(5, 5).tril() == 0, -math.inf), None),
        (lambda scores: scores + torch.full((5, 5), -math.inf).triu(1), None),
        (lambda scores: scores.masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -1e9), None),
        (lambda scores: torch.where((distance() >= 0) & (distance() < 3), scores, LOWEST), 3),
        (lambda scores: scores + torch.where((distance() < 0) | (distance() > 1), -1e9, 0.0), 2),
    ],
)
def test_softmax_under_a_causal_mask_is_attention_without_a_mask(hide, window):
    graph = check(lambda q, k, v: attend(q, k, v, hide), *floats(HEADS, HEADS, HEADS))
    assert kinds(graph) == ["attention"]
    assert (graph.ops[0].attrs["causal"], graph.ops[0].attrs.get("window")) == (True, window)


def test_a_long_causal_mask_is_recognised_without_being_built():
    def function(q):
        apart = distance(1 << 20)
        return F.scaled_dot_product_attention(q, q, q, (apart >= 0) & (apart < 4096))

    graph = capture(Function(function), torch.empty(2, 1, 1 << 20, 8, device="meta"))
    assert [(op.op, op.attrs) for op in graph.ops] == [("attention", {"causal": True, "window": 4096})]


def test_one_query_after_a_cache_is_not_causal_from_the_start():
    def function(q):
        return F.scaled_dot_product_attention(q[:, :, :1], q, q, torch.arange(5) <= torch.arange(1)[:, None] + 2)

    check(function, *floats(HEADS))


def test_a_mask_that_hides_the_diagonal_stays_a_mask():
    graph = check(lambda q: F.scaled_dot_product_attention(q, q, q, distance() > 0), *floats(HEADS))
    assert "causal" not in only(graph, "attention").attrs


def test_padding_beside_a_causal_mask_stays_one_row_per_sample():
    def function(q, kept):
        return F.scaled_dot_product_attention(q, q, q, (kept[:, None, None] & (distance() >= 0)).expand(3, 4, 5, 5))

    graph = check(function, *floats(HEADS), LEFT_PADDED)
    attention = only(graph, "attention")
    assert attention.attrs["causal"]
    assert infer_types(graph).types[attention.inputs[3]].shape == (3, 1, 1, 5)


@pytest.mark.parametrize(
    ("hide", "fused"),
    [
        (lambda scores, kept: scores.masked_fill(~kept, -1e9), True),
        (lambda scores, kept: scores.masked_fill(~kept | (distance() < 0), LOWEST), True),
        (lambda scores, kept: scores + (1 - kept.double()) * -10000 + torch.where(distance() < 0, -1e4, 0.0), True),
        (lambda scores, kept: scores + torch.where(kept & (distance() >= 0), scores.new_zeros(()), LOWEST), False),
        (lambda scores, kept: scores + (1 - kept.double()) * LOWEST, False),
    ],
)
def test_rows_that_see_no_key_keep_their_eager_meaning(hide, fused):
    def function(q, k, v, kept):
        return attend(q, k, v, lambda scores: hide(scores, kept[:, None, None]))

    assert ("attention" in kinds(check(function, *floats(HEADS, HEADS, HEADS), LEFT_PADDED))) == fused


def test_a_learned_bias_keeps_its_gradient_beside_a_causal_mask():
    def function(q, bias):
        return attend(q, q, q, lambda scores: (scores + bias).masked_fill(distance() < 0, -math.inf))

    assert only(check(function, *floats(HEADS, (4, 5, 5))), "attention").attrs["causal"]


def test_weights_that_are_read_elsewhere_are_not_fused():
    def function(q):
        weights = (q @ q.mT).softmax(-1)
        return weights @ q, weights

    assert "attention" not in kinds(check(function, *floats(HEADS)))


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda x: x.repeat_interleave(2, 1), 2),
        (lambda x: x[:, :, None].expand(3, 2, 2, 5, 2).reshape(HEADS), 2),
        (lambda x: x.transpose(1, 2).repeat_interleave(2, 2).transpose(1, 2), 2),
        (lambda x: x[:, :1].expand(HEADS), 1),
        (lambda x: x.repeat(1, 2, 1, 1), 4),
    ],
)
def test_repeated_key_heads_become_groups_only_in_group_order(repeat, heads):
    def function(q, k, v):
        return attend(q, repeat(k), repeat(v), lambda scores: scores)

    graph = check(function, *floats(HEADS, SHARED_HEADS, SHARED_HEADS))
    assert infer_types(graph).types[only(graph, "attention").inputs[1]].shape[1] == heads


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda x, w: w * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)), "rms_norm"),
        (lambda x, w: x / ((x * x).mean(-1, keepdim=True) + 1e-5).sqrt() * w, "rms_norm"),
        (lambda x, w: x * torch.sigmoid(x), "silu"),
        (lambda x, w: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), "gelu"),
        (lambda x, w: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))), "gelu"),
        (lambda x, w: x * w + torch.cat((-x[..., 2:], x[..., :2]), -1) * w, "rope"),
    ],
)
def test_a_formula_becomes_one_op(formula, kind):
    assert kinds(check(formula, *floats((3, 5, 4), (4,)))) == [kind]


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: x * torch.sigmoid(1.702 * x),
        lambda x: x * torch.rsqrt(x.flip(0).pow(2).mean(-1, keepdim=True) + 1e-5),
        lambda x: x * x[0] + torch.cat((-x[..., :2], x[..., 2:]), -1) * x[1],
    ],
)
def test_a_near_miss_stays_as_written(formula):
    assert not {"silu", "gelu", "rms_norm", "rope"} & set(kinds(check(formula, *floats((3, 5, 4)))))


def checked_module(model, *shape):
    case = Case(model, {"x": torch.randn(shape)}, lambda result: result.square().mean())
    graph = captured(case)
    assert_matches(evaluate(graph, tensors_of(case)), run_eagerly(case))
    return graph


class FusedAttention(nn.Module):
    def __init__(self, take_apart):
        super().__init__()
        self.qkv, self.take_apart = nn.Linear(8, 24), take_apart

    def forward(self, x):
        return F.scaled_dot_product_attention(*self.take_apart(self.qkv(x)))


class BuiltInLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 4, 16, dropout=0.0, batch_first=True)

    def forward(self, x):
        return self.layer(x) * x


@pytest.mark.parametrize(
    "build",
    [
        lambda: FusedAttention(lambda qkv: [part.view(3, 5, 4, 2).transpose(1, 2) for part in qkv.chunk(3, -1)]),
        lambda: FusedAttention(lambda qkv: qkv.reshape(3, 5, 3, 4, 2).permute(2, 0, 3, 1, 4).unbind()),
        BuiltInLayer,
    ],
)
def test_heads_can_be_cut_from_a_fused_weight_to_the_attention(build):
    graph = infer_types(checked_module(build(), 3, 5, 8))
    (weight,) = (name for name, tensor in graph.types.items() if tensor.shape == (24, 8))
    assert [graph.types[reader].shape for reader, _ in graph.readers[weight]] == [(3, 8, 8)]
    (attention,) = (node for node in graph.nodes.values() if node.rule.op == "attention")
    for name in attention.inputs:
        dim = 1
        while (node := graph.nodes[name]).rule.op != "matmul":
            factor, name = node.rule.dims[-1][dim], node.inputs[0]
            assert factor in node.rule.splittable
            dim = node.rule.dims[0].index(factor)
        assert graph.types[name].shape[dim] == 8


class Experts(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.router, self.activation = nn.Linear(8, 4), activation
        self.gate_up, self.down = nn.Parameter(torch.randn(4, 12, 8)), nn.Parameter(torch.randn(4, 8, 6))

    def forward(self, x):
        tokens = x.view(-1, 8)
        gates, chosen = self.router(tokens).softmax(-1).topk(2)
        gate, up = torch.einsum("ti,tkoi->tko", tokens, self.gate_up[chosen]).chunk(2, -1)
        results = torch.einsum("tki,tkoi->tko", self.activation(gate) * up, self.down[chosen])
        return (results * gates[..., None]).sum(1).view_as(x)


@pytest.mark.parametrize(("activation", "expected"), [(F.silu, ["moe"]), (torch.tanh, ["expert_matmul"] * 2)])
def test_weights_picked_per_token_are_never_copied(activation, expected):
    graph = checked_module(Experts(activation), 3, 5, 8)
    assert [kind for kind in kinds(graph) if kind in ("moe", "expert_matmul", "embedding")] == expected
    assert all(15 not in tensor.shape for tensor in infer_types(graph).types.values())
