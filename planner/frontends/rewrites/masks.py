"""Finds the causal band in an attention mask without building the mask, whose size is the square of the sequence."""

import math
import sys
from typing import NamedTuple

import numpy as np

from planner.frontends.builder import Builder, Value, beneath
from planner.frontends.constants import array_of, progression, uniform
from planner.graph.schema import Parameter

HIDING_SCORE = -9_900.0
"""Adding this or less leaves a weight of exactly zero. It is the customary -10,000, less bfloat16's rounding."""
_OPPOSITE = {"le": "gt", "lt": "ge", "ge": "lt", "gt": "le"}


class Band(NamedTuple):
    """Query i sees key j if `low <= i - j <= high`."""

    low: float = -math.inf
    high: float = math.inf

    def __and__(self, other: "Band") -> "Band":
        return Band(max(self.low, other.low), min(self.high, other.high))


class _Affine(NamedTuple):
    offset: int
    per_query: int
    per_key: int


def _keeps_last_dims(value: Value) -> bool:
    return value.op == "expand" or (value.op == "reshape" and value.shape[-2:] == (1, 1, *value.input.shape)[-2:])


def _affine(value: Value, depth: int = 8) -> _Affine | None:
    """An integer constant as a function of the last two indices."""
    if value.type.is_float or not value.constant or not depth:
        return None
    if (number := uniform(value)) is not None:
        return _Affine(int(number), 0, 0)
    if value.size == 1 and (array := array_of(value)) is not None:
        return _Affine(int(array.item()), 0, 0)
    line = beneath(value, "reshape")
    if value.size in value.shape[-2:]:
        found = (0, line["start"], line["step"]) if line.op == "arange" else progression(array_of(value))
        if found:
            return _Affine(found[1], 0, found[2]) if value.shape[-1] == value.size else _Affine(found[1], found[2], 0)
    if _keeps_last_dims(value):
        return _affine(value.input, depth - 1)
    return _combined(value, 1 if value.op == "add" else -1, depth - 1) if value.op in ("add", "sub") else None


def _combined(value: Value, sign: int, depth: int = 8) -> _Affine | None:
    """The first operand plus `sign` times the second."""
    terms = [_affine(operand, depth) for operand in value.inputs]
    if len(terms) == 1:
        terms.append(_Affine(value["scalar"], 0, 0) if isinstance(value["scalar"], int) else None)
    first, second = reversed(terms) if value["reverse"] else terms
    return _Affine(*(a + sign * b for a, b in zip(first, second, strict=True))) if first and second else None


def _band(term: Value, negated: bool, queries: int, keys: int) -> Band | None:
    if not term.constant or term.shape[-2:] != (queries, keys):
        return None
    if term.op in _OPPOSITE and (difference := _combined(term, -1)):
        op = _OPPOSITE[term.op] if negated else term.op
        # Restated as `slope * (i - j) + offset >= 0`.
        sign = 1 if op in ("ge", "gt") else -1
        slope, offset = sign * difference.per_query, sign * difference.offset - (op in ("gt", "lt"))
        if abs(slope) == 1 and difference.per_key == -difference.per_query:
            return Band(low=-offset) if slope == 1 else Band(high=offset)
    if (array := array_of(term)) is None or array.size != queries * keys:
        return None
    visible = array.reshape(queries, keys).astype(bool) ^ negated
    distance = np.subtract.outer(np.arange(queries), np.arange(keys))
    if not visible.any():
        return None
    low, high = int(distance[visible].min()), int(distance[visible].max())
    return Band(low, high) if (visible == ((low <= distance) & (distance <= high))).all() else None


def _terms(mask: Value, negated: bool = False) -> list[tuple[Value, bool]]:
    """The conditions that must all hold, each with whether it is negated."""
    if mask.op == "logical_not" or (mask.op == "eq" and mask["scalar"] == 0):
        return _terms(mask.input, not negated)
    if len(mask.inputs) == 2 and mask.op == ("logical_or" if negated else "logical_and"):
        return [term for operand in mask.inputs for term in _terms(operand, negated)]
    if mask.op == "where" and (uniform(mask.inputs[1]), uniform(mask.inputs[2])) in ((1, 0), (0, 1)):
        return _terms(mask.input, negated ^ (uniform(mask.inputs[1]) == 0))
    if mask.op == "cast" and (mask.dtype == "bool" or mask.input.dtype == "bool"):
        return _terms(mask.input, negated)
    if mask.op == "expand" or (mask.op == "reshape" and mask.shape[-mask.input.rank :] == mask.input.shape):
        return _terms(mask.input, negated)
    return [(mask, negated)]


def split_band(builder: Builder, mask: Value, queries: int, keys: int) -> tuple[Band, Value | None]:
    """A bool mask as a causal band, or no limit at all, and whatever else must hold."""
    terms = [(term, negated) for term, negated in _terms(mask) if uniform(term) != (not negated)]
    bands = [_band(term, negated, queries, keys) for term, negated in terms]
    band = Band()
    for found in filter(None, bands):
        band &= found
    if band.low == 0 <= band.high or (band.low <= 1 - keys and band.high >= queries - 1):
        terms = [term for term, found in zip(terms, bands, strict=True) if not found]
    if not band.low == 0 <= band.high:
        band = Band()
    rest = None
    for term, negated in terms:
        holds = builder.op("logical_not", term) if negated else builder.cast(term, "bool")
        rest = builder.op("logical_and", rest, holds) if rest else holds
    return band, rest


def hiding(value: Value) -> tuple[Value, Value, bool, float] | None:
    """For a `where` that hides scores: its condition, what it keeps, whether it keeps where false, and its fill."""
    if value.op == "where":
        for position in (1, 2):
            fill = uniform(beneath(value.inputs[position], "cast"))
            if fill is not None and fill <= HIDING_SCORE:
                return value.input, value.inputs[3 - position], position == 1, fill
    return None


def _fills(bias: Value) -> frozenset[float]:
    """The hiding scores that a bias may hold. Weights and products hold none, and a given mask may hold any."""
    if "fills" not in bias.facts:
        found: set[float] = set()
        if bias.source:
            is_weight = bias.varying or isinstance(bias.source, Parameter)
            found = {-sys.float_info.max} if bias.type.is_float and not is_weight else set()
        elif bias.type.is_float and bias.family in ("pointwise", "view", "source"):
            numbers = [*bias.attrs.values(), *bias.attrs.get("values", ()), *([-math.inf] if bias.op == "log" else [])]
            found = {-abs(number) for number in numbers if isinstance(number, int | float)}
            found = {number for number in found if number <= HIDING_SCORE}.union(*map(_fills, bias.inputs))
        bias.facts["fills"] = frozenset(found)
    fills: frozenset[float] = bias.facts["fills"]
    return fills


def is_moderate(bias: Value) -> bool:
    """Whether a bias hides nothing by itself."""
    return not _fills(bias)


def may_swallow_scores(bias: Value) -> bool:
    """Whether a row may be all of one finite fill that is so large that adding scores to it changes nothing."""
    return any(-math.inf < fill < 10 * HIDING_SCORE for fill in _fills(bias))
