"""Matrix products and attention."""

import math
from collections.abc import Sequence
from typing import Any

from planner.frontends.builder import Number, Value
from planner.frontends.einsum import contracted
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
    beta, alpha = (beta, alpha) if call.results[0].is_float else (int(beta), int(alpha))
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


@translates("einsum")
def einsum(call: Call, equation: str, operands: Sequence[Value], *, path: Any = None) -> Value | None:
    return contracted(call.builder, equation, operands)
