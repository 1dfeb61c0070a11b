"""What the planner knows about an op.

Every dim of every operand belongs to one named *factor*, or to none if it is broadcast. Splitting a factor over
devices cuts all of its dims alike. A factor is a map (nothing to exchange) unless the rule lists it as:

    summed   each device gets a partial sum of the result
    stat     the kernel reduces small statistics among the devices
    whole    it may not be split

A dim with a `Window` has another size than its factor. Each device then reads the span that its tile needs, which
covers halos, slices, reshapes and shared key heads alike.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from planner.errors import InvalidInputError
from planner.tensors import TensorType, promote

OUTPUT = -1
"""The operand position of the result."""

Dims = tuple[str | None, ...]
Family = Literal["pointwise", "view", "reduction", "contraction", "index", "window", "source", "opaque"]


class Window(NamedTuple):
    """The span of a dim that belongs to a tile of its factor."""

    stride: int = 1
    before: int = 0
    after: int = 0
    divisor: int = 1
    unit: int = 1

    def span(self, start: int, stop: int, size: int) -> tuple[int, int]:
        low = self.unit * ((start * self.stride + self.before) // self.divisor)
        high = self.unit * (((stop - 1) * self.stride + self.after) // self.divisor + 1)
        low = min(max(low, 0), size)
        return low, (min(max(high, low), size) if stop > start else low)


class Statistic(NamedTuple):
    """One all-reduce that the kernel runs when a stat factor is split: `width` float32 values per unreduced index."""

    width: int = 1
    phase: Literal["forward", "backward"] = "forward"


class Product(NamedTuple):
    """A matrix product that the kernel runs, by the factors of its sizes.

    The rows are shared among the factors in `routed`, as tokens are among experts.
    """

    batch: tuple[str, ...]
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    inner: tuple[str, ...]
    routed: tuple[str, ...] = ()
    share: float = 1.0


class Scores(NamedTuple):
    """The attention that the kernel runs. `visible` is the share of query-key pairs that the mask leaves."""

    batch_heads: tuple[str, ...]
    queries: str
    keys: str
    head_dim: str
    visible: float
    causal: bool


class Extra(NamedTuple):
    """A tensor private to the kernel, by the factors of its size."""

    factors: tuple[str, ...]
    item_bytes: int


@dataclass(frozen=True, eq=False)
class Rule:
    """Rules are interned by `rule_for`, so equal ops share one object and identity is equality."""

    family: Family
    operands: tuple[TensorType, ...]
    result: TensorType
    dims: tuple[Dims, ...]
    """The factor of each dim, for the inputs and then the result, so that `dims[OUTPUT]` works."""
    sizes: Mapping[str, int]
    saves: Mapping[int, tuple[int, ...]]
    """For each input that has a gradient, the operands that this gradient reads."""
    summed: frozenset[str] = frozenset()
    stat: frozenset[str] = frozenset()
    whole: frozenset[str] = frozenset()
    windows: Mapping[tuple[int, int], Window] = field(default_factory=dict)
    """By operand and dim."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Sets of inputs that may be partial sums together, which makes the result one."""
    statistics: tuple[Statistic, ...] = ()
    dispatch: tuple[str, tuple[str, ...]] | None = None
    """A factor that is split only together with one of the token factors, by sending tokens to their experts."""
    products: tuple[Product, ...] = ()
    scores: Scores | None = None
    passes: tuple[float, float] = (1.0, 1.0)
    """How often the forward and the backward kernel stream their operands. A forward 0 is a view of input 0."""
    kept: tuple[Extra, ...] = ()
    """What the kernel keeps for its backward, besides operands."""
    random: bool = False
    op: str = ""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Checked and with defaults filled in; the kernel gets them as keywords. Giving them again gives the same rule."""

    @cached_property
    def splittable(self) -> tuple[str, ...]:
        return tuple(factor for factor, size in self.sizes.items() if factor not in self.whole and size > 1)

    @property
    def is_view(self) -> bool:
        return self.passes[0] == 0

    def type_of(self, operand: int) -> TensorType:
        return self.result if operand == OUTPUT else self.operands[operand]

    @classmethod
    def parse(cls, notation: str, operands: Sequence[TensorType], family: Family, **traits: Any) -> "Rule":
        """A rule from text such as `... m k, k n -> ... m n`. Dims under `...` align right and broadcast."""
        left, arrow, right = notation.partition("->")
        terms = [term.split() for term in left.split(",")]
        if not arrow or len(terms) != len(operands):
            raise InvalidInputError(
                f"the rule {notation!r} needs one term for each of {len(operands)} inputs, and '->'."
            )
        spare = [operand.rank - len(term) + ("..." in term) for term, operand in zip(terms, operands, strict=True)]
        for position, (term, count) in enumerate(zip(terms, spare, strict=True)):
            if count < 0 or (count > 0 and "..." not in term) or term.count("...") > 1:
                raise InvalidInputError(f"input {position} must have the dims [{' '.join(term)}].")
        leading = numbered(max(spare))

        def expand(term: list[str], count: int) -> list[str]:
            return [name for word in term for name in (leading[len(leading) - count :] if word == "..." else [word])]

        inputs = [expand(term, count) for term, count in zip(terms, spare, strict=True)]
        broadcast = (*leading, *traits.pop("broadcast", ()))
        return cls.of(inputs, expand(right.split(), len(leading)), operands, family, broadcast=broadcast, **traits)

    @classmethod
    def of(
        cls,
        inputs: Sequence[Sequence[str | None]],
        output: Sequence[str | None],
        operands: Sequence[TensorType],
        family: Family,
        *,
        dtype: str | None = None,
        sizes: Mapping[str, int] | None = None,
        broadcast: Iterable[str] = (),
        saves: Mapping[int, tuple[int, ...]] | None = None,
        summed: Iterable[str] = (),
        stat: Iterable[str] = (),
        whole: Iterable[str] = (),
        **traits: Any,
    ) -> "Rule":
        """A rule from the factor of each dim. It checks the sizes and infers the result's type.

        `sizes` gives the factors that no input shows directly. An output dim without a factor has size 1.
        By default every gradient reads every input.
        """
        windows: Mapping[tuple[int, int], Window] = traits.get("windows", {})
        known = _unify_sizes(inputs, operands, dict(sizes or {}), set(broadcast), windows)
        if unknown := [factor for factor in output if factor is not None and factor not in known]:
            raise InvalidInputError(f"no input has the result's dim {unknown[0]!r}.")
        dims = [
            tuple(
                factor if factor is not None and (size == known[factor] or (position, dim) in windows) else None
                for dim, (factor, size) in enumerate(zip(factors, operand.shape, strict=True))
            )
            for position, (factors, operand) in enumerate(zip(inputs, operands, strict=True))
        ]
        shape = tuple(
            1 if factor is None else known[factor] * windows.get((OUTPUT, dim), Window()).unit
            for dim, factor in enumerate(output)
        )
        result = TensorType(shape, dtype or promote(*operands))
        if saves is None:
            saves = dict.fromkeys(range(len(operands)), tuple(range(len(operands))))
        saves = {position: read for position, read in saves.items() if result.is_float and operands[position].is_float}
        kinds = frozenset(summed), frozenset(stat), frozenset(whole)
        return cls(family, tuple(operands), result, (*dims, tuple(output)), known, saves, *kinds, **traits)


def _unify_sizes(
    inputs: Sequence[Sequence[str | None]],
    operands: Sequence[TensorType],
    known: dict[str, int],
    broadcast: set[str],
    windows: Mapping[tuple[int, int], Window],
) -> dict[str, int]:
    seen_at: dict[str, str] = {}
    for position, (factors, operand) in enumerate(zip(inputs, operands, strict=True)):
        if len(factors) != operand.rank:
            raise InvalidInputError(f"input {position} must have {len(factors)} dims, not {operand.rank}.")
        for dim, (factor, size) in enumerate(zip(factors, operand.shape, strict=True)):
            if factor is None or (position, dim) in windows:
                continue
            if factor not in known or (known[factor] == 1 and factor in broadcast):
                known[factor], seen_at[factor] = size, f"dim {dim} of input {position}"
            elif size != known[factor] and not (size == 1 and factor in broadcast):
                other = seen_at.get(factor, "the op")
                raise InvalidInputError(f"dim {dim} of input {position} is {size}, but {other} needs {known[factor]}.")
    return known


def numbered(rank: int) -> tuple[str, ...]:
    """Factor names for dims that need no better one."""
    return tuple(f"d{dim}" for dim in range(rank))


def aligned(factors: Sequence[str], operand: TensorType) -> Sequence[str]:
    """The trailing factors, for an operand that broadcasts against them."""
    if operand.rank > len(factors):
        raise InvalidInputError(f"{operand} has more than {len(factors)} dims.")
    return factors[len(factors) - operand.rank :]


def checked_axes(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Non-negative dims from one, several or (None) all."""
    axes = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    if any(not -rank <= dim < rank for dim in axes) or len({dim % rank for dim in axes}) != len(axes):
        raise InvalidInputError(f"axis {axis} does not name distinct dims of a tensor with {rank}.")
    return tuple(dim % rank for dim in axes)


def require(condition: object, message: str) -> None:
    if not condition:
        raise InvalidInputError(message)
