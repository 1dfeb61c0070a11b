"""The rules that users give to ops of their own, and to ATen ops that have none."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from planner.errors import InvalidInputError


class UserRule(NamedTuple):
    notation: str
    summed: tuple[str, ...]


USER_RULES: dict[str, UserRule] = {}


def register_rule(op: Any, notation: str, *, summed: str | Sequence[str] = ()) -> None:
    """Says how an op may be split: `register_rule("mylib::scan", "batch _ hidden -> batch _ hidden")`.

    `op` is a `torch.library` op or its name. `notation` has a term for each tensor argument and one for each result.
    Named dims and those under `...` may be cut; `_` stays whole. Cutting a dim in `summed` gives a partial sum.
    """
    name = op if isinstance(op, str) else getattr(op, "_qualname", None) or getattr(op, "_qualified_op_name", None)
    name = name or getattr(getattr(op, "_schema", None), "name", None)
    if not isinstance(name, str) or "::" not in name:
        raise InvalidInputError(f"{op!r} is no torch.library op. Give one, or its name, such as 'mylib::scan'.")
    if notation.count("->") != 1:
        raise InvalidInputError(f"The rule {notation!r} needs one '->', as in '... m k, k n -> ... m n'.")
    USER_RULES[name.partition(".")[0]] = UserRule(
        notation, tuple(summed.split() if isinstance(summed, str) else summed)
    )
