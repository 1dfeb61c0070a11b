"""Calls that no op of ours expresses: PyTorch runs them, under the user's rule, a rule of their kind, or whole."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload

from planner.errors import CaptureError, InvalidInputError
from planner.frontends.builder import Value
from planner.frontends.pytorch.aten import Call
from planner.frontends.pytorch.traced import DTYPE_NAMES
from planner.frontends.user_rules import USER_RULES, UserRule
from planner.rules.opaque import ALONG_DIM, ELEMENTWISE, OVER_LAST_DIMS, PURE_ATEN_OPS


@dataclass
class Complex:
    """A complex argument, by its `view_as_real`."""

    pairs: Value


def has_user_rule(func: OpOverload) -> bool:
    return func._schema.name in USER_RULES


def _is_listed(func: OpOverload) -> bool:
    return func.namespace == "aten" and func._opname in PURE_ATEN_OPS


def is_pure(func: OpOverload) -> bool:
    return not func._schema.is_mutable and torch.Tag.nondeterministic_seeded not in func.tags


def can_run(func: OpOverload) -> bool:
    return is_pure(func) and (_is_listed(func) or has_user_rule(func))


def translate(call: Call, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Value]:
    operands: list[Value] = []

    def encoded(item: Any) -> Any:
        if isinstance(item, Value):
            operands.append(item)
            return {"tensor": len(operands) - 1}
        if isinstance(item, Complex):
            return {"complex": encoded(item.pairs)}
        if isinstance(item, list | tuple):
            return [encoded(part) for part in item]
        if isinstance(item, torch.dtype):
            return {"dtype": DTYPE_NAMES[item]}
        return {"float": str(item)} if isinstance(item, float) and not math.isfinite(item) else item

    attrs = {"name": f"{func._schema.name}.{func._overloadname}", "args": encoded(args)}
    attrs |= {"kwargs": {key: encoded(item) for key, item in kwargs.items()}} if kwargs else {}
    names = [argument.name for argument in func._schema.arguments]
    given = {argument.name: argument.default_value for argument in func._schema.arguments}
    given |= dict(zip(names, args, strict=False)) | kwargs
    results = []
    for position, result in enumerate(call.results):
        found = USER_RULES.get(func._schema.name) or _rule_of_kind(func._opname, given, operands, result.shape)
        inputs, outputs = (part.strip() for part in found.notation.split("->"))
        output = outputs.split(",")[position if outputs.count(",") + 1 == len(call.results) else 0].strip()
        known = {*inputs.replace(",", " ").split(), "..."} - {"_"}
        words = output.split()
        spare = result.rank - len(words)
        new = [index + spare * ("..." in words[:index]) for index, word in enumerate(words) if word not in known]
        try:
            value = call.op(
                "aten" if _is_listed(func) else "custom",
                *operands,
                **attrs,
                notation=f"{inputs} -> {output}",
                dtype=result.dtype,
                sizes=[result.shape[dim] for dim in new if 0 <= dim < result.rank],
                summed=found.summed,
                **({"output": position} if len(func._schema.returns) > 1 else {}),
            )
        except InvalidInputError as error:
            raise CaptureError(f"the rule {found.notation!r} does not fit {func.name()}: {error}") from None
        if value.type != result:
            raise CaptureError(f"the rule {found.notation!r} gives {value.type}, but {func.name()} gives {result}.")
        results.append(value)
    return results


def _rule_of_kind(name: str, given: dict[str, Any], operands: Sequence[Value], result: tuple[int, ...]) -> UserRule:
    if name in ELEMENTWISE:
        return UserRule(", ".join(["..."] * len(operands)) + " -> ...", ())
    first = operands[0]
    free: Sequence[int] = ()
    dims = list(range(len(result)))
    if name in OVER_LAST_DIMS:
        free = range(first.rank - OVER_LAST_DIMS[name])
    elif name in ALONG_DIM and isinstance(given.get("dim"), int) and first.rank:
        free = [dim for dim in range(first.rank) if dim != given["dim"] % first.rank]
        dims = list(free) if len(result) < first.rank else dims
    elif name.startswith("fft_") and given["dim"] is not None:
        rank = first.rank - isinstance(given["self"], Complex)
        free = range(min(dim % rank for dim in ([given["dim"]] if isinstance(given["dim"], int) else given["dim"])))
    free = [dim for dim in free if all(x.rank == first.rank and x.shape[dim] == first.shape[dim] for x in operands)]

    def term(positions: Sequence[int]) -> str:
        return " ".join(f"n{dim}" if dim in free else "_" for dim in positions)

    return UserRule(", ".join(term(range(x.rank)) for x in operands) + " -> " + term(dims), ())
