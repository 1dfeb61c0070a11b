"""Recognises mixtures of experts that are written as products with weights picked per token."""

from planner.frontends.builder import Builder, Value, beneath
from planner.frontends.rewrites.broadcasts import unexpanded
from planner.frontends.rewrites.layers import both_orders


def routed_product(builder: Builder, value: Value) -> Value | None:
    """`weights[choices] @ x`, which as written copies a matrix for every token."""
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        picked, x = beneath(value.inputs[position], "cast"), value.inputs[1 - position]
        if picked.op != "embedding" or picked["axis"] or picked.input.rank != 3 or picked["padding_index"] is not None:
            continue
        weights, choices = picked.inputs
        is_vector = x.rank > 1 and value.shape[-1 if position == 0 else -2] == 1
        if is_vector and choices.rank and value.shape[:-2] == choices.shape:
            rows = builder.reshape(builder.with_rank(x, value.rank), (*builder.with_rank(x, value.rank).shape[:-2], -1))
            rows = builder.expand(small := unexpanded(builder, rows), (*small.shape[:-1], rows.shape[-1]))
            transposed = value[flag] == bool(position)
            product = builder.op("expert_matmul", rows, choices, builder.cast(weights, x.dtype), transpose_b=transposed)
            return builder.reshape(product, value.shape)
    return None


def _rows_first(builder: Builder, product: Value) -> Value:
    """The weights as [experts, out, in]."""
    return product.inputs[2] if product["transpose_b"] else builder.swap(product.inputs[2])


def _is_half(part: Value, whole: Value, position: int) -> bool:
    half = whole.shape[-1] // 2
    taken = (whole.rank - 1, position * half, (position + 1) * half, 1)
    fits = part.op == "slice" and part.input is whole and whole.shape[-1] == 2 * half
    return fits and (part["axis"], part["start"], part["stop"], part["step"]) == taken


def mixture(builder: Builder, value: Value) -> Value | None:
    """The weighted sum of gated two-layer experts."""
    terms = beneath(value.input, "cast")
    if value["axis"] != (terms.rank - 2,) or terms.rank < 3:
        return None
    for result, gates in both_orders(terms, "mul"):
        down = beneath(result, "cast")
        if down.op != "expert_matmul" or down.shape != terms.shape or gates.shape != (*terms.shape[:-1], 1):
            continue
        choices = down.inputs[1]
        for active, up in both_orders(down.input, "mul"):
            fused = up.input if up.op == "slice" else up
            if (
                active.op not in ("silu", "gelu", "relu")
                or fused.op != "expert_matmul"
                or fused.inputs[1] is not choices
            ):
                continue
            tokens = (*choices.shape[:-1], down.shape[-1])
            if (
                _is_half(active.input, fused, 0)
                and _is_half(up, fused, 1)
                and fused.input.shape == (*tokens[:-1], 1, tokens[-1])
            ):
                gate_up = _rows_first(builder, fused)
                gate_up = builder.reshape(gate_up, (gate_up.shape[0], 2, up.shape[-1], tokens[-1]))
                activation = "gelu_tanh" if active.attrs.get("approximate") == "tanh" else active.op
                mixed = builder.op(
                    "moe",
                    builder.reshape(fused.input, tokens),
                    choices,
                    builder.reshape(gates, choices.shape),
                    gate_up,
                    _rows_first(builder, down),
                    activation=activation,
                )
                return builder.reshape(builder.cast(mixed, value.dtype), value.shape)
    return None
