"""Matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

from planner.frontends.builder import Builder, Number, Value
from planner.frontends.pytorch.aten.registry import Call, translates


@translates("matmul mm bmm mv dot")
def matmul(call: Call, left: Value, right: Value, out_dtype: Any = None) -> Value:
    return call.op("matmul", left, right)


@translates("linear")
def linear(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = call.op("matmul", x, weight, transpose_b=True)
    return call.op("add", product, bias) if bias else product


@translates("addmm baddbmm addmv")
def add_product(call: Call, bias: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    product = call.op("mul", call.op("matmul", left, right), scalar=alpha)
    return call.op("add", product, call.op("mul", bias, scalar=beta)) if beta else product


@translates("bilinear")
def bilinear(call: Call, left: Value, right: Value, weight: Value, bias: Value | None = None) -> Value | None:
    product = einsum(call, "...i,oij,...j->...o", (left, weight, right))
    return call.op("add", product, bias) if product and bias else product


@translates("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    builder, leading = call.builder, call.shape[:-2]

    def with_heads(x: Value, heads: int) -> Value:
        """As [batch, heads, rows, columns], where a lone leading dim is the batch."""
        x = builder.with_rank(x, len(call.shape))
        if len(leading) < 2:
            x = builder.expand(x, leading + x.shape[-2:])
            return builder.reshape(x, (math.prod(leading), 1, *x.shape[-2:]))
        x = builder.expand(x, (*leading[:-1], heads, *x.shape[-2:]))
        return builder.reshape(x, (math.prod(leading[:-1]), *x.shape[-3:]))

    def heads_of(*operands: Value) -> int:
        return max(x.shape[-3] if x.rank > 2 else 1 for x in operands)

    operands = [with_heads(query, heads_of(query, key)), *(with_heads(x, heads_of(key, value)) for x in (key, value))]
    if mask:
        operands.append(mask if len(leading) == 2 else with_heads(mask, heads_of(mask)))
    attrs = {"causal": causal, "dropout": dropout}
    given = {name: attr for name, attr in attrs.items() if attr} | ({} if scale is None else {"scale": scale})
    return builder.reshape(call.op("attention", *operands, **given), call.shape)


def _labels(term: str, rank: int) -> list[str]:
    before, dots, after = term.partition("...")
    spare = rank - len(before) - len(after) if dots else 0
    return [*before, *(f".{count}" for count in range(spare, 0, -1)), *after]


@translates("einsum")
def einsum(call: Call, equation: str, operands: Sequence[Value], *, path: Any = None) -> Value | None:
    """Contracts pairs from the left, and merges dims only where a matrix product leaves no choice."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(inputs.split(","), operands, strict=True)]
    if any(len(set(term)) < len(term) for term in terms):
        return None
    if not arrow:
        output = "..." + "".join(sorted(label for label in inputs if label.isalpha() and inputs.count(label) == 1))
    wanted = _labels(output, len(call.shape))
    builder = call.builder
    x, labels = operands[0], terms[0]
    for position in range(1, len(operands)):
        needed = {*wanted, *(label for term in terms[position + 1 :] for label in term)}
        x, labels = _contract(builder, x, labels, operands[position], terms[position], needed)
    x, labels = _sum_others(builder, x, labels, set(wanted))
    return builder.transpose(x, map(labels.index, wanted))


def _sum_others(builder: Builder, x: Value, labels: list[str], kept: set[str]) -> tuple[Value, list[str]]:
    axes = [dim for dim, label in enumerate(labels) if label not in kept]
    return builder.op("sum", x, axis=axes) if axes else x, [label for label in labels if label in kept]


def _contract(
    builder: Builder, left: Value, in_left: list[str], right: Value, in_right: list[str], needed: set[str]
) -> tuple[Value, list[str]]:
    left, in_left = _sum_others(builder, left, in_left, needed | set(in_right))
    right, in_right = _sum_others(builder, right, in_right, needed | set(in_left))
    sizes: dict[str, int] = {}
    for label, size in (*zip(in_left, left.shape, strict=True), *zip(in_right, right.shape, strict=True)):
        sizes[label] = size if sizes.get(label, 1) == 1 else sizes[label]
    batch = [label for label in in_left if label in in_right and label in needed]
    inner = [label for label in in_left if label not in needed]
    for x, labels in ((left, in_left), (right, in_right)):
        if x.op == "embedding" and x.input.rank == 3 and inner:
            # Matrices that were picked by index stay whole, which lets a mixture of experts be recognised.
            batch += [label for label in labels[:-2] if label not in (*batch, *inner)]
    rows = [label for label in in_left if label not in (*in_right, *batch)]
    columns = [label for label in in_right if label not in (*in_left, *batch)]

    def arranged(x: Value, labels: list[str], *groups: list[str]) -> Value:
        missing = [label for label in batch if label not in labels]
        labels = missing + labels
        x = builder.expand(builder.with_rank(x, len(labels)), map(sizes.__getitem__, labels))
        x = builder.transpose(x, (labels.index(label) for group in groups for label in group))
        return builder.reshape(x, (math.prod(sizes[label] for label in group) for group in groups))

    apart = [[label] for label in batch]
    if not inner:
        left = arranged(left, in_left, *apart, *([label] for label in rows), *[[]] * len(columns))
        right = arranged(right, in_right, *apart, *[[]] * len(rows), *([label] for label in columns))
        return builder.op("mul", left, right), batch + rows + columns
    if not batch and len(columns) > 1 >= len(rows):
        return _contract(builder, right, in_right, left, in_left, needed)
    left = arranged(left, in_left, *apart, *([rows] if batch else [[label] for label in rows]), inner)
    right = arranged(right, in_right, *apart, inner, columns)
    labels = batch + rows + columns
    return builder.reshape(builder.op("matmul", left, right), map(sizes.__getitem__, labels)), labels
