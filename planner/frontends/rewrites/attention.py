"""Recognises attention that is written with a softmax, grouped key heads, and causal masks."""

import math
from typing import Any

from planner.frontends.builder import Builder, Value
from planner.frontends.constants import uniform
from planner.frontends.rewrites.broadcasts import unexpanded
from planner.frontends.rewrites.layers import scalar_of
from planner.frontends.rewrites.masks import Band, hiding, is_moderate, may_swallow_scores, split_band

_MAX_SCORE_OPS = 8


def _reaches_product(scores: Value, depth: int = _MAX_SCORE_OPS) -> bool:
    if scores.op == "matmul":
        return True
    passes = depth > 0 and scores.op in ("add", "mul", "div", "cast", "where")
    return passes and any(x.shape == scores.shape and _reaches_product(x, depth - 1) for x in scores.inputs)


def from_softmax(builder: Builder, value: Value) -> Value | None:
    weights, values = value.inputs
    if value["transpose_a"] or not 3 <= weights.rank == values.rank <= 4:
        return None
    attrs: dict[str, Any] = {}
    while not weights.shared and (weights.op == "cast" or (weights.op == "dropout" and not attrs)):
        attrs |= {"dropout": weights["p"]} if weights.op == "dropout" else {}
        weights = weights.input
    if weights.op != "softmax" or weights.shared or weights["axis"] != (weights.rank - 1,):
        return None

    scores, scale, biases = weights.input, 1.0, []
    visible, fill = None, -math.inf
    while scores.op != "matmul":
        if scores.op == "cast":
            scores = scores.input
        elif factor := scalar_of(scores, "mul") or (1 / divisor if (divisor := scalar_of(scores, "div")) else None):
            scores, scale = scores.input, scale * factor
        elif scores.op == "add" and len(scores.inputs) == 2:
            scores, bias = scores.inputs if _is_scores(scores.input, weights) else reversed(scores.inputs)
            biases.append(builder.binary("mul", bias, scale))
        elif (hidden := hiding(scores)) and not visible and scale == 1:
            visible, scores, negated, fill = hidden
            visible = builder.op("logical_not", visible) if negated else visible
        else:
            return None
        if not _is_scores(scores, weights):
            return None
    if fill > -math.inf and not all(map(is_moderate, biases)):
        return None
    query, key = scores.inputs
    if scores.shape != weights.shape or query.rank != key.rank or query.rank != values.rank or scale <= 0:
        return None
    query = builder.swap(query) if scores["transpose_a"] else query
    key = key if scores["transpose_b"] else builder.swap(key)
    values = builder.swap(values) if value["transpose_b"] else values
    if query.shape[:-2] != value.shape[:-2] or key.shape[:-2] != values.shape[:-2] or key.shape[0] != query.shape[0]:
        return None

    query, key = builder.cast(query, value.dtype), builder.cast(key, value.dtype)
    mask = None
    for bias in biases:
        mask = builder.op("add", mask, bias) if mask else bias
    if visible:
        if fill > -math.inf and not _sees_a_key(builder, visible, *scores.shape[-2:]):
            if mask:
                return None
            # A finite fill spreads a row with no visible key evenly, as a zero query does that sees every key.
            blind = builder.op("logical_not", builder.op("max", visible, axis=-1, keepdims=True))
            visible = builder.op("logical_or", visible, blind)
            query = builder.op("where", blind, builder.full((), 0, query.dtype), query)
        mask = builder.op("where", visible, mask, builder.full((), -math.inf, mask.dtype)) if mask else visible
    operands = [query, key, values]
    if mask:
        operands.append(mask if mask.dtype in ("bool", "float32") else builder.cast(mask, value.dtype))
    if value.rank == 3:
        operands = [builder.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x for x in operands]
    fused = builder.op("attention", *operands, scale=scale, **attrs)
    # Fused kernels lose the normaliser of a swallowed row, which leaves their result right and their gradients wrong.
    if fused.varying and any(map(may_swallow_scores, fused.inputs[3:])):
        return None
    return builder.reshape(fused, value.shape)


