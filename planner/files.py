"""Reads and writes users' files."""

import json
import os
import re
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from planner.errors import InvalidInputError

DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml")
MAX_YAML_VALUES = 5_000_000
"""With its aliases written out."""
_EXPONENT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")


def read_document(path: Path, unique_keys: bool = True) -> Any:
    """The content of a JSON or YAML file. A key that is given twice is refused, unless the file is our own."""
    try:
        data = path.read_bytes()
        if path.suffix.lower() in (".yaml", ".yml"):
            return _parse_yaml(data)
        return json.loads(data, object_pairs_hook=_without_repeats if unique_keys else None)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InvalidInputError(f"Cannot parse {path}: {error}") from None
    except RecursionError:
        raise InvalidInputError(f"Cannot parse {path}: it is nested too deeply.") from None


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r:.100} is given twice.")
    return found


def _parse_yaml(data: bytes) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads 1e9 as a number, as JSON and YAML 1.2 do."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("+-0123456789"))

    @cache
    def count_values(node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            _without_repeats([(str(key.value), None) for key, _ in node.value if key.value != "<<"])
            return 1 + sum(count_values(key) + count_values(value) for key, value in node.value)
        return 1 + sum(map(count_values, node.value)) if isinstance(node, yaml.SequenceNode) else 1

    try:
        loader = Loader(data)
        if (root := loader.get_single_node()) is not None and count_values(root) > MAX_YAML_VALUES:
            raise ValueError(f"it has over {MAX_YAML_VALUES:,} values, with its aliases written out.")
        return None if root is None else loader.construct_document(root)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete. A link is followed, and a device is written to."""
    target = Path(os.path.realpath(path))
    temporary = target.parent.joinpath(f".{uuid.uuid4().hex}.tmp")
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
            return
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise InvalidInputError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    """A failure leaves the old file whole."""
    with replacing(path) as file:
        file.write(data)
