"""Message passing: block coordinate ascent on the dual of the linear relaxation, smoothed by a temperature.

A shift moves cost from one row or column of an edge's table onto the matching option, so no answer's cost changes.
Good shifts leave the tables and options agreeing on what is cheapest, and their minima then sum to a tight bound.
Nodes of one colour share no edge, so they are updated together.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from planner.solver.arrays import Ints, Mask, minima, offsets_of, ranges, spread, sums
from planner.solver.model import Model
from planner.solver.problem import Floats

BLOCK_ENTRIES = 60_000
"""Small enough for a block's temporaries to stay in the processor's cache."""
WIDTH_RATIO = 1.42
"""Tables whose widths are within this ratio are padded and processed together."""


class Block(NamedTuple):
    """A column for each shift that is updated, and a row for each option at the edge's other end."""

    slots: slice
    tables: Floats
    columns: Ints | None
    """Which column of `tables` each slot uses, where edges share tables."""
    opposite: Ints
    """The slots of the shifts at the other end, a column for each arc."""
    arc: Ints


class Colour(NamedTuple):
    slots: slice
    blocks: list[Block]
    options: Ints
    option_of_slot: Ints


class Messages:
    """An arc is one end of an edge: all first ends, then all second ends. It has a slot for each option of its node."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.node = np.concatenate([model.first, model.second])
        self.other = np.concatenate([model.second, model.first])
        colour = _colours(model)
        width = np.ceil(np.log(np.maximum(model.sizes[self.other], 3)) / np.log(WIDTH_RATIO))
        self.side = np.concatenate([2 * model.table, 2 * model.table + 1])
        order = np.lexsort((self.side, width, colour[self.node]))
        offsets = offsets_of(model.sizes[self.node[order]])
        self.start = np.empty(len(order), np.intp)
        self.start[order] = offsets[:-1]
        self.option = ranges(model.offsets[self.node[order]], np.diff(offsets))
        self.share = 1 / (np.bincount(self.node, minlength=len(colour)) + 1.0)[model.owner]
        # After a sweep, an edge has the same minimum as the share of its end that was updated last.
        last = np.where(colour[model.first] > colour[model.second], model.first, model.second)
        self.copies = 1 + np.bincount(last, minlength=len(colour))

        batch = np.cumsum((model.sizes[self.node] * model.sizes[self.other])[order]) // BLOCK_ENTRIES
        arc_colour = colour[self.node[order]]
        is_cut = (np.diff(batch) != 0) | (np.diff(width[order]) != 0)
        self.colours = []
        for begin, end in pairwise(
            np.unique(np.searchsorted(arc_colour, np.arange(colour.max(initial=0) + 2))).tolist()
        ):
            cuts = [begin, *(begin + 1 + np.flatnonzero(is_cut[begin : end - 1])).tolist(), end]
            blocks = [self._block(order[a:b], slice(offsets[a], offsets[b])) for a, b in pairwise(cuts)]
            slots = slice(offsets[begin], offsets[end])
            options = np.flatnonzero(colour[model.owner] == arc_colour[begin])
            self.colours.append(Colour(slots, blocks, options, np.searchsorted(options, self.option[slots])))

    def _block(self, arcs: Ints, slots: slice) -> Block:
        model, edge_count = self.model, len(self.model.first)
        lengths, widths = model.sizes[self.node[arcs]], model.sizes[self.other[arcs]]
        rows = np.arange(widths.max())[:, None]
        clipped = np.minimum(rows, widths - 1)
        sides, distinct, shared = np.unique(self.side[arcs], return_index=True, return_inverse=True)
        is_first = arcs < edge_count
        run, position = spread(lengths[distinct])
        arc = distinct[run]
        row_starts = self.side[arcs] // 2 + clipped * np.where(is_first, 1, lengths)
        tables = model.pool[row_starts.take(arc, 1) + position * np.where(is_first, widths, 1)[arc]]
        tables[(rows >= widths).take(arc, 1)] = np.inf
        columns = None if len(sides) == len(arcs) else ranges(offsets_of(lengths[distinct])[shared], lengths)
        opposite = self.start[(arcs + edge_count) % (2 * edge_count)] + clipped
        return Block(slots, tables, columns, opposite, spread(lengths)[0])

    def sweep(self, shifts: Floats, costs: Floats, temperature: float) -> Floats:
        """Updates every shift in place. Returns each option's share of its cost, edges included."""
        shares = costs.copy()
        for colour in self.colours:
            for block in colour.blocks:
                values = shifts[block.opposite].take(block.arc, 1)
                np.subtract(
                    block.tables if block.columns is None else block.tables.take(block.columns, 1), values, values
                )
                least = values.min(axis=0)
                if temperature:
                    values -= least
                    values *= -1 / temperature
                    weights = np.maximum(values, -30, out=values).astype(np.float32)
                    least -= temperature * np.log(np.exp(weights, out=weights).sum(axis=0), dtype=np.float64)
                shifts[block.slots] = least
            total = costs[colour.options] + sums(colour.option_of_slot, shifts[colour.slots], len(colour.options))
            shares[colour.options] = total = total * self.share[colour.options]
            shifts[colour.slots] -= total[colour.option_of_slot]
        return shares

    def bound(self, shares: Floats) -> float:
        """The lower bound that a sweep at temperature zero proves, less a margin for rounding."""
        least = minima(shares, self.model.offsets) * self.copies
        return float(least.sum() - 1e-11 * np.abs(least).sum())

    def slots(self, keep: Mask) -> Ints:
        """The slots that survive in the model restricted to `keep`, in that model's order of arcs."""
        model = self.model
        is_open = model.counts(keep) > 1
        arcs = np.flatnonzero(is_open[self.node] & is_open[self.other])
        slots = ranges(self.start[arcs], model.sizes[self.node[arcs]])
        return slots[keep[self.option[slots]]]


def shifted(model: Model, shifts: Floats) -> Model:
    """The same problem with the shifts applied, which are in the order of arcs."""
    rows, columns = model.sizes[model.first], model.sizes[model.second]
    ends = np.concatenate([model.first, model.second])
    costs = model.costs + sums(ranges(model.offsets[ends], model.sizes[ends]), shifts, len(model.costs))
    edge, row = spread(rows)
    pool = model.pool[ranges(model.table, rows * columns)] - np.repeat(shifts[: len(row)], columns[edge])
    pool -= shifts[ranges(len(row) + offsets_of(columns)[edge], columns[edge])]
    return replace(model, costs=costs, table=offsets_of(rows * columns)[:-1], pool=pool)


def _colours(model: Model) -> Ints:
    colours = [-1] * len(model.sizes)
    for node in sorted(range(len(colours)), key=lambda node: -len(model.neighbours[node])):
        used = {colours[other] for other in model.neighbours[node]}
        colours[node] = next(colour for colour in range(len(used) + 1) if colour not in used)
    return np.array(colours, np.intp)
