"""The refusals that users see. The CLI and the service map them to exit statuses and HTTP statuses."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_OWN_PACKAGES = ("api", "cost_models", "planner", "shardwright", "spmd_runtime")


class ShardwrightError(Exception):
    """Base of every refusal."""


class InvalidInputError(ShardwrightError):
    """A request, graph, plan or tensor is malformed or contradicts itself."""


class StrategyError(InvalidInputError):
    """A pin or recipe cannot be honoured."""


class CaptureError(InvalidInputError):
    """A model cannot be turned into a graph that computes the same thing."""


class DoesNotFitError(ShardwrightError):
    """No plan stays under the memory limit."""


class SearchError(ShardwrightError):
    """The search ended without a plan and without proof that none exists."""


class RunError(ShardwrightError):
    """Running a plan failed."""


class MissingExtraError(ShardwrightError):
    """An optional dependency is not installed."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


@contextmanager
def needing_extra(extra: str, what: str = "This") -> Iterator[None]:
    """Around imports that an optional dependency serves."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] in _OWN_PACKAGES:
            raise
        raise MissingExtraError(
            f"{what} needs {error.name}, from the `{extra}` extra. In the checkout, run: pip install '.[{extra}]'"
        ) from None
