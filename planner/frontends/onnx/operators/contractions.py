"""Matrix products, attention and its rotary embedding."""

from planner.frontends.builder import Value
from planner.frontends.einsum import contracted
from planner.frontends.onnx.operators.registry import Node, supported, translates


@translates("MatMul")
def matmul(node: Node, a: Value, b: Value) -> Value:
    return node.op("matmul", a, b)


@translates("Gemm")
def gemm(
    node: Node, a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Value:
    product = node.op("matmul", a, b, transpose_a=bool(transA), transpose_b=bool(transB))
    product = product if alpha == 1 else node.op("mul", product, scalar=alpha)
    if c and beta:
        product = node.op("add", product, c if beta == 1 else node.op("mul", c, scalar=beta))
    return node.builder.cast(product, a.dtype)


@translates("Einsum")
def einsum(node: Node, *operands: Value, equation: str) -> Value:
    result = contracted(node.builder, equation, operands)
    supported(result is not None, "a diagonal")
    assert result
    return result


def _by_heads(node: Node, x: Value, heads: int) -> Value:
    """[batch, heads, sequence, features], also from [batch, sequence, heads * features]."""
    if x.rank == 4:
        return x
    return node.builder.swap(node.builder.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)


def _like_input(node: Node, result: Value, x: Value) -> Value:
    if x.rank == 4:
        return result
    return node.builder.reshape(node.builder.swap(result, 1, 2), (*x.shape[:2], result.shape[1] * result.shape[3]))


@translates("Attention")
def attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *cache: Value | None,
    is_causal: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
) -> Value:
    supported(not any(cache), "a key and value cache")
    operands = [_by_heads(node, query, q_num_heads), *(_by_heads(node, x, kv_num_heads) for x in (key, value))]
    supported(not mask or mask.shape[-1] == operands[1].shape[2], "a mask that is shorter than the keys")
    result = node.op("attention", *operands, *filter(None, [mask]), causal=bool(is_causal), scale=scale)
    return _like_input(node, result, query)


@translates("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value | None = None,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    builder, heads = node.builder, _by_heads(node, x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    tables = [node.op("embedding", table, positions) if positions else table for table in (cos, sin)]
    tables = [builder.reshape(table, (table.shape[0], 1, *table.shape[1:])) for table in tables]
    turned = node.op("rope", builder.slice(heads, -1, 0, width), *(builder.concat([each] * 2, -1) for each in tables))
    return _like_input(node, builder.concat([turned, builder.slice(heads, -1, width, None)], -1), x)
