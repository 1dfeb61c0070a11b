"""The memory limit as rows of linear constraints, one for each moment at which use can peak."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from planner.solver.arrays import Ints, Mask, minima, offsets_of, spread, sums
from planner.solver.problem import Floats, Load

ROUNDING = 2.0**-47
"""Sums of fractional usages depend on their order by about this much. It is under one byte in 100 TB."""


@dataclass(frozen=True)
class Memory:
    """Entry `i` adds `usage[i]` to the rows `[first[i], stop[i])` when the flat option `option[i]` is chosen.

    What a load uses whatever is chosen has been taken out of `room`, so usages are positive.
    """

    option: Ints
    usage: Floats
    first: Ints
    stop: Ints
    room: Floats

    @staticmethod
    def build(loads: Sequence[Load], limit: float, offsets: Ints) -> "Memory":
        loads = [load for load in loads if load.start < load.stop and limit < np.inf]
        if not loads:
            nothing = np.zeros(0, np.intp)
            return Memory(nothing, np.zeros(0), nothing, nothing, np.zeros(0))
        node, start, stop = np.array([(load.node, load.start, load.stop) for load in loads]).T
        sizes = offsets[node + 1] - offsets[node]
        if not np.array_equal(sizes, [len(load.usage) for load in loads]):
            raise ValueError("Every load needs one usage for each option of its node.")
        usage = np.concatenate([load.usage for load in loads], dtype=np.float64)
        if not (usage >= 0).all():
            raise ValueError("A usage is negative or not a number.")
        # Any usage above the limit is as impossible as another, and a huge one would swamp the running sums.
        usage = np.minimum(usage, 2 * abs(limit) + 1)
        times = np.unique(start)
        first, stop = np.searchsorted(times, start), np.searchsorted(times, stop)
        least = minima(usage, offsets_of(sizes))
        room = limit - _profile(first, stop, least, len(times))
        if (usage != np.floor(usage)).any():
            room += abs(limit) * ROUNDING
        load, position = spread(sizes)
        usage -= least[load]
        memory = Memory(offsets[node][load] + position, usage, first[load], stop[load], room)
        return memory.select(usage > 0)

    def select(self, entries: Mask) -> "Memory":
        return Memory(self.option[entries], self.usage[entries], self.first[entries], self.stop[entries], self.room)

    def slack(self, chosen: Mask) -> Floats:
        """The room left in each row when the flat options marked in `chosen` are taken."""
        taken = np.flatnonzero(chosen[self.option])
        return self.room - _profile(self.first[taken], self.stop[taken], self.usage[taken], len(self.room))

    def charges(self, prices: Floats, options: int) -> Floats:
        """What each flat option pays for its memory at these prices per row."""
        total = np.concatenate([[0.0], np.cumsum(prices)])
        return sums(self.option, self.usage * (total[self.stop] - total[self.first]), options)

    def row(self, row: int, options: int) -> Floats:
        """What each flat option uses in one row."""
        return sums(self.option, self.usage * ((self.first <= row) & (row < self.stop)), options)


def _profile(first: Ints, stop: Ints, usage: Floats, rows: int) -> Floats:
    return np.cumsum(sums(first, usage, rows + 1) - sums(stop, usage, rows + 1))[:rows]
