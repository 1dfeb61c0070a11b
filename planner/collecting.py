"""Keeps the garbage collector out of the way while many lasting objects are made."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Lowering and loading make many lasting objects, and looking through them for cycles takes half as long."""
    thresholds = gc.get_threshold()
    gc.set_threshold(3_000_000, 5, 5)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
