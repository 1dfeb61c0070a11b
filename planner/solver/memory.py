"""The memory limit as rows of linear constraints, one for each moment at which use can peak."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from planner.solver.arrays import Ints, Mask, first_minima, minima, offsets_of, ranges, spread, sums
from planner.solver.problem import Floats, Load

ROUNDING = 2.0**-47
"""Sums of fractional usages depend on their order by about this much. It is under one byte in 100 TB."""


@dataclass(frozen=True)
class Memory:
    """Load `i` adds `usage[starts[i] + k]` to the rows `[first[i], stop[i])` when node `node[i]` takes option `k`.

    What a load uses whatever is chosen has been taken out of `room`, so its least usage is zero.
    """

    offsets: Ints
    """Where each node's flat options start."""
    node: Ints
    first: Ints
    stop: Ints
    usage: Floats
    room: Floats

    @staticmethod
    def build(loads: Sequence[Load], limit: float, offsets: Ints) -> "Memory":
        loads = [load for load in loads if load.start < load.stop and limit < np.inf]
        node, start, stop = np.array([(load.node, load.start, load.stop) for load in loads], np.intp).reshape(-1, 3).T
        if not np.array_equal(np.diff(offsets)[node], [len(load.usage) for load in loads]):
            raise ValueError("Every load needs one usage for each option of its node.")
        usage = np.concatenate([np.zeros(0), *[load.usage for load in loads]], dtype=np.float64)
        if not (usage >= 0).all():
            raise ValueError("A usage is negative or not a number.")
        # Any usage above the limit is as impossible as another, and a huge one would swamp the running sums.
        usage = np.minimum(usage, 2 * np.floor(abs(limit)) + 2)
        limit = np.floor(limit) if (usage == np.floor(usage)).all() else limit + abs(limit) * ROUNDING
        times = np.unique(start)
        first, stop = np.searchsorted(times, start), np.searchsorted(times, stop)
        return Memory(offsets, node, first, stop, usage, np.full(len(times), float(limit))).normalised()

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)[self.node]

    @cached_property
    def starts(self) -> Ints:
        return offsets_of(self.sizes)

    @cached_property
    def option(self) -> Ints:
        """The flat option of each entry of `usage`."""
        return ranges(self.offsets[self.node], self.sizes)

    def profile(self, amounts: Floats) -> Floats:
        """The sum in each row, given an amount for each load."""
        rows = len(self.room)
        changes: Floats = sums(self.first, amounts, rows + 1) - sums(self.stop, amounts, rows + 1)
        return changes.cumsum()[:rows]

    def taken(self, choices: Ints) -> Floats:
        return self.usage.take(self.starts[:-1] + choices[self.node])

    def slack(self, choices: Ints) -> Floats:
        return self.room - self.profile(self.taken(choices))

    def weighted(self, weights: Floats) -> Floats:
        """The sum in each row when each flat option is taken with a weight."""
        return self.profile(np.add.reduceat(self.usage * weights[self.option], self.starts[:-1]))

    def rates(self, prices: Floats) -> Floats:
        """What each load pays per unit of usage at these prices per row."""
        total: Floats = np.concatenate([[0.0], np.cumsum(prices)])
        return total[self.stop] - total[self.first]

    def charges(self, prices: Floats) -> Floats:
        """What each flat option pays for its memory at these prices per row."""
        return sums(self.option, self.usage * np.repeat(self.rates(prices), self.sizes), int(self.offsets[-1]))

    def row(self, row: int) -> Floats:
        """What each flat option uses in one row."""
        return self.charges((np.arange(len(self.room)) == row).astype(np.float64))

    def normalised(self) -> "Memory":
        """Merges a node's loads over equal rows, moves least usages into `room`, and drops loads left empty."""
        base = len(self.room) + 1
        keys, group = np.unique((self.node * base + self.first) * base + self.stop, return_inverse=True)
        merged = replace(self, node=keys // base**2, first=keys // base % base, stop=keys % base)
        usage = sums(ranges(merged.starts[group], self.sizes), self.usage, int(merged.starts[-1]))
        least = minima(usage, merged.starts)
        usage -= np.repeat(least, merged.sizes)
        varies = (minima(-usage, merged.starts) < 0) & (merged.first < merged.stop)
        return Memory(
            self.offsets,
            merged.node[varies],
            merged.first[varies],
            merged.stop[varies],
            usage[np.repeat(varies, merged.sizes)],
            self.room - merged.profile(least),
        )

    def compacted(self, prices: Floats) -> tuple["Memory", Floats]:
        """Keeps only rows that can overflow and that no neighbouring row implies, which inherits their prices."""
        rows = np.flatnonzero(self.profile(-minima(-self.usage, self.starts)) > self.room)
        totals = np.where(np.isin(np.arange(len(prices)), rows), prices, 0)
        # Where no load stops, a row's loads are all in the next row too. The mirror image holds where none starts.
        for ends, direction in ((self.stop, 1), (self.first, -1)):
            crossed = np.bincount(np.searchsorted(rows, ends), minlength=len(rows) + 1)[1:-1] > 0
            run = np.concatenate([[0], np.cumsum(crossed)])[: len(rows)] * direction
            position = np.arange(len(rows)) * direction
            rank = np.empty(len(rows), np.intp)
            rank[np.lexsort((-position, self.room[rows], run))] = np.arange(len(rows))
            rank = rank[::-direction]
            is_needed = (rank == np.minimum.accumulate(rank))[::-direction]
            rows = rows[is_needed]
        heir = np.minimum(np.searchsorted(rows, np.arange(len(prices))), len(rows) - 1)
        first, stop = np.searchsorted(rows, self.first), np.searchsorted(rows, self.stop)
        memory = replace(self, first=first, stop=stop, room=self.room[rows]).normalised()
        return memory, sums(heir, totals, len(rows)) if len(rows) else np.zeros(0)

    def too_large(self, alive: Mask) -> Mask:
        """The flat options that overflow a row even if every other node takes its smallest live option."""
        least = minima(np.where(alive[self.option], self.usage, np.inf), self.starts)
        room = self.room - self.profile(least)
        result = np.full(len(alive), room.min(initial=0) < 0)
        load, _ = spread(self.sizes)
        extra = self.usage - least[load]
        suspects = np.flatnonzero((sums(self.option, extra, len(alive)) > room.min(initial=np.inf))[self.option])
        option, load, extra = self.option[suspects], load[suspects], extra[suspects]
        # An option's loads add up to a staircase over the rows, and each stair must fit in the least room under it.
        base = len(room) + 1
        events = np.concatenate([option * base + self.first[load], option * base + self.stop[load]])
        keys, event = np.unique(events, return_inverse=True)
        level = np.cumsum(sums(event, np.concatenate([extra, -extra]), len(keys)))
        option, row = np.divmod(keys, base)
        stairs = np.flatnonzero(option[1:] == option[:-1])
        overflows = level[stairs] > range_minima(room, row[stairs], row[stairs + 1])
        result[option[stairs[overflows]]] = True
        return result


def range_minima(values: Floats, first: Ints, stop: Ints) -> Floats:
    """The least value in each range, from the minima of windows that double in width."""
    result = np.full(len(first), np.inf)
    width = 1
    while len(wide := np.flatnonzero(stop - first >= width)):
        result[wide] = np.minimum(values[first[wide]], values[stop[wide] - width])
        values = np.minimum(values[:-width], values[width:])
        width *= 2
    return result


def worst_rows(slack: Floats) -> Ints:
    """The fullest row of each run of overflowing rows, fullest first."""
    over = np.flatnonzero(slack < 0)
    offsets = np.append(np.flatnonzero(np.diff(over, prepend=-2) > 1), len(over))
    rows: Ints = over[offsets[:-1] + first_minima(slack[over], offsets)]
    return rows[np.argsort(slack[rows], kind="stable")]
