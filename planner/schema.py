"""The base of every model that users write, and the wording of its validation errors."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from planner.errors import InvalidInputError, suggestion

MAX_ERRORS_SHOWN = 5
Model = TypeVar("Model", bound=BaseModel)


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        return refuse_unknown_keys(data, cls)


def refuse_unknown_keys(data: Any, model: type[BaseModel]) -> Any:
    if isinstance(data, Mapping) and not data.keys() <= (known := model.__pydantic_fields__).keys():
        key = str(next(key for key in data if key not in known))[:100]
        hint = suggestion(key, known) or f" Known keys: {', '.join(known) or 'none'}."
        raise ValueError(f"unknown key {key!r}.{hint}")
    return data


def describe(error: ValidationError) -> str:
    """One line per problem, each with the path of the value."""
    lines = []
    for problem in error.errors(include_url=False)[:MAX_ERRORS_SHOWN]:
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"]).lstrip(".")
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(f"{path}: {message}" if path else message)
    if error.error_count() > MAX_ERRORS_SHOWN:
        lines.append(f"... and {error.error_count() - MAX_ERRORS_SHOWN} more")
    return "\n".join(lines)


def validate(model: type[Model], data: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidInputError(describe(error)) from None
