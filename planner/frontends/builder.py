"""Builds typed ops one at a time. A front end writes them naively; `finish` makes the graph that the search wants."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from planner.graph.schema import Buffer, Input, Parameter
from planner.rules import Rule, rule_for
from planner.tensors import TensorType

Number = bool | int | float
_serials = itertools.count()


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A source or the result of an op. `value["axis"]` is an attr as the op's rule normalised it."""

    op: str
    type: TensorType
    inputs: tuple["Value", ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    rule: Rule | None = None
    source: Input | Parameter | Buffer | None = None
    scope: str = ""
    """The dotted path of the module that computes it."""
    constant: bool = False
    """It depends on no source and on nothing random."""
    varying: bool = False
    """A gradient can flow from it to a source."""
    shared: bool = False
    """It had several readers before the current pass."""
    serial: int = field(default_factory=_serials.__next__)
    facts: dict[str, Any] = field(default_factory=dict)
    """What analyses have found out, so that each runs once."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    @property
    def input(self) -> "Value":
        return self.inputs[0]

    @property
    def family(self) -> str:
        return self.rule.family if self.rule else "source"

    def __getitem__(self, attr: str) -> Any:
        assert self.rule
        return self.rule.attrs[attr]

    def __repr__(self) -> str:
        return f"<{self.op} {self.type}>"


Rewrite = Callable[["Builder", Value], Value | None]
"""Gets an op whose inputs are already rewritten, and returns an equal value or None.

A value of another type is ignored, which spares each rewrite the rules of dtype promotion.
"""


class Builder:
    """Without rewrites it records ops exactly as given. With them it also shares equal ops."""

    def __init__(self, rewrites: Mapping[str, Sequence[Rewrite]] | None = None) -> None:
        self.scope = ""
        self._rewrites = rewrites
        self._known: dict[tuple[Rule, tuple[Value, ...]], Value] = {}

    def source(self, source: Input | Parameter | Buffer) -> Value:
        varying = not isinstance(source, Buffer) and source.requires_grad and source.type.is_float
        return Value("source", source.type, source=source, varying=varying)

    def op(self, op: str, /, *inputs: Value, **attrs: Any) -> Value:
        rule = rule_for(op, tuple(value.type for value in inputs), attrs)
        if known := self._known.get((rule, inputs)):
            return known
        value = Value(
            op,
            rule.result,
            inputs,
            attrs,
            rule,
            scope=self.scope,
            constant=not rule.random and all(value.constant for value in inputs),
            varying=any(inputs[operand].varying for operand in rule.saves),
        )
        if self._rewrites is None:
            return value
        for rewrite in (*self._rewrites.get(op, ()), *self._rewrites.get("*", ())):
            if (replacement := rewrite(self, value)) and replacement.type == value.type:
                value = replacement
                break
        if not rule.random:
            self._known[rule, inputs] = value
        return value

    def like(self, value: Value, /, *inputs: Value, **attrs: Any) -> Value:
        """The op of `value` on other inputs, in its module."""
        with self.inside(value.scope):
            return self.op(value.op, *inputs, **{**value.attrs, **attrs})

    @contextmanager
    def inside(self, scope: str) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if shape == x.shape else self.op("reshape", x, shape=shape)

    def expand(self, x: Value, shape: Iterable[int]) -> Value:
        shape = tuple(shape)
        return x if shape == x.shape else self.op("expand", x, shape=shape)

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        perm = tuple(dim % x.rank for dim in perm)
        return x if perm == tuple(range(x.rank)) else self.op("transpose", x, perm=perm)

    def swap(self, x: Value, first: int = -2, second: int = -1) -> Value:
        perm = list(range(x.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.transpose(x, perm)

    def slice(self, x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        taken = range(x.shape[axis])[start:stop:step]
        if len(taken) == x.shape[axis]:
            return x
        stop = taken[-1] + 1 if taken else taken.start
        return self.op(
            "slice", x, axis=axis % x.rank, start=taken.start, stop=stop, **({"step": step} if step > 1 else {})
        )

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        filled = [part for part in parts if part.shape[axis]] or parts[:1]
        return filled[0] if len(filled) == 1 else self.op("concat", *filled, axis=axis % filled[0].rank)

    def with_rank(self, x: Value, rank: int) -> Value:
        """Adds the leading dims of size 1 that broadcasting implies."""
        return self.reshape(x, (1,) * (rank - x.rank) + x.shape)

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)

    def detach(self, x: Value) -> Value:
        return self.op("detach", x) if x.varying else x

    def full(self, shape: Iterable[int], value: Number, dtype: str) -> Value:
        """An expanded scalar, which is the one form of a uniform tensor that rewrites know."""
        kind = bool if dtype == "bool" else float if TensorType((), dtype).is_float else int
        return self.expand(self.op("full", shape=(), value=kind(value), dtype=dtype), shape)

    def arange(self, length: int, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, ... along one dim of `rank`."""
        return self.reshape(
            self.op("arange", length=length), (length if dim == axis % rank else 1 for dim in range(rank))
        )

    def binary(self, op: str, left: Value | Number, right: Value | Number) -> Value:
        if not isinstance(left, Value):
            assert isinstance(right, Value)
            return self.op(op, right, scalar=left, reverse=True)
        return self.op(op, left, right) if isinstance(right, Value) else self.op(op, left, scalar=right)


def ancestry(results: Iterable[Value]) -> list[Value]:
    """The given values and all that they are computed from, in the order of their making."""
    found = set(results)
    waiting = list(found)
    while waiting:
        fresh = set(waiting.pop().inputs) - found
        found |= fresh
        waiting += fresh
    return sorted(found, key=lambda value: value.serial)


def readers_of(values: Iterable[Value]) -> dict[Value, list[Value]]:
    readers: dict[Value, list[Value]] = {}
    for value in values:
        readers[value] = []
        for operand in value.inputs:
            readers[operand].append(value)
    return readers


def beneath(value: Value, *ops: str) -> Value:
    """The first value down the chain of first inputs that none of `ops` made."""
    while value.op in ops:
        value = value.input
    return value
