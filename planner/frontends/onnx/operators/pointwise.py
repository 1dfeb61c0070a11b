"""Arithmetic, comparisons and activations."""

from functools import reduce

from planner.frontends.builder import Value
from planner.frontends.constants import uniform
from planner.frontends.onnx.files import dtype_of
from planner.frontends.onnx.operators.registry import Node, Static, supported, translates

_RENAMED = {
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "Max": "maximum",
    "Min": "minimum",
    "Sum": "add",
    "Mean": "add",
}


@translates("Abs Ceil Cos Erf Exp Floor HardSwish IsInf IsNaN Log Mish Neg Reciprocal Relu Round Sigmoid Sign Sin")
@translates("Softplus Sqrt Tanh Add Sub Mul Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not")
def namesake(node: Node, *inputs: Value) -> Value:
    return node.op(_RENAMED.get(node.kind, node.kind.lower()), *inputs)


@translates("Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan")
def trigonometric(node: Node, x: Value) -> Value:
    name = f"aten::{node.kind.lower()}.default"
    return node.op("aten", x, name=name, args=[{"tensor": 0}], notation="... -> ...", dtype=x.dtype)


@translates("Identity")
def identity(node: Node, x: Value) -> Value:
    return x


@translates("Max Min Sum Mean")
def of_many(node: Node, *inputs: Value) -> Value:
    result = reduce(lambda left, right: node.op(_RENAMED[node.kind], left, right), inputs)
    return node.op("div", result, scalar=len(inputs)) if node.kind == "Mean" else result


@translates("Div")
def divide(node: Node, a: Value, b: Value) -> Value:
    """Integers round towards zero."""
    if a.type.is_float:
        return node.op("div", a, b)
    magnitude = node.op("floor_divide", node.op("abs", a), node.op("abs", b))
    return node.op("mul", magnitude, node.op("mul", node.op("sign", a), node.op("sign", b)))


@translates("Mod")
def modulo(node: Node, a: Value, b: Value, *, fmod: int) -> Value:
    if fmod:
        return node.op("mul", node.op("remainder", node.op("abs", a), node.op("abs", b)), node.op("sign", a))
    return node.op("remainder", a, b)


@translates("Pow")
def power(node: Node, base: Value, exponent: Value) -> Value:
    """The result has the base's type, whatever the exponent's."""
    number = uniform(exponent) if exponent.rank == 0 else None
    return node.builder.cast(node.builder.binary("pow", base, exponent if number is None else number), base.dtype)


@translates("Cast")
def cast(node: Node, x: Value, *, to: int) -> Value:
    return node.builder.cast(x, dtype_of(to))


@translates("CastLike")
def cast_like(node: Node, x: Value, like: Value) -> Value:
    return node.builder.cast(x, like.dtype)


@translates("Clip")
def clip(node: Node, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    bounds = {"min": min, "max": max}
    numbers = {name: uniform(bound) if isinstance(bound, Value) else bound for name, bound in bounds.items()}
    if all(number is not None for number in numbers.values()):
        return node.op("clamp", x, **numbers)
    for name, bound in zip(("maximum", "minimum"), bounds.values(), strict=True):
        x = x if bound is None else node.builder.binary(name, x, bound)
    return x


@translates("LeakyRelu")
def leaky_relu(node: Node, x: Value, *, alpha: float) -> Value:
    return node.op("leaky_relu", x, slope=alpha)


@translates("PRelu")
def parametric_relu(node: Node, x: Value, slope: Value) -> Value:
    return node.op("where", node.op("lt", x, scalar=0), node.op("mul", x, slope), x)


@translates("Elu Selu")
def elu(node: Node, x: Value, *, alpha: float, gamma: float = 1.0) -> Value:
    return node.op("mul", node.op("elu", x, alpha=alpha), scalar=gamma)


@translates("HardSigmoid")
def hard_sigmoid(node: Node, x: Value, *, alpha: float, beta: float) -> Value:
    return node.op("clamp", node.op("add", node.op("mul", x, scalar=alpha), scalar=beta), min=0.0, max=1.0)


@translates("Gelu")
def gelu(node: Node, x: Value, *, approximate: str) -> Value:
    return node.op("gelu", x, approximate=approximate)


@translates("Swish")
def swish(node: Node, x: Value, *, alpha: float) -> Value:
    return node.op("mul", x, node.op("sigmoid", node.op("mul", x, scalar=alpha)))


@translates("Softsign")
def softsign(node: Node, x: Value) -> Value:
    return node.op("div", x, node.op("add", node.op("abs", x), scalar=1))


@translates("Dropout")
def dropout(
    node: Node, x: Value, ratio: Static | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    supported(not (training_mode and node.number(training_mode)), "training mode")
    return x, node.builder.full(x.shape, True, "bool" if node.version >= 10 else x.dtype)
