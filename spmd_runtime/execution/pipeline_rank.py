"""Runs the stages of one pipeline rank, action by action, for all of its local ranks at once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from planner.errors import InvalidInputError
from planner.lifetimes import Lifetimes
from planner.program import Port
from planner.schedule import Action
from spmd_runtime.execution.compiling import Compiler
from spmd_runtime.execution.inbox import Inbox
from spmd_runtime.execution.listing import Instruction, listing
from spmd_runtime.execution.steps import Resolver

Feed = Callable[[Port, int, int], Tensor]
"""Gives an input's tile, from its port, the rank and the micro-batch."""
State = Mapping[int, Mapping[str, Tensor]]
"""By rank and port name, the tiles of the parameters and buffers."""


@dataclass
class Results:
    """One rank's tiles from one step. A list has a tile for each micro-batch if the port has a batch dim, else one."""

    loss: Tensor | None = None
    """Of a training plan: the global loss, the same on every rank."""
    gradients: dict[str, Tensor] = field(default_factory=dict)
    """Of the parameters that it holds, shaped like their tiles. They are contiguous, and the caller may change them."""
    updates: dict[str, Tensor] = field(default_factory=dict)
    """The next values of the buffers that change."""
    outputs: dict[Port, list[Tensor]] = field(default_factory=dict)
    input_gradients: dict[Port, list[Tensor]] = field(default_factory=dict)


class PipelineRank:
    def __init__(
        self, resolver: Resolver, number: int, lifetimes: Sequence[Lifetimes], compiled: Sequence[Sequence[str]]
    ) -> None:
        self._compiler = Compiler(resolver, compiled)
        self.resolver, self.program, self._lifetimes = resolver, resolver.program, lifetimes
        self._stages = set(range(number, len(self.program.stages), self.program.pipeline_ranks))
        self._listings = cache(self._listing)
        self._carried = {stage: self._carried_values(stage) for stage in self._stages}
        self._waiting: dict[tuple[int, int], list[list[Any]]] = {}
        """What the forwards that are in flight left for their backwards."""
        self._state = self._own((*self.program.parameters, *self.program.buffers))
        self._inputs = {stage: self._own(self.program.inputs, stage) for stage in self._stages}
        self._outputs = {stage: self._own(self.program.outputs, stage) for stage in self._stages}
        self._results: list[Results] = []
        receives_early = resolver.communicator.receives_early and self.program.pipeline_ranks > 1
        self._inbox = Inbox(resolver, number) if receives_early else None

    def _own(self, ports: Sequence[Port], stage: int | None = None) -> list[Port]:
        stages = self._stages if stage is None else {stage}
        return [port for port in dict.fromkeys(ports) if stages.intersection(port.stages)]

    def _listing(self, stage: int, backward: bool, first: bool, last: bool) -> list[Instruction]:
        return listing(self.resolver, self._compiler, stage, self._lifetimes[stage], backward, first, last)

    def _carried_values(self, stage: int) -> list[int]:
        forward, lifetimes = self.program.stages[stage].forward, self._lifetimes[stage]
        made = {value for step in forward for value in step.writes} | {port.value for port in self.program.inputs}
        return [
            value
            for dead in lifetimes.freed[len(forward) :]
            for value in dead
            if value in made and value not in lifetimes.lasting
        ]

    def begin(self, state: State) -> None:
        if self._inbox:
            self._inbox.begin()
        self._results = [Results() for _ in self.resolver.ranks]
        for rank, slots in zip(self.resolver.ranks, self.resolver.slots, strict=True):
            for port in self._state:
                slots[port.value] = state[rank][port.name]

    def act(self, action: Action, feed: Feed, traced: bool) -> None:
        stage, micro_batch, backward = action
        all_slots, carried = self.resolver.slots, self._carried[stage]
        first, last = micro_batch == 0, micro_batch == self.program.micro_batches - 1
        self.resolver.clock.micro_batch = micro_batch
        if self._inbox:
            self._inbox.before(action)
        if backward:
            self._restore(stage, micro_batch)
        else:
            self._feed(stage, micro_batch, feed)
        label = ""
        try:
            for label, run, freed in self._listings(stage, backward, first, last):
                if traced:
                    with torch.profiler.record_function(label):
                        run()
                else:
                    run()
                for value in freed:
                    for slots in all_slots:
                        slots[value] = None
        except InvalidInputError as error:
            raise InvalidInputError(f"{label}: {error}") from None
        self._collect(stage, backward, last)
        if not backward:
            self._waiting[stage, micro_batch] = [[slots[value] for value in carried] for slots in all_slots]
            for slots in all_slots:
                for value in carried:
                    slots[value] = None

    def _feed(self, stage: int, micro_batch: int, feed: Feed) -> None:
        for port in self._inputs[stage]:
            if port.batch_dim is not None or micro_batch == 0:
                for rank, slots in zip(self.resolver.ranks, self.resolver.slots, strict=True):
                    slots[port.value] = feed(port, rank, micro_batch).to(self.resolver.options.device)

    def _restore(self, stage: int, micro_batch: int) -> None:
        for slots, results, kept in zip(
            self.resolver.slots, self._results, self._waiting.pop((stage, micro_batch)), strict=True
        ):
            for value, tensor in zip(self._carried[stage], kept, strict=True):
                slots[value] = tensor
            # An output may be an operand of its op's backward.
            for port in self._outputs[stage]:
                if port.batch_dim is not None:
                    slots[port.value] = results.outputs[port][micro_batch]

    def _collect(self, stage: int, backward: bool, last: bool) -> None:
        for slots, results in zip(self.resolver.slots, self._results, strict=True):
            for port in self._inputs[stage] if backward else self._outputs[stage]:
                value = port.gradient if backward else port.value
                if value is not None and (last or port.batch_dim is not None):
                    (results.input_gradients if backward else results.outputs).setdefault(port, []).append(slots[value])

    def end(self) -> dict[int, Results]:
        for slots, results in zip(self.resolver.slots, self._results, strict=True):
            for port in self._state:
                if port.gradient is not None and slots[port.gradient] is not None:
                    results.gradients[port.name] = slots[port.gradient]
                if port.update is not None:
                    # It may be a view of a buffer that the caller is about to overwrite.
                    results.updates[port.name] = slots[port.update].clone()
        return dict(zip(self.resolver.ranks, self._results, strict=True))

    def clear(self) -> None:
        self._results = []
        self._waiting.clear()
        for slots in self.resolver.slots:
            slots[:] = [None] * len(slots)
