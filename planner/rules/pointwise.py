"""Ops that treat every element alike, with broadcasting."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.rules.registry import rule
from planner.rules.rule import OUTPUT, Rule, require
from planner.tensors import DType, TensorType, promote

Scalar = bool | int | float
Probability = Annotated[float, Field(ge=0, le=1)]
Saves = Mapping[int, tuple[int, ...]]


def pointwise(*operands: TensorType, **traits: Any) -> Rule:
    return Rule.parse(", ".join(["..."] * len(operands)) + " -> ...", operands, "pointwise", **traits)


def floating(dtype: str) -> str:
    return dtype if TensorType((), dtype).is_float else "float32"


@rule("identity")
def identity(x: TensorType) -> Rule:
    return pointwise(x, linear=((0,),), saves={0: ()}, passes=(0, 0))


@rule("detach")
def detach(x: TensorType) -> Rule:
    return pointwise(x, saves={}, passes=(0, 0))


@rule("cast")
def cast(x: TensorType, *, dtype: DType) -> Rule:
    widens = x.is_float and promote(x, TensorType(x.shape, dtype)) == dtype
    return pointwise(x, dtype=dtype, saves={0: ()}, linear=((0,),) if widens else ())


@rule("neg")
def negate(x: TensorType) -> Rule:
    return pointwise(x, linear=((0,),), saves={0: ()})


@rule("relu")
def relu(x: TensorType) -> Rule:
    return pointwise(x, saves={0: (OUTPUT,)})


@rule("tanh", "sigmoid", "exp", "sqrt", "rsqrt", "reciprocal")
def differentiated_from_result(x: TensorType) -> Rule:
    return pointwise(x, dtype=floating(x.dtype), saves={0: (OUTPUT,)})


@rule("silu", "log", "log1p", "sin", "cos", "erf", "softplus", "mish", "hardswish", "hardsigmoid", "log_sigmoid")
def differentiated_from_input(x: TensorType) -> Rule:
    return pointwise(x, dtype=floating(x.dtype))


@rule("abs", "floor", "ceil", "round", "sign")
def keeping_dtype(x: TensorType) -> Rule:
    return pointwise(x)


@rule("gelu")
def gelu(x: TensorType, *, approximate: Literal["none", "tanh"] = "none") -> Rule:
    return pointwise(x, dtype=floating(x.dtype))


@rule("leaky_relu")
def leaky_relu(x: TensorType, *, slope: float = 0.01) -> Rule:
    return pointwise(x, dtype=floating(x.dtype))


@rule("elu")
def elu(x: TensorType, *, alpha: float = 1.0) -> Rule:
    return pointwise(x, dtype=floating(x.dtype))


@rule("clamp")
def clamp(x: TensorType, *, min: Scalar | None = None, max: Scalar | None = None) -> Rule:
    require(min is not None or max is not None, "it needs `min` or `max`.")
    return pointwise(x, dtype=floating(x.dtype) if float in (type(min), type(max)) else x.dtype)


@rule("logical_not", "isnan", "isinf")
def predicate(x: TensorType) -> Rule:
    return pointwise(x, dtype="bool")


@rule("dropout")
def dropout(x: TensorType, *, p: Probability = 0.5) -> Rule:
    require(x.is_float, "the input must be floating point.")
    # The backward draws the mask again from the same seed, so nothing is kept.
    return pointwise(x, saves={0: ()}, random=True, passes=(1.5, 1.5))


@rule("where")
def where(condition: TensorType, chosen: TensorType, other: TensorType) -> Rule:
    require(condition.dtype == "bool", "the condition must be bool.")
    return pointwise(condition, chosen, other, dtype=promote(chosen, other), saves={1: (0,), 2: (0,)})


def _operands(a: TensorType, b: TensorType | None, scalar: Scalar | None) -> tuple[tuple[TensorType, ...], str]:
    """The inputs and the promoted dtype of a binary op, whose second operand is a tensor or the attr `scalar`."""
    require((b is None) != (scalar is None), "it takes two inputs, or one input and the attr `scalar`.")
    if b is not None:
        return (a, b), promote(a, b)
    if isinstance(scalar, float):
        return (a,), floating(a.dtype)
    return (a,), "int64" if a.dtype == "bool" and not isinstance(scalar, bool) else a.dtype


@rule("add", "sub")
def add(a: TensorType, b: TensorType | None = None, *, scalar: Scalar | None = None, reverse: bool = False) -> Rule:
    """`reverse` swaps the operands, as in `1 - x`."""
    operands, dtype = _operands(a, b, scalar)
    saves = dict.fromkeys(range(len(operands)), ())
    return pointwise(*operands, dtype=dtype, saves=saves, linear=((0, 1),) if b else (), passes=(1, 0))


@rule("mul")
def mul(a: TensorType, b: TensorType | None = None, *, scalar: Scalar | None = None, reverse: bool = False) -> Rule:
    operands, dtype = _operands(a, b, scalar)
    saves: Saves = {0: (1,), 1: (0,)} if b else {0: ()}
    return pointwise(*operands, dtype=dtype, saves=saves, linear=((0,), (1,)) if b else ((0,),))


@rule("div")
def div(a: TensorType, b: TensorType | None = None, *, scalar: Scalar | None = None, reverse: bool = False) -> Rule:
    operands, dtype = _operands(a, b, scalar)
    saves: Saves | None = None if reverse else {0: (1,), 1: (0, 1)} if b else {0: ()}
    return pointwise(*operands, dtype=floating(dtype), saves=saves, linear=() if reverse else ((0,),))


@rule("pow", "maximum", "minimum", "floor_divide", "remainder")
def binary(a: TensorType, b: TensorType | None = None, *, scalar: Scalar | None = None, reverse: bool = False) -> Rule:
    operands, dtype = _operands(a, b, scalar)
    return pointwise(*operands, dtype=dtype)


@rule("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor")
def compare(a: TensorType, b: TensorType | None = None, *, scalar: Scalar | None = None, reverse: bool = False) -> Rule:
    return pointwise(*_operands(a, b, scalar)[0], dtype="bool")


@rule("rope")
def rope(x: TensorType, cos: TensorType, sin: TensorType) -> Rule:
    """Rotary embedding: `x * cos + concat(-x[..., half:], x[..., :half]) * sin`."""
    require(x.rank > 0 and x.shape[-1] % 2 == 0, "the last dim must be even.")
    saves = {0: (1, 2), 1: (0,), 2: (0,)}
    notation = "... pair, ... pair, ... pair -> ... pair"
    return Rule.parse(notation, (x, cos, sin), "pointwise", whole=["pair"], saves=saves, passes=(2.5, 2.5))
