"""Matrix products, attention and the mixture-of-experts block."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from planner.rules.pointwise import Probability
from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Extra, Product, Rule, Scores, Window, aligned, numbered, require
from planner.tensors import TensorType


def require_one_dtype(*operands: TensorType) -> None:
    require(len({operand.dtype for operand in operands}) == 1, "the dtypes differ. Add a `cast`.")


@rule("matmul")
def matmul(a: TensorType, b: TensorType, *, transpose_a: bool = False, transpose_b: bool = False) -> Rule:
    """`torch.matmul`, after swapping the last two dims where asked."""
    require_one_dtype(a, b)
    left = "k" if a.rank == 1 else "... k m" if transpose_a else "... m k"
    right = "k" if b.rank == 1 else "... n k" if transpose_b else "... k n"
    notation = f"{left}, {right} -> ... {'m' if a.rank > 1 else ''} {'n' if b.rank > 1 else ''}"
    found = Rule.parse(notation, (a, b), "contraction", summed=["k"], linear=((0,), (1,)), saves={0: (1,), 1: (0,)})
    in_a, in_b = ([factor for factor in dims if factor and factor != "k"] for dims in found.dims[:2])
    product = Product(
        batch=tuple(factor for factor in in_a if factor in in_b),
        rows=tuple(factor for factor in in_a if factor not in in_b),
        columns=tuple(factor for factor in in_b if factor not in in_a),
        inner=("k",),
    )
    return replace(found, products=(product,))


@rule("attention")
def attention(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    mask: TensorType | None = None,
    *,
    causal: bool = False,
    window: Annotated[int, Field(ge=1)] | None = None,
    scale: float | None = None,
    dropout: Probability = 0.0,
) -> Rule:
    """`scaled_dot_product_attention` on [batch, heads, sequence, features], with grouped key and value heads.

    The mask is bool (true attends) or is added to the scores; it broadcasts, and applies together with `causal`
    (query i sees keys up to i) and `window` (and only the last `window` of those).
    """
    require(
        query.rank == key.rank == value.rank == 4, "query, key and value must be [batch, heads, sequence, features]."
    )
    require_one_dtype(query, key, value)
    require(causal or window is None, "`window` needs `causal`.")
    heads, key_heads, queries, keys = query.shape[1], key.shape[1], query.shape[2], key.shape[2]
    require(
        key_heads == value.shape[1] > 0 and heads % key_heads == 0, "the key and value heads must divide the query's."
    )
    shared = {} if heads == key_heads else dict.fromkeys([(1, 1), (2, 1)], Window(divisor=max(heads // key_heads, 1)))
    inputs = [("b", "h", "q", "d"), ("b", "h", "k", "d"), ("b", "h", "k", "v")]
    operands = [query, key, value]
    if mask:
        pairs = zip(aligned(("b", "h", "q", "k"), mask), mask.shape, strict=True)
        inputs.append(tuple(factor if size != 1 else None for factor, size in pairs))  # type: ignore[arg-type]
        operands.append(mask)
    reach = min(window or keys, keys, queries)
    visible = reach * (queries - reach / 2) / max(queries * keys, 1) if causal and not mask else 1.0
    everything = (*range(len(operands)), OUTPUT)
    return Rule.of(
        inputs,
        ("b", "h", "q", "v"),
        operands,
        "contraction",
        dtype=query.dtype,
        windows=shared,
        whole=["k", "d", "v"],
        saves=dict.fromkeys(range(len(operands)), everything),
        kept=(Extra(("b", "h", "q"), 4),),
        random=dropout > 0,
        scores=Scores(("b", "h"), "q", "k", "d", visible, causal and window is None and queries == keys),
    )


@rule("moe")
def mixture_of_experts(
    x: TensorType,
    choices: TensorType,
    gates: TensorType,
    gate_up: TensorType,
    down: TensorType,
    *,
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu",
) -> Rule:
    """Sends each token to the experts in `choices`, and sums their results weighted by `gates`. No token is dropped.

    With `gate_up` [experts, 2, inner, hidden] and `down` [experts, hidden, inner], expert e gives
    `down[e] @ (activation(gate_up[e, 0] @ x) * (gate_up[e, 1] @ x))`.
    """
    require_one_dtype(x, gate_up, down)
    require(not choices.is_float and x.rank > 1, "it needs tokens [..., hidden] and integer choices [..., k].")
    tokens = numbered(x.rank - 1)
    chosen, rows = (*tokens, "k"), (*tokens, "hidden")
    inputs = [rows, chosen, chosen, ("expert", "two", "inner", "hidden"), ("expert", "hidden", "inner")]
    return Rule.of(
        inputs,
        rows,
        (x, choices, gates, gate_up, down),
        "contraction",
        dtype=x.dtype,
        sizes={"two": 2},
        summed=["inner"],
        whole=["hidden", "k", "two"],
        dispatch=("expert", tokens),
        products=(
            Product(("expert",), chosen, ("two", "inner"), ("hidden",), routed=("expert",)),
            Product(("expert",), chosen, ("hidden",), ("inner",), routed=("expert",)),
        ),
        kept=(Extra((*chosen, "hidden"), 2 * x.item_bytes), Extra((*chosen, "inner"), 2 * x.item_bytes)),
    )
