"""Collects what one file's cases showed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


class DifferenceError(Exception):
    """A case differs from its record."""


class ExplainedError(Exception):
    """A case differs from its record on purpose."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise DifferenceError(f"{what} is {found}, not {wanted}")


@dataclass
class Report:
    cases: int = 0
    figures: list[str] = field(default_factory=list)
    explained: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def case(self, name: object) -> Iterator[None]:
        self.cases += 1
        try:
            yield
        except ExplainedError as reason:
            self.explained.append(f"{name}: {reason}")
        except Exception as error:  # One broken case must not hide the others.
            self.failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")

    def target(self, figure: str, is_met: bool) -> None:
        (self.figures if is_met else self.failures).append(figure)

    def __str__(self) -> str:
        lines = [f"cases {self.cases}, explained {len(self.explained)}, failed {len(self.failures)}", *self.figures]
        lines += [f"explained: {each}" for each in self.explained] + [f"FAILED: {each}" for each in self.failures]
        return "\n    ".join(lines)
