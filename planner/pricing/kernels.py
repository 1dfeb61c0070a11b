"""What one op costs on one device. Sizes are numbers, or arrays with an entry per strategy."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cost_models import Device, attention_s, matmul_s, stream_s
from planner.pricing.host import on_host
from planner.request import Training
from planner.rules import OUTPUT, Rule
from planner.rules.rule import Product
from planner.stack import Stack

Sizes = Any
OPTIMIZER_STATES = {"sgd": 0, "sgd_momentum": 1, "adamw": 2}
_UNFUSED_OPTIMIZER_PASSES = {"sgd": 3, "sgd_momentum": 8, "adamw": 20}
_PASSES_BY_FUSION = {
    # Each float32 intermediate of a 16-bit input is written and read again.
    "none": {"rms_norm": (9.0, 12.0), "rope": (5.0, 5.0)},
    "standard": {},
    # What is left of a fused dropout is its mask, and the gradient's kernel.
    "full": {"rope": (1.0, 1.0), "dropout": (0.25, 1.25), "silu": (0.0, 0.0)},
}
_PASSES_BY_LOSS = {"fused": (2.0, 1.0), "float32": (12.0, 6.0)}


class Tile(NamedTuple):
    """The largest share of an op that a device gets."""

    factors: Mapping[str, Sizes]
    elements: Sequence[Sizes]
    """Of the inputs and then the result."""
    lopsided: Sizes = False
    """Causal queries are cut without balancing, so the last device sees nearly all keys."""

    @classmethod
    def whole(cls, rule: Rule) -> "Tile":
        return cls(rule.sizes, [float(math.prod(tensor.shape)) for tensor in (*rule.operands, rule.result)])

    def size(self, factors: Sequence[str]) -> Sizes:
        return math.prod((self.factors[factor] for factor in factors), start=1.0)


class InnerCollective(NamedTuple):
    """Communication inside a kernel, along its stat axes or its dispatch axes."""

    kind: Literal["all_reduce", "all_to_all"]
    phase: Literal["forward", "backward"]
    buffer_bytes: Sizes


def kernel_seconds(
    rule: Rule, tile: Tile, wanted: Sequence[bool], device: Device, training: Training
) -> tuple[Sizes, Sizes]:
    """Forward and backward, where `wanted` says which inputs get a gradient."""
    sizes = [
        count * tensor.item_bytes for count, tensor in zip(tile.elements, (*rule.operands, rule.result), strict=True)
    ]
    if rule.scores:
        scores, fused = rule.scores, training.attention == "fused"
        batch_heads = tile.size(scores.batch_heads)
        queries, keys, head_dim = (tile.factors[name] for name in (scores.queries, scores.keys, scores.head_dim))
        visible = np.where(tile.lopsided, min(1.0, 2 * scores.visible), scores.visible)
        shape = (batch_heads, queries, keys, head_dim, visible)
        forward, backward = (
            attention_s(device, rule.result.dtype, *shape, fused=fused, backward=backward)
            / training.stack.attention_speed
            for backward in (False, True)
        )
    elif rule.products:
        forward, backward = _product_seconds(rule, tile, wanted, device)
        if rule.family == "window":
            forward = np.maximum(forward, stream_s(device, sum(sizes)))
            backward = np.maximum(backward, sum(wanted) * stream_s(device, sum(sizes)))
        if rule.kept:
            shuffling = 4 * stream_s(device, kept_bytes(rule, tile, training) / 2)
            forward, backward = forward + shuffling, backward + 1.5 * shuffling
    else:
        forward, backward = _streaming_seconds(rule, _passes(rule, training.stack), sizes, wanted, device)
    if device.is_host:
        forward, backward = on_host(rule, (forward, backward), device)
    return forward, backward if any(wanted) else 0.0 * forward


def _product_shape(product: Product, tile: Tile) -> tuple[Sizes, Sizes, Sizes, Sizes]:
    rows = tile.size(product.rows) * product.share / np.maximum(tile.size(product.routed), 1)
    return tile.size(product.batch), rows, tile.size(product.columns), tile.size(product.inner)


def _product_seconds(rule: Rule, tile: Tile, wanted: Sequence[bool], device: Device) -> tuple[Sizes, Sizes]:
    forward = backward = 0.0
    for product in rule.products:
        batch, rows, columns, inner = _product_shape(product, tile)
        # Each expert is a kernel of its own.
        launches, batch = (batch, 1.0) if product.routed else (1.0, batch)
        forward += launches * matmul_s(device, rule.result.dtype, batch, rows, columns, inner)
        if wanted[0]:
            backward += launches * matmul_s(device, rule.result.dtype, batch, rows, inner, columns)
        if wanted[-1]:
            backward += launches * matmul_s(device, rule.result.dtype, batch, inner, columns, rows)
    return forward, backward


def _passes(rule: Rule, stack: Stack) -> tuple[float, float]:
    if rule.op == "cross_entropy":
        return _PASSES_BY_LOSS.get(stack.loss, rule.passes)
    is_bias = rule.op == "add" and rule.operands[-1].rank < rule.result.rank
    if is_bias and stack.fusion == "full":
        return 0.0, 0.0
    return _PASSES_BY_FUSION[stack.fusion].get(rule.op, rule.passes)


def is_fused_away(rule: Rule, training: Training) -> bool:
    """Whether the op's result lives only inside its reader's kernel, which makes it again for the backward."""
    return rule.op == "silu" and training.stack.fusion == "full"


def overwrites_input(rule: Rule, training: Training) -> bool:
    """Whether the first input's gradient takes that input's memory."""
    return rule.op == "cross_entropy" and training.stack.loss == "fused"


def _float32_copies(rule: Rule, stack: Stack) -> tuple[int, int]:
    """Of the first input: how many the kernel keeps, and how many more it has while it runs."""
    if rule.op == "cross_entropy" and stack.loss == "float32":
        return 1, 2
    return (2, 2) if rule.op == "rms_norm" and stack.fusion == "none" else (0, 0)


def _streaming_seconds(
    rule: Rule, passes: tuple[float, float], sizes: Sequence[Sizes], wanted: Sequence[bool], device: Device
) -> tuple[Sizes, Sizes]:
    forward_passes, backward_passes = passes
    # A lookup reads only the entries that it picks.
    read = np.minimum(sizes[0], sizes[OUTPUT]) + sum(sizes[1:]) if rule.family == "index" else sum(sizes)
    forward = stream_s(device, forward_passes * read) if forward_passes else 0.0 * sizes[OUTPUT]
    operands = [operand for operand, is_wanted in enumerate(wanted) if is_wanted]
    if backward_passes:
        saved = sorted({read for operand in operands for read in rule.saves[operand]})
        return forward, stream_s(
            device, backward_passes * sum(sizes[operand] for operand in (OUTPUT, *saved, *operands))
        )
    # The gradient passes through untouched, except into an input that was broadcast.
    broadcast = sum(
        rule.family == "pointwise" and rule.operands[operand].shape != rule.result.shape for operand in operands
    )
    return forward, broadcast * stream_s(device, sizes[OUTPUT])


def kept_bytes(rule: Rule, tile: Tile, training: Training) -> Sizes:
    """What the kernel keeps for its backward, besides operands."""
    total = sum(tile.size(extra.factors) * extra.item_bytes for extra in rule.kept)
    if copies := _float32_copies(rule, training.stack)[0]:
        total = total + 4 * copies * tile.elements[0]
    if rule.scores and training.attention == "unfused":
        pairs = tile.size((*rule.scores.batch_heads, rule.scores.queries, rule.scores.keys))
        total = total + pairs * (rule.result.item_bytes * (1 + rule.random) + rule.random)
    return total


def has_fused_attention(rule: Rule, wanted: Sequence[bool], on_host: bool) -> bool:
    """Whether PyTorch has a kernel for this attention that never holds the scores."""
    if on_host:
        return not (rule.random or any(wanted[3:])) and rule.sizes["d"] == rule.sizes["v"]
    return rule.result.dtype != "float64" and not (rule.sizes["d"] % 8 or rule.sizes["v"] % 8)


def scratch_bytes(rule: Rule, tile: Tile, wanted: Sequence[bool], device: Device, training: Training) -> Sizes:
    """What the kernel needs only while it runs."""
    if rule.scores:
        pairs = tile.size((*rule.scores.batch_heads, rule.scores.queries, rule.scores.keys))
        if training.attention == "unfused":
            return 2 * rule.result.item_bytes * pairs
        if not has_fused_attention(rule, wanted, device.is_host):
            # The backward makes the scores again, and holds them beside their gradient and any dropout's draw.
            return (4 * rule.result.item_bytes + 1 if rule.random else 3 * rule.result.item_bytes) * pairs
    copies = _float32_copies(rule, training.stack)[1]
    return 4 * copies * tile.elements[0] if copies else 0.0


def has_large_tape(rule: Rule, training: Training) -> bool:
    return bool(
        rule.dispatch
        or (rule.scores and training.attention == "unfused")
        or (rule.family == "window" and rule.kept)
        or _float32_copies(rule, training.stack)[0]
    )


def inner_collectives(rule: Rule, tile: Tile) -> Iterator[InnerCollective]:
    rows = (
        tile.size([factor for factor in rule.dims[0] if factor and factor not in rule.stat]) if rule.statistics else 0
    )
    for statistic in rule.statistics:
        yield InnerCollective("all_reduce", statistic.phase, statistic.width * 4 * rows)
    if rule.dispatch:
        # Routing is taken to be even among the experts.
        tokens = tile.elements[1] * rule.operands[0].shape[-1] * rule.result.item_bytes
        for phase in ("forward", "forward", "backward", "backward"):
            yield InnerCollective("all_to_all", phase, tokens)


def received_share(kind: str, group_size: Sizes) -> Sizes:
    """What a member receives, for each byte of the largest buffer in the collective."""
    return (2 if kind == "all_reduce" else 1) * (group_size - 1) / group_size


def model_flops(rule: Rule, wanted: Sequence[bool]) -> float:
    """Forward and backward, on all devices together."""
    tile = Tile.whole(rule)
    if rule.scores:
        scores = rule.scores
        pairs = tile.size((*scores.batch_heads, scores.queries, scores.keys, scores.head_dim)) * scores.visible
        return float(4 * pairs * (3 if any(wanted) else 1))
    forward = sum(2 * math.prod(_product_shape(product, tile)) for product in rule.products)
    return float(forward * (1 + wanted[0] + wanted[-1])) if rule.products else 0.0


def optimizer_bytes_moved(stored_bytes: Sizes, training: Training) -> Sizes:
    """A fused step reads the gradient, and reads and writes the weight and its state."""
    if not training.stack.fused_optimizer:
        return stored_bytes * _UNFUSED_OPTIMIZER_PASSES[training.optimizer]
    return stored_bytes * (3 + 2 * OPTIMIZER_STATES[training.optimizer])


def master_dtype(dtype: str, trained: bool, training: Training) -> str:
    return "float32" if trained and training.master_weights and dtype in ("float16", "bfloat16") else dtype
