"""Ragged arrays: runs of different lengths, laid end to end in one flat array."""

import numpy as np
from numpy.typing import NDArray

from planner.solver.problem import Floats

Ints = NDArray[np.intp]
Mask = NDArray[np.bool_]


def offsets_of(lengths: Ints) -> Ints:
    """Where each run starts, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.intp)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spread(lengths: Ints) -> tuple[Ints, Ints]:
    """For every element, its run and its position in that run."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) - offsets_of(lengths)[runs]


def sums(groups: Ints, values: Floats, count: int) -> Floats:
    return np.bincount(groups, values, count).astype(np.float64, copy=False)


def minima(values: Floats, offsets: Ints) -> Floats:
    """The least value of each run. No run may be empty."""
    return np.minimum.reduceat(values, offsets[:-1])


def first_minima(values: Floats, offsets: Ints) -> Ints:
    """The position, within each run, of its first least value."""
    least = np.flatnonzero(values == np.repeat(minima(values, offsets), np.diff(offsets)))
    return least[np.searchsorted(least, offsets[:-1])] - offsets[:-1]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each run, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
