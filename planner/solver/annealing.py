"""Shifts and memory prices, raised together with momentum while the temperature falls.

Prices move by factors, in steps sized by the curvature of the smoothed bound, so no step depends on the units.
"""

from dataclasses import replace

import numpy as np

from planner.solver.arrays import Mask, minima
from planner.solver.mapping import Mapping, restrict
from planner.solver.messages import Messages, shifted
from planner.solver.model import Model
from planner.solver.problem import Floats
from planner.solver.progress import Clock

MOMENTUM = 0.99
LARGEST_STEP = 0.5
LARGEST_GAIN = 1000.0
PRICE_RANGE = 16.0
"""No row's price falls further than this, in natural logarithms, below the highest: it may be needed again."""


class Annealer:
    """For a model from `reduce` or `restrict` in which every option has a partner on every edge."""

    def __init__(self, model: Model, prices: Floats, clock: Clock) -> None:
        self.model, self.prices, self.clock = model, prices, clock
        self.messages = Messages(model)
        self.shifts = np.zeros(len(self.messages.option))
        self.shares = model.costs
        self.probabilities = 1.0 / model.sizes[model.owner]

    @property
    def regrets(self) -> Floats:
        """An estimate of what taking each flat option adds to the cost."""
        return self.model.excess(self.shares) / self.messages.share

    def bound(self, sweeps: int = 3) -> float:
        costs, constant = self.model.priced(self.prices)
        shifts = self.shifts.copy()
        for _ in range(sweeps):
            self.clock.check()
            shares = self.messages.sweep(shifts, costs, 0)
        return self.messages.bound(shares) + constant - 1e-11 * abs(constant)

    def run(self, temperature: float, sweeps: int) -> None:
        model, memory = self.model, self.model.memory
        logs = last_logs = np.log(self.prices)
        last_shifts = self.shifts
        gain, last_overflow = np.ones(len(logs)), np.zeros(len(logs))
        streak, last_value, step = 0, -np.inf, LARGEST_STEP / 2
        for _ in range(sweeps):
            self.clock.check()
            momentum = min(MOMENTUM, streak / (streak + 3))
            self.shifts, last_shifts = self.shifts + momentum * (self.shifts - last_shifts), self.shifts
            logs, last_logs = logs + np.clip(momentum * (logs - last_logs), -step, step), logs
            self.prices = np.exp(logs)
            charges = memory.charges(self.prices)
            self.shares = self.messages.sweep(self.shifts, model.costs + charges, temperature)
            value = self._smooth(temperature) - float(self.prices @ memory.room)
            if value < last_value:
                streak, last_value, step, gain = 0, -np.inf, step / 4, np.sqrt(gain)
            else:
                streak, last_value, step = streak + 1, value, min(1.2 * step, LARGEST_STEP)

            overflow = memory.weighted(self.probabilities) - memory.room
            curvature = np.abs(memory.weighted(self.probabilities * np.maximum(self.surplus(charges), 0))) / temperature
            # The curvature is that of all prices moving together. A row that keeps pulling one way may go faster.
            gain = np.clip(gain * np.where(overflow * last_overflow > 0, 1.15, 0.3), 1, LARGEST_GAIN)
            last_overflow = overflow
            logs = logs + overflow / (curvature / gain + np.abs(overflow) / step + 1e-300)
            logs = np.clip(logs, max(logs.max(initial=-np.inf) - PRICE_RANGE, -200), 200)

    def _smooth(self, temperature: float) -> float:
        """Sets the probabilities of the options, and returns the smoothed sum of minima."""
        model = self.model
        least = minima(self.shares, model.offsets)
        weights = np.exp(np.maximum((least[model.owner] - self.shares) / temperature, -40))
        totals = np.add.reduceat(weights, model.offsets[:-1])
        self.probabilities = weights / totals[model.owner]
        return float(((least - temperature * np.log(totals)) * self.messages.copies).sum())

    def surplus(self, values: Floats) -> Floats:
        """How far each flat option's value lies above its node's expected value."""
        return values - np.add.reduceat(self.probabilities * values, self.model.offsets[:-1])[self.model.owner]

    def shifted(self, keep: Mask) -> Mapping:
        """The model restricted to `keep`, with costs moved as the shifts say."""
        mapping = restrict(self.model, keep)
        return replace(mapping, model=shifted(mapping.model, self.shifts[self.messages.slots(keep)]))
