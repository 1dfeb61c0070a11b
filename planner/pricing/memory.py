"""Peak memory, from the lifetimes of a program's values along the pipeline schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.lifetimes import Lifetimes, lifetimes
from planner.plan import MemoryBreakdown
from planner.pricing.kernels import OPTIMIZER_STATES, overwrites_input
from planner.pricing.steps import StepCost, StepPrices
from planner.program import Accumulate, Move, Port, Stage, Step
from planner.schedule import PassKind
from planner.stack import Stack

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, TRANSIENT = range(5)
Usage = tuple[int, ...]
"""Bytes by kind, in the order of `MemoryBreakdown`."""


class Profile(NamedTuple):
    """How one pass changes a device's memory."""

    peak: Usage
    change: Usage
    op: str | None
    """The latest op before the peak."""
    received_bytes: int
    curve: Sequence[Usage]
    """During each step that runs, if that was asked for."""


class Peak(NamedTuple):
    total_bytes: int
    usage: Usage
    rank: int
    op: str | None

    @property
    def breakdown(self) -> MemoryBreakdown:
        return MemoryBreakdown(**dict(zip(MemoryBreakdown.model_fields, self.usage, strict=True)))


@dataclass(slots=True)
class _Storage:
    size: int
    kind: int
    references: int = 1


@dataclass
class _Walk:
    """Runs a stage's steps on sizes in place of tensors. Views share their input's storage."""

    prices: StepPrices
    stage: int
    lifetimes: Lifetimes
    kinds: dict[str, int]
    resident: frozenset[int]
    """Totals whose memory is there before the step starts."""
    storages: dict[int, _Storage] = field(default_factory=dict)
    usage: list[int] = field(default_factory=lambda: [0] * 5)
    in_flight: dict[int, list[_Storage]] = field(default_factory=dict)
    """For the result of an overlapped move, the inputs that it holds."""

    def run(self, kind: PassKind, with_curve: bool) -> Profile:
        (_, backward, first, last), moments, storages = kind, kind.moments, self.storages
        stage, lasting = self.prices.program.stages[self.stage], frozenset[int]() if last else self.lifetimes.lasting
        steps = stage.backward if backward else stage.forward
        freed = self.lifetimes.freed[len(stage.forward) * backward :]
        self.usage, curve = [0] * 5, []
        for port in () if backward else self.prices.program.inputs:
            if self.stage in port.stages and (first or port.batch_dim is not None):
                self._allocate(port.value, ACTIVATIONS)
        most: float = sum(self.usage)
        peak, op, peak_op = tuple(self.usage), None, None
        for step, cost, dead in zip(steps, self.prices.stages[self.stage][backward], freed, strict=False):
            if step.when in moments:
                if step.step == "compute" or step.step == "gradient":
                    op = step.op
                self._step(step, TRANSIENT if backward else ACTIVATIONS)
                if with_curve:
                    curve.append(self._with_scratch(cost))
                if (total := sum(self.usage) + cost.scratch_bytes) > most:
                    most, peak, peak_op = total, self._with_scratch(cost), op
                if step.step == "move" and step.overlap:
                    self._hold(step, int(cost.scratch_bytes))
            for value in dead:
                if value in storages and value not in lasting:
                    self._release(storages.pop(value))
        # A pass ends by waiting for its moves.
        while self.in_flight:
            for storage in self.in_flight.popitem()[1]:
                self._release(storage)
        received = (value for step in steps if step.step == "send_recv" for value in step.writes)
        received_bytes = sum(self.prices.value_bytes[value] for value in received)
        return Profile(peak, tuple(self.usage), peak_op, received_bytes, curve)

    def _hold(self, step: Move, buffer_bytes: int) -> None:
        for part in step.parts:
            if storage := self.storages.get(part.input):
                storage.references += 1
                self.in_flight[part.output] = [storage]
        self.usage[TRANSIENT] += buffer_bytes
        self.in_flight.setdefault(step.parts[0].output, []).append(_Storage(buffer_bytes, TRANSIENT))

    def _with_scratch(self, cost: StepCost) -> Usage:
        return (*self.usage[:TRANSIENT], self.usage[TRANSIENT] + int(cost.scratch_bytes))

    def _step(self, step: Step, kind: int) -> None:
        if self.in_flight:
            for value in step.reads:
                for sent in self.in_flight.pop(value, ()):
                    self._release(sent)
        if step.step == "accumulate" and (step.total in self.storages or step.total in self.resident):
            return
        for value in step.writes:
            if (viewed := self._viewed(step, value)) is None:
                self._allocate(value, kind)
            elif storage := self.storages.get(viewed):
                storage.references += 1
                self.storages[value] = storage

    def _viewed(self, step: Step, value: int) -> int | None:
        sizes = self.prices.value_bytes
        if step.step == "compute":
            return step.inputs[0] if self.prices.rules[step.kernel].is_view else None
        if step.step == "gradient":
            rule = self.prices.rules[step.kernel]
            if value == step.gradients[0] and overwrites_input(rule, self.prices.training):
                return step.saved[0]
            passes_through = not rule.passes[1] and (rule.family == "view" or sizes[value] == sizes[step.upstream])
            return step.upstream if passes_through else None
        if step.step == "accumulate":
            return step.input if sizes[step.input] == sizes[value] else None
        return None

    def _allocate(self, value: int, kind: int) -> None:
        storage = _Storage(
            self.prices.value_bytes[value], self.kinds.get(self.prices.program.values[value].tensor, kind)
        )
        self.storages[value] = storage
        self.usage[storage.kind] += storage.size

    def _release(self, storage: _Storage) -> None:
        storage.references -= 1
        if not storage.references:
            self.usage[storage.kind] -= storage.size


