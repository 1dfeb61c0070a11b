"""Writes many names as one, such as `model.layers.{0-79}.mlp.up_proj`."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence

MAX_RANGES_SHOWN = 4
_NUMBER = re.compile(r"(\d{1,9})", re.ASCII)
_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")


def stem(name: str) -> str:
    """The name without its layer indices."""
    return _INDEX.sub("*", name)


def grouped(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())


def folded(names: Sequence[str]) -> str:
    """Exactly these names if they differ only in numbers, and otherwise the first with a count of the rest."""
    pieces = [_NUMBER.split(name) for name in names]
    if len({tuple(each[::2]) for each in pieces}) == 1:
        columns = [set(column) for column in zip(*pieces, strict=True)]
        varying = [column for column in columns if len(column) > 1]
        is_plain = all(number == str(int(number)) for column in varying for number in column)
        if is_plain and math.prod(map(len, varying)) == len(names):
            return "".join(f"{{{ranges(map(int, column))}}}" if len(column) > 1 else min(column) for column in columns)
    return f"{names[0]} and {len(names) - 1} more"


def listed(names: Iterable[str], most: int | None = None) -> str:
    labels = [folded(group) for group in grouped(names, stem)]
    return ", ".join(labels[:most]) + (f" and {len(labels) - most} more" if most and len(labels) > most else "")


def ranges(numbers: Iterable[int]) -> str:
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
    return f"{','.join(parts[:MAX_RANGES_SHOWN])} and {sum(b - a + 1 for a, b in runs[MAX_RANGES_SHOWN:])} more"