def _is_scores(scores: Value, weights: Value) -> bool:
    return scores.shape == weights.shape and not scores.shared and _reaches_product(scores)


def _sees_a_key(builder: Builder, visible: Value, queries: int, keys: int) -> bool:
    """Whether every query is known to see some key."""
    band, rest = split_band(builder, visible, queries, keys)
    return rest is None and queries - 1 - band.high < keys


def _distinct_heads(builder: Builder, x: Value) -> Value:
    """Keys or values before each head was repeated for its group of query heads."""
    batch, _, *rest = x.shape
    if x.op == "expand" and (small := unexpanded(builder, x)).shape[1] == 1:
        return builder.expand(small, (batch, 1, *rest))
    if x.op == "transpose" and x["perm"] == (0, 2, 1, 3):
        inner = _without_repeats(builder, x.input, 2)
        return builder.swap(inner, 1, 2)
    return _without_repeats(builder, x, 1)


def _without_repeats(builder: Builder, x: Value, axis: int) -> Value:
    if x.op != "reshape" or x.input.op != "expand" or x.input.rank != 5:
        return x
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    heads = x.input.shape[axis]
    small = x.input.input
    if small.shape != (*before, heads, 1, *after) or x.input.shape != (*before, heads, x.shape[axis] // heads, *after):
        return x
    return builder.reshape(small, (*before, heads, *after))


def group_heads(builder: Builder, value: Value) -> Value | None:
    query, key, values, *mask = value.inputs
    distinct = [_distinct_heads(builder, x) for x in (key, values)]
    if distinct[0].shape[1] == distinct[1].shape[1] < key.shape[1]:
        return builder.like(value, query, *distinct, *mask)
    return None


def simplify_mask(builder: Builder, value: Value) -> Value | None:
    """Moves a causal band into the attrs, and leaves the smallest mask that gives exactly the same result."""
    if len(value.inputs) < 4:
        return None
    *operands, mask = value.inputs
    queries, keys = operands[0].shape[2], operands[1].shape[2]
    band, rest = Band(), mask.input if mask.op == "expand" else mask
    if mask.dtype == "bool":
        band, found = split_band(builder, mask, queries, keys)
    elif uniform(rest) == 0:
        found = None
    else:
        band, found = _split_bias(builder, rest, queries, keys)
    if found is mask and band == Band():
        return None
    if value["causal"]:
        band &= Band(0, (value["window"] or math.inf) - 1)
    attrs: dict[str, Any] = {"causal": True} if band.low == 0 else {}
    attrs |= {"window": int(band.high) + 1} if band.high < queries - 1 else {}
    return builder.like(value, *operands, *([found] if found else []), **attrs)


def _split_bias(builder: Builder, bias: Value, queries: int, keys: int) -> tuple[Band, Value | None]:
    """A finite fill differs from a bool mask in rows that see no key, so it goes only if there can be none."""
    added = None
    if bias.op == "add" and len(bias.inputs) == 2:
        added, term = bias.inputs if hiding(bias.inputs[1]) else reversed(bias.inputs)
    else:
        term = bias
    if not (hidden := hiding(term)):
        return Band(), bias
    condition, kept, negated, fill = hidden
    visible = builder.op("logical_not", condition) if negated else condition
    others = [other for other in (added, kept) if other and uniform(other) != 0]
    if fill > -math.inf and not (_sees_a_key(builder, visible, queries, keys) and all(map(is_moderate, others))):
        return Band(), bias
    band, rest = split_band(builder, visible, queries, keys)
    if not others:
        return band, rest
    if rest:
        return Band(), bias
    return band, builder.cast(builder.op("add", *others) if len(others) == 2 else others[0], bias.dtype)
