"""A translator takes a node's inputs by position, and its attributes as keywords with the opset's defaults filled in.

Where a later opset turned an attribute into an input, one parameter serves both. An attribute that a translator does
not take is refused unless it has its default value.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import numpy as np

from planner.errors import CaptureError
from planner.frontends.builder import Builder, Number, Value
from planner.frontends.constants import Array, from_array

Translator = TypeVar("Translator", bound=Callable[..., Any])
OPERATORS: dict[str, Callable[..., Any]] = {}
Static = Value | Sequence[Number] | Number
"""An input whose elements must be known, or an attribute."""


@dataclass(frozen=True)
class Node:
    builder: Builder
    kind: str
    version: int
    """The opset in which the op last changed."""
    output_count: int
    known: Callable[[Value], Array | None]

    def op(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        return self.builder.op(op, *inputs, **attrs)

    def constant(self, elements: Any, dtype: str = "int64") -> Value:
        return from_array(self.builder, np.asarray(elements), dtype)

    def array(self, given: Static | None) -> Array:
        array = self.known(given) if isinstance(given, Value) else np.asarray(() if given is None else given)
        if array is None:
            raise CaptureError("a shape, axis or condition depends on the inputs' values, and a plan needs it fixed.")
        return array

    def ints(self, given: Static | None) -> list[int]:
        return [int(number) for number in self.array(given).ravel().tolist()]

    def number(self, given: Static | None) -> Any:
        return self.array(given).item()


def translates(names: str) -> Callable[[Translator], Translator]:
    def register(function: Translator) -> Translator:
        OPERATORS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@cache
def keywords_of(translate: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(translate).parameters)


def supported(condition: object, what: str) -> None:
    if not condition:
        raise CaptureError(f"{what} is not supported.")
