"""Peak memory, from the lifetimes of a program's values along the pipeline schedule."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from planner.lifetimes import Lifetimes, lifetimes
from planner.plan import MemoryBreakdown
from planner.pricing.kernels import OPTIMIZER_STATES, overwrites_input
from planner.pricing.steps import StepCost, StepPrices
from planner.pricing.timeline import runs_in
from planner.program import Accumulate, Compute, Gradient, Move, Stage, Step, reads, writes
from planner.schedule import Action, actions

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, TRANSIENT = range(5)
Usage = tuple[int, ...]
"""Bytes by kind, in the order of `MemoryBreakdown`."""


class Profile(NamedTuple):
    """How one pass changes a device's memory."""

    peak: Usage
    change: Usage
    op: str | None
    """The latest op before the peak."""
    curve: Sequence[Usage] = ()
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

    def run(self, backward: bool, first: bool, last: bool, with_curve: bool = False) -> Profile:
        stage = self.prices.program.stages[self.stage]
        steps, freed = (
            (stage.backward, self.lifetimes.freed[len(stage.forward) :])
            if backward
            else (stage.forward, self.lifetimes.freed)
        )
        self.usage, curve = [0] * 5, []
        for port in () if backward else self.prices.program.inputs:
            if self.stage in port.stages and (first or port.batch_dim is not None):
                self._allocate(port.value, ACTIVATIONS)
        most, peak, op, peak_op = sum(self.usage), tuple(self.usage), None, None
        for step, cost, dead in zip(steps, self.prices.stages[self.stage][backward], freed, strict=False):
            if runs_in(step, first, last):
                op = step.op if isinstance(step, Compute | Gradient) else op
                self._step(step, backward)
                if with_curve:
                    curve.append(self._with_scratch(cost))
                if (total := sum(self.usage) + cost.scratch_bytes) > most:
                    most, peak, peak_op = total, self._with_scratch(cost), op  # type: ignore[assignment]
                if isinstance(step, Move) and step.overlap:
                    self._hold_buffers(step, int(cost.scratch_bytes))
            for value in dead:
                if (last or value not in self.lifetimes.lasting) and value in self.storages:
                    self._release(self.storages.pop(value))
        # A pass ends by waiting for its moves.
        while self.in_flight:
            for storage in self.in_flight.popitem()[1]:
                self._release(storage)
        return Profile(peak, tuple(self.usage), peak_op, curve)

    def _hold_buffers(self, step: Move, size: int) -> None:
        self.usage[TRANSIENT] += size
        self.in_flight.setdefault(step.parts[0].output, []).append(_Storage(size, TRANSIENT))

    def _with_scratch(self, cost: StepCost) -> Usage:
        return (*self.usage[:TRANSIENT], self.usage[TRANSIENT] + int(cost.scratch_bytes))

    def _step(self, step: Step, backward: bool) -> None:
        for value in reads(step) if self.in_flight else ():
            for sent in self.in_flight.pop(value, ()):
                self._release(sent)
        if isinstance(step, Accumulate) and (step.total in self.storages or step.total in self.resident):
            return
        for value in writes(step):
            viewed = self._viewed(step, value)
            if viewed is None:
                self._allocate(value, TRANSIENT if backward else ACTIVATIONS)
            elif storage := self.storages.get(viewed):
                storage.references += 1
                self.storages[value] = storage
        if isinstance(step, Move) and step.overlap:
            for part in step.parts:
                if storage := self.storages.get(part.input):
                    storage.references += 1
                    self.in_flight[part.output] = [storage]

    def _viewed(self, step: Step, value: int) -> int | None:
        sizes = self.prices.value_bytes
        if isinstance(step, Compute):
            return step.inputs[0] if self.prices.rules[step.kernel].is_view else None
        if isinstance(step, Gradient):
            rule = self.prices.rules[step.kernel]
            if overwrites_input(rule, self.prices.training) and value == step.gradients[0]:
                return step.saved[0]
            passes_through = not rule.passes[1] and (rule.family == "view" or sizes[value] == sizes[step.upstream])
            return step.upstream if passes_through else None
        if isinstance(step, Accumulate):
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


def pass_profiles(prices: StepPrices, with_curves: bool = False) -> dict[tuple[int, bool, bool, bool], Profile]:
    """By stage, whether it is the backward, and whether the micro-batch is the first and the last."""
    program, count = prices.program, prices.program.micro_batches
    kinds = {port.name: PARAMETERS for port in (*program.parameters, *program.buffers)}
    kinds |= {f"grad.{port.name}": GRADIENTS for port in program.parameters}
    profiles: dict[tuple[int, bool, bool, bool], Profile] = {}
    totals = [_resident_totals(prices, stage) for stage in program.stages]
    for stage, lives in enumerate(lifetimes(program)):
        walk = _Walk(prices, stage, lives, kinds, totals[stage])
        for ends in dict.fromkeys((number == 0, number == count - 1) for number in (0, min(1, count - 1), count - 1)):
            profiles.update(
                {(stage, backward, *ends): walk.run(backward, *ends, with_curves) for backward in (False, True)}
            )
    return profiles


def memory_over_time(prices: StepPrices) -> list[list[tuple[Action, Peak]]]:
    """For each pipeline rank, its peak during each action of its schedule."""
    program, profiles = prices.program, pass_profiles(prices)
    count, ranks = program.micro_batches, program.pipeline_ranks
    totals = [_resident_totals(prices, stage) for stage in program.stages]
    training = any(stage.backward for stage in program.stages)
    found = []
    for rank in range(ranks):
        usage, peaks = _resident(prices, rank, frozenset().union(*totals[rank::ranks])), []
        for action in actions(rank, ranks, len(program.stages) // ranks, count, training):
            profile = profiles[action.stage, action.backward, action.micro_batch == 0, action.micro_batch == count - 1]
            peak = tuple(map(add, usage, profile.peak))
            peaks.append((action, Peak(sum(peak), peak, rank, profile.op)))
            usage = tuple(map(add, usage, profile.change))
        found.append(peaks)
    return found


def _resident_totals(prices: StepPrices, stage: Stage) -> frozenset[int]:
    steps = stage.backward if prices.training.stack.resident_gradients else ()
    return frozenset(step.total for step in steps if isinstance(step, Accumulate) and step.when == "every")


def _resident(prices: StepPrices, rank: int, totals: frozenset[int]) -> Usage:
    program, sizes = prices.program, prices.value_bytes
    ports = (*program.parameters, *program.buffers)
    held = [port for port in ports if any(stage % program.pipeline_ranks == rank for stage in port.stages)]
    trained = sum(sizes[port.value] for port in held if port.gradient is not None)
    states = trained * OPTIMIZER_STATES[prices.training.optimizer]
    copy_bytes = 2 * prices.training.stack.gradient_copies
    gradients = sum(
        sizes[total] + sizes[total] // program.values[total].type.item_bytes * copy_bytes for total in totals
    )
    return sum(sizes[port.value] for port in held), gradients, states, 0, 0


def peak_memory(prices: StepPrices) -> Peak:
    peaks: Sequence[Peak] = [peak for rank in memory_over_time(prices) for _, peak in rank]
    return max(peaks, key=lambda peak: peak.total_bytes)
