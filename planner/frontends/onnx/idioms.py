"""Rewrites for what ONNX exporters spell out and PyTorch's own graphs keep whole."""

from planner.frontends.builder import Builder, Rewrite, Value
from planner.frontends.constants import uniform
from planner.frontends.rewrites import algebra, attention, layers, views


def layer_norm(builder: Builder, value: Value) -> Value | None:
    """Before opset 17, it is the RMS norm of the difference from the mean."""
    centred = value.input
    if len(value.inputs) != 1 or centred.op != "sub" or len(centred.inputs) != 2:
        return None
    x, mean = centred.inputs
    if mean.op == "mean" and mean.input is x and mean["keepdims"] and mean["axis"] == value["axis"]:
        return builder.op("layer_norm", x, axis=value["axis"], eps=value["eps"])
    return None


def norm_operand(builder: Builder, value: Value) -> Value | None:
    """Takes a layer norm's weight from a `mul`, and then its bias from an `add`."""
    for norm, operand in layers.both_orders(value, value.op):
        has_room = norm.op == "layer_norm" and len(norm.inputs) == (1 if value.op == "mul" else 2)
        if has_room and operand.source and operand.dtype == norm.dtype and norm.shape == value.shape:
            return builder.like(norm, *norm.inputs, operand)
    return None


def guarded_attention(builder: Builder, value: Value) -> Value | None:
    """Exporters zero the NaN weights of a query that sees no key. `attention` gives zero there by itself."""
    guarded, values = value.inputs
    if guarded.op != "where":
        return None
    condition, zero, weights = guarded.inputs
    if condition.op != "isnan" or condition.input is not weights or uniform(zero) != 0:
        return None
    return attention.from_softmax(builder, Builder().like(value, weights, values))


def transpose_in_place(builder: Builder, value: Value) -> Value | None:
    """Exporters merge batch and heads just to transpose the keys, which would leave the heads impossible to cut."""
    swapped = value.input
    if swapped.op != "transpose" or swapped["perm"] != (0, 2, 1) or value.shape[-2:] != swapped.shape[-2:]:
        return None
    return builder.swap(builder.reshape(swapped.input, (*value.shape[:-2], *swapped.input.shape[-2:])))


def scale_after_product(builder: Builder, value: Value) -> Value | None:
    """Exporters give the queries and the keys a root of the scale each. On the scores, attention can take it in."""
    scales = [layers.scalar_of(operand, "mul") for operand in value.inputs]
    if not scales[0] or not scales[1] or any(operand.input.type != operand.type for operand in value.inputs):
        return None
    # In float16 the roots are there to keep the scores from overflowing.
    if value.dtype == "float16":
        return None
    product = builder.like(value, *(operand.input for operand in value.inputs))
    return builder.binary("mul", product, scales[0] * scales[1])


IDIOMS: dict[str, list[Rewrite]] = {
    "*": [algebra.use_scalar],
    "div": [layers.rms_norm],
    "rms_norm": [layer_norm],
    "mul": [norm_operand],
    "add": [norm_operand],
    "reshape": [transpose_in_place],
    "matmul": [guarded_attention, scale_after_product, views.absorb_transposes],
}
"""They run as the file is read, before the shared rewrites move the ops that they look for."""
