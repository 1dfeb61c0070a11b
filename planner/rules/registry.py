"""Finds an op's rule. A rule function's positional parameters are the op's inputs, and its keywords the op's attrs."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, TypeVar

from pydantic import ConfigDict, create_model

from planner.errors import InvalidInputError, suggestion
from planner.rules.rule import Rule
from planner.schema import Schema, validate
from planner.tensors import TensorType

RuleFunction = TypeVar("RuleFunction", bound=Callable[..., Rule])
RULES: dict[str, Callable[..., Rule]] = {}


class _Attrs(Schema):
    model_config = ConfigDict(allow_inf_nan=True)


def rule(*ops: str) -> Callable[[RuleFunction], RuleFunction]:
    def register(function: RuleFunction) -> RuleFunction:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def rule_for(op: str, operands: tuple[TensorType, ...], attrs: Mapping[str, Any]) -> Rule:
    return _interned(op, operands, json.dumps(attrs) if attrs else "{}")


@lru_cache(maxsize=65_536)
def _interned(op: str, operands: tuple[TensorType, ...], attrs_json: str) -> Rule:
    if op not in RULES:
        raise InvalidInputError(f"unknown op {op!r}.{suggestion(op, RULES)}")
    function = RULES[op]
    fewest, most, model = _signature(function)
    if not fewest <= len(operands) <= most:
        wanted = f"{fewest}" if fewest == most else f"at least {fewest}" if most > 100 else f"{fewest} to {most}"
        raise InvalidInputError(f"it takes {wanted} inputs, not {len(operands)}.")
    attrs = dict(validate(model, json.loads(attrs_json)))
    found = function(*operands, **attrs)
    return replace(found, op=op, attrs={**attrs, **found.attrs})


@cache
def _signature(function: Callable[..., Rule]) -> tuple[int, float, type[Schema]]:
    parameters = inspect.signature(function).parameters.values()
    inputs = [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    fields: dict[str, Any] = {
        parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for parameter in parameters
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    fewest = sum(parameter.default is parameter.empty for parameter in inputs)
    return fewest, float("inf") if variadic else len(inputs), create_model("attrs", __base__=_Attrs, **fields)
