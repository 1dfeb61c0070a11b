"""How long work reports on itself."""

from collections.abc import Callable

Progress = Callable[[str, float], None]
"""Gets a short description of what is happening, and the fraction done."""


def no_progress(description: str, fraction: float) -> None:
    """Ignores a report."""
