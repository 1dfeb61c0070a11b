"""Writes many names as one, such as `model.layers.{0-79}.mlp.up_proj`."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
MAX_RANGES_SHOWN = 4
_NUMBER = re.compile(r"(\d{1,9})", re.ASCII)
_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")


def stem(name: str) -> str:
    """The name without its layer indices."""
    return _INDEX.sub("*", name)


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def folded(names: Sequence[str]) -> str:
    """These names if they differ only in numbers, and otherwise the first with a count of the rest."""
    return _pattern(names, MAX_RANGES_SHOWN) or f"{names[0]} and {len(names) - 1} more"


def _pattern(names: Sequence[str], most_ranges: int | None) -> str | None:
    pieces = [_NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in pieces}) > 1:
        return None
    columns = [set(column) for column in zip(*pieces, strict=True)]
    varying = [column for column in columns if len(column) > 1]
    is_plain = all(number == str(int(number)) for column in varying for number in column)
    if not is_plain or math.prod(map(len, varying)) != len(names):
        return None
    return "".join(f"{{{ranges(map(int, each), most_ranges)}}}" if len(each) > 1 else min(each) for each in columns)


def listed(names: Iterable[str]) -> str:
    """Exactly these names, such as `layers.{0-3}.{up,down}, head`."""
    endings: dict[str, list[str]] = {}
    for group in grouped(names, stem):
        pattern = _pattern(group, None)
        for label in [pattern] if pattern else group:
            start, dot, ending = label.rpartition("}.")
            endings.setdefault(start + dot if dot else label, []).append(ending if dot else "")
    return ", ".join(start + (f"{{{','.join(ends)}}}" if len(ends) > 1 else ends[0]) for start, ends in endings.items())


def ranges(numbers: Iterable[int], most: int | None = MAX_RANGES_SHOWN) -> str:
    """Such as `0-3,8`, or `0,8,...,56` for an even step."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in runs]
    if len(parts) <= MAX_RANGES_SHOWN:
        return ",".join(parts)
    step = runs[1][0] - runs[0][0]
    if all(run == [runs[0][0] + step * place, runs[0][1] + step * place] for place, run in enumerate(runs)):
        return f"{parts[0]},{parts[1]},...,{parts[-1]}"
    rest = sum(last - first + 1 for first, last in runs[most or len(runs) :])
    return ",".join(parts[:most]) + (f" and {rest} more" if rest else "")
