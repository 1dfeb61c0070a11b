"""Parses JSON from strangers in bounded time and memory."""

import json
from typing import Any

import pydantic_core

from planner.errors import InvalidInputError

MAX_NESTING = 32
MAX_VALUES = 4_000_000
MAX_ITEMS = 250_000
_TOO_DEEP = f"The body is nested deeper than the limit of {MAX_NESTING} levels."


def parse_json(body: bytes) -> Any:
    # Counted before parsing, because three bytes of empty list become a hundred of memory.
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise InvalidInputError(f"The body has more than the limit of {MAX_VALUES:,} JSON values.")
    try:
        document = pydantic_core.from_json(body.decode(json.detect_encoding(body)))
    except ValueError as error:
        too_deep = "recursion limit" in str(error)
        raise InvalidInputError(_TOO_DEEP if too_deep else f"The body is not valid JSON: {error}.") from None
    _check_containers(document)
    return document


def _check_containers(document: object) -> None:
    level: list[Any] = [document] if isinstance(document, dict | list) else []
    for _ in range(MAX_NESTING):
        if max(map(len, level), default=0) > MAX_ITEMS:
            raise InvalidInputError(f"A list or object in the body has more than the limit of {MAX_ITEMS:,} items.")
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise InvalidInputError(_TOO_DEEP)
