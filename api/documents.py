"""Parses JSON from strangers in bounded time and memory."""

import json
from typing import Any

import pydantic_core

from planner.errors import InvalidInputError

MAX_NESTING = 32
MAX_VALUES = 4_000_000


def parse_json(body: bytes) -> Any:
    # Counted before parsing, because three bytes of empty list become a hundred of memory.
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise InvalidInputError(f"The body has more than the limit of {MAX_VALUES:,} JSON values.")
    too_deep = InvalidInputError(f"The body is nested deeper than the limit of {MAX_NESTING} levels.")
    try:
        document = pydantic_core.from_json(body.decode(json.detect_encoding(body)))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise too_deep from None
        raise InvalidInputError(f"The body is not valid JSON: {error}.") from None
    if _nesting(document) > MAX_NESTING:
        raise too_deep
    return document


def _nesting(document: object) -> int:
    depth = 0
    level: list[Any] = [document] if isinstance(document, dict | list) else []
    while level:
        depth += 1
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth
