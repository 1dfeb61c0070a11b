"""The graph as users and front ends write it."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from planner.schema import Schema
from planner.tensors import DType, Shape, TensorType

MAX_OPS = 200_000
Name = Annotated[str, Field(min_length=1, max_length=1000)]


class Source(Schema):
    """A tensor that comes from outside the graph. Its shape is global."""

    name: Name
    shape: Shape
    dtype: DType = "float32"

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


class Input(Source):
    requires_grad: bool = False
    batch_dim: int | Literal["auto"] | None = "auto"
    seq_dim: int | Literal["auto"] | None = "auto"


class Parameter(Source):
    requires_grad: bool = True
    aliases: tuple[Name, ...] = Field((), description="Other names of a tied weight.")


class Buffer(Source):
    """State without a gradient, such as running statistics."""

    update: Name | None = Field(None, description="The op whose result replaces the buffer after each step.")
    aliases: tuple[Name, ...] = ()


class Op(Schema):
    """An op has one result, which bears the op's name."""

    name: Name
    op: Name
    inputs: tuple[Name, ...] = Field((), max_length=4096)
    attrs: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("attrs", mode="before")
    @classmethod
    def _spell_infinities(cls, attrs: Any) -> Any:
        return to_json_numbers(attrs)


class Graph(Schema):
    # Each list stops at its first bad entry: an error takes a kilobyte, and a graph could hold millions.
    inputs: tuple[Input, ...] = Field((), max_length=MAX_OPS, fail_fast=True)
    parameters: tuple[Parameter, ...] = Field((), max_length=MAX_OPS, fail_fast=True)
    buffers: tuple[Buffer, ...] = Field((), max_length=MAX_OPS, fail_fast=True)
    ops: tuple[Op, ...] = Field(max_length=MAX_OPS, fail_fast=True)
    outputs: tuple[Name, ...] = Field(min_length=1, max_length=MAX_OPS, fail_fast=True)
    name: str | None = Field(None, max_length=200, description="What reports call the model.")

    @property
    def sources(self) -> tuple[Input | Parameter | Buffer, ...]:
        return (*self.inputs, *self.parameters, *self.buffers)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


def to_json_numbers(value: Any) -> Any:
    """Attrs as JSON tools keep them: with sorted keys, lists for tuples, and the strings "inf", "-inf" and "nan"."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {key: to_json_numbers(item) for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))}
    if isinstance(value, list | tuple):
        return [to_json_numbers(item) for item in value]
    return value
