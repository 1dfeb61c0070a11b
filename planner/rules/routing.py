"""The product of tokens with the matrices that they choose, for expert blocks that the op `moe` does not describe."""

from planner.rules.contractions import require_one_dtype
from planner.rules.registry import rule
from planner.rules.rule import Extra, Product, Rule, numbered, require
from planner.tensors import TensorType


@rule("expert_matmul")
def expert_matmul(x: TensorType, choices: TensorType, weights: TensorType, *, transpose_b: bool = False) -> Rule:
    """Multiplies each row of `x` [..., in] by the matrix of `weights` [experts, in, out] that `choices` [...] names.

    `x` broadcasts to the choices. A device that holds some of the experts gives zero for the others.
    """
    require_one_dtype(x, weights)
    require(not choices.is_float and x.rank == choices.rank + 1, "it needs rows [..., in] and integer choices [...].")
    tokens = numbered(choices.rank)
    matrix = ("expert", "out", "in") if transpose_b else ("expert", "in", "out")
    found = Rule.of(
        [(*tokens, "in"), tokens, matrix],
        (*tokens, "out"),
        (x, choices, weights),
        "contraction",
        dtype=x.dtype,
        broadcast=tokens,
        summed=["in", "expert"],
        saves={0: (1, 2), 2: (0, 1)},
        kept=(Extra(tokens, 8),),
        products=(Product(("expert",), tokens, ("out",), ("in",), routed=("expert",)),),
    )
    require(found.result.shape[:-1] == choices.shape, "the rows must broadcast to the choices.")
    return found
