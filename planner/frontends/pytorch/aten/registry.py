"""A translator takes a `Call` and the ATen op's arguments, with values for tensors, and returns its results' values.

It returns None for a case that it leaves to the fallback or to PyTorch's decomposition. The tracer casts each result
to the dtype that PyTorch gives, and turns in-place ops into their pure forms beforehand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from planner.frontends.builder import Builder, Number, Value
from planner.tensors import TensorType


@dataclass
class Call:
    builder: Builder
    results: Sequence[TensorType]
    name: str
    overload: str
    strides: tuple[int, ...]
    """Of the first argument."""
    writes: dict[int, Value] = field(default_factory=dict)
    """New values for arguments, by position, such as running statistics."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    @property
    def dtype(self) -> str:
        return self.results[0].dtype

    def op(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        return self.builder.op(op, *inputs, **attrs)

    def tensor(self, item: Value | Number) -> Value:
        """A number or a value in the result's dtype."""
        return (
            self.builder.cast(item, self.dtype) if isinstance(item, Value) else self.builder.full((), item, self.dtype)
        )


Translator = TypeVar("Translator", bound=Callable[..., Value | Sequence[Value] | None])
TRANSLATORS: dict[str, Callable[..., Value | Sequence[Value] | None]] = {}


def translates(names: str) -> Callable[[Translator], Translator]:
    def register(translator: Translator) -> Translator:
        TRANSLATORS.update(dict.fromkeys(names.split(), translator))
        return translator

    return register
