"""Ops without inputs. Each device makes just its own tile."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field

from planner.rules.pointwise import Scalar
from planner.rules.registry import rule
from planner.rules.rule import Rule, numbered, require
from planner.tensors import DType, Shape

MAX_CONSTANT_ELEMENTS = 1 << 20


def _source(shape: tuple[int, ...], dtype: str, **traits: Any) -> Rule:
    dims = numbered(len(shape))
    return Rule.of([], dims, [], "source", dtype=dtype, sizes=dict(zip(dims, shape, strict=True)), **traits)


@rule("full")
def full(*, shape: Shape, value: Scalar, dtype: DType = "float32") -> Rule:
    return _source(shape, dtype)


@rule("arange")
def arange(
    *, length: Annotated[int, Field(ge=0)], start: int | float = 0, step: int | float = 1, dtype: DType = "int64"
) -> Rule:
    return _source((length,), dtype)


@rule("constant")
def constant(
    *,
    shape: Shape,
    values: Annotated[tuple[Scalar, ...], Field(max_length=MAX_CONSTANT_ELEMENTS)],
    dtype: DType = "float32",
) -> Rule:
    """`values` is flat, in row-major order."""
    require(len(values) == math.prod(shape), f"{len(values)} values do not fill the shape {list(shape)}.")
    return _source(shape, dtype)


@rule("random")
def random(*, shape: Shape, distribution: Literal["uniform", "normal"] = "uniform", dtype: DType = "float32") -> Rule:
    return _source(shape, dtype, random=True)
