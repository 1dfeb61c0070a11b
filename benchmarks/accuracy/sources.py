"""What is known of the software and cluster behind each dataset, and the constants fitted to it."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

FITTED_FILE = Path(__file__).with_name("fitted.json")
Constants = Mapping[str, Mapping[str, float]]
"""By site and kind of GPU, such as `selene/a100`."""


@dataclass(frozen=True)
class Source:
    site: str
    fitted: list[str] = field(default_factory=list)
    row: dict[str, Any] = field(default_factory=dict)
    """Values for the keys that a row lacks."""
    inferred: dict[str, Any] = field(default_factory=dict)
    """Values in place of those that a row marks as not stated by its source."""
    logs_reserved_memory: bool = False
    """Its peaks include what the allocator holds but does not use."""
    device: dict[str, Any] = field(default_factory=dict)
    training: dict[str, Any] = field(default_factory=dict)


@cache
def source_of(dataset: str) -> Source:
    """An unknown dataset is priced as Shardwright's own runtime."""
    known = tomllib.loads(Path(__file__).with_name("sources.toml").read_text())
    return Source(**{"site": dataset, **known.get(dataset, {})})


def fitted_constants() -> Constants:
    constants: Constants = json.loads(FITTED_FILE.read_text())
    return constants
