"""Reads and writes users' files."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from planner.errors import InvalidInputError


def read_document(path: Path) -> Any:
    """The content of a JSON or YAML file."""
    import yaml

    try:
        data = path.read_bytes()
        if path.suffix.lower() in (".yaml", ".yml"):
            return yaml.safe_load(data)
        return json.loads(data)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidInputError(f"Cannot parse {path}: {error}") from None


def write_atomically(path: Path, data: bytes) -> None:
    """A failure leaves the old file whole."""
    target = path.resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():
            path.write_bytes(data)
        else:
            temporary.write_bytes(data)
            os.replace(temporary, target)
    except OSError as error:
        temporary.unlink(missing_ok=True)
        raise InvalidInputError(f"Cannot write {path}: {error.strerror}.") from None
