"""Tables that a terminal and a page both show, and the two ways to write them that need no markup: text and CSV."""

import csv
import io
import json
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic_core

_FORMULA_STARTS = ("=", "+", "-", "@")
_BAR_CELLS = 20


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    """The first is the title. A heading that starts with `>` aligns its column to the right."""
    rows: Sequence[Sequence[str]]
    note: str = ""

    @property
    def headings(self) -> list[str]:
        return [column.removeprefix(">") for column in self.columns]

    @property
    def to_the_right(self) -> list[bool]:
        return [column.startswith(">") for column in self.columns]


Block = Table | Sequence[str]
"""A table, or the lines of a paragraph."""


class Printable(ABC):
    """A report whose `str` is what the terminal shows."""

    @abstractmethod
    def blocks(self) -> Sequence[Block]: ...

    def to_dict(self) -> dict[str, Any]:
        return dict(pydantic_core.to_jsonable_python(self))

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        return to_text(self.blocks())


def printable(text: str) -> str:
    """Spells out the characters that would move the cursor, start an escape sequence or reverse the line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def to_text(blocks: Iterable[Block], emphasise: Callable[[str], str] = str) -> str:
    paragraphs = (_lines(block, emphasise) if isinstance(block, Table) else map(printable, block) for block in blocks)
    return "\n\n".join(filter(None, map("\n".join, paragraphs)))


def _lines(table: Table, emphasise: Callable[[str], str]) -> list[str]:
    if not table.rows:
        return []
    rows = [[printable(cell) for cell in row] for row in (table.headings, *table.rows)]
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]

    def line(row: Sequence[str]) -> str:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, gaps, table.to_the_right, strict=True)
        return "  ".join(gap + cell if right else cell + gap for cell, gap, right in cells).rstrip()

    return [emphasise(line(rows[0])), *map(line, rows[1:]), *([printable(table.note)] if table.note else [])]


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)


def to_csv(records: Sequence[Mapping[str, object]]) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe marks it as text."""

    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text

    columns = list(dict.fromkeys(key for record in records for key in record))
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerows([columns, *([cell(record.get(column)) for column in columns] for record in records)])
    return file.getvalue()


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else ""


def change(value: float, reference: float) -> str:
    return f"{value / reference - 1:+.1%}" if reference else ""


def bar(part: float, whole: float) -> str:
    return "#" * round(_BAR_CELLS * part / whole) if whole else ""


def amount(count: float | None) -> str:
    """Whole numbers with separators, and three digits below 100."""
    return "" if count is None else f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