def pass_profiles(prices: StepPrices, with_curves: bool = False) -> list[Profile]:
    """For each kind of pass in the schedule."""
    program = prices.program
    kinds = {port.name: PARAMETERS for port in (*program.parameters, *program.buffers)}
    kinds |= {f"grad.{port.name}": GRADIENTS for port in program.parameters}
    walks = [
        _Walk(prices, number, lives, kinds, _resident_totals(prices, stage))
        for number, (stage, lives) in enumerate(zip(program.stages, lifetimes(program), strict=True))
    ]
    # A stage's first micro-batch, a middle one and the last, each forward and then backward.
    in_order = sorted(prices.schedule.kinds, key=lambda kind: (not kind.first, kind.last, kind.backward))
    profiles = {kind: walks[kind.stage].run(kind, with_curves) for kind in in_order}
    return [profiles[kind] for kind in prices.schedule.kinds]


def usage_before(prices: StepPrices, profiles: Sequence[Profile], rank: int) -> NDArray[np.object_]:
    """A pipeline rank's usage before each action of its schedule. Byte counts can be too large for 64 bits."""
    stages = prices.program.stages[rank :: prices.program.pipeline_ranks]
    totals = frozenset().union(*(_resident_totals(prices, stage) for stage in stages))
    changes = (profiles[kind].change for kind in prices.schedule.kind_of[rank, :-1].tolist())
    usage = np.array([_resident(prices, prices.held[rank], totals), *changes], object).cumsum(0)
    # Our runtime posts a GPU's receives early. Other stacks have their own ways, and gloo holds a message back.
    if prices.program.pipeline_ranks > 1 and not prices.device.is_host and prices.training.stack == Stack():
        usage[:, TRANSIENT] += prices.schedule.waiting(rank, [profile.received_bytes for profile in profiles])
    return usage


def _resident_totals(prices: StepPrices, stage: Stage) -> frozenset[int]:
    steps = stage.backward if prices.training.stack.resident_gradients else ()
    return frozenset(step.total for step in steps if isinstance(step, Accumulate) and step.when == "every")


def _resident(prices: StepPrices, held: list[Port], totals: frozenset[int]) -> Usage:
    program, sizes = prices.program, prices.value_bytes
    trained = sum(sizes[port.value] for port in held if port.gradient is not None)
    states = trained * OPTIMIZER_STATES[prices.training.optimizer]
    copy_bytes = 2 * prices.training.stack.gradient_copies
    gradients = sum(
        sizes[total] + sizes[total] // program.values[total].type.item_bytes * copy_bytes for total in totals
    )
    return sum(sizes[port.value] for port in held), gradients, states, 0, 0


def peak_memory(prices: StepPrices) -> Peak:
    profiles, peaks = pass_profiles(prices), []
    rises = np.array([profile.peak for profile in profiles], object)
    for rank, kinds in enumerate(prices.schedule.kind_of):
        during = usage_before(prices, profiles, rank) + rises[kinds]
        usage = tuple(during[action := during.sum(1).argmax()])
        peaks.append(Peak(sum(usage), usage, rank, profiles[kinds[action]].op))
    return max(peaks, key=lambda peak: peak.total_bytes)
