"""Runs a plan's program on the ranks of this process: one in a real job, all of them in a simulation.

    executor = Executor(plan, Distributed(), device)       # on every rank, once; or InProcess(world_size)
    state = executor.shard(whole_tensors)                  # or {rank: {port.name: tile}}, in the program's dtypes
    results = executor.run(state, executor.feed(batch), step=0)[rank]
    results.loss, results.gradients[name], results.updates[name]
    outputs = executor.outputs(all_results)                # whole tensors, on every rank

Every process must make the same calls in the same order. The executor changes no tile that it is given.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from planner.errors import InvalidInputError
from planner.graph.typed import infer_types
from planner.layouts.exchange import spans_of
from planner.lifetimes import lifetimes
from planner.plan import Plan
from planner.program import Compute, Port, Program, Stage
from planner.schedule import Action, Schedule
from spmd_runtime.communication.communicator import Communicator
from spmd_runtime.execution.pipeline_rank import Feed, PipelineRank, Results, State
from spmd_runtime.execution.steps import Clock, Resolver
from spmd_runtime.execution.wiring import all_channels, all_groups, column, holders
from spmd_runtime.kernels.site import Options
from spmd_runtime.messages import AllReduce
from spmd_runtime.tiles import DTYPES, cut, port_tile

__all__ = ["Executor", "Feed", "Results", "State"]


class Executor:
    def __init__(
        self,
        plan: Plan,
        communicator: Communicator,
        device: torch.device | str = "cpu",
        *,
        seed: int = 0,
        exact_random: bool = False,
        checked: bool = False,
    ) -> None:
        """`exact_random` draws the reference's random numbers, and `checked` reports bad indices clearly on a GPU."""
        self.plan, self.program, self.communicator = plan, plan.program, communicator
        self.ranks, self.device = communicator.ranks, torch.device(device)
        if communicator.world_size != self.program.world_size:
            raise InvalidInputError(
                f"The plan is for {self.program.world_size} devices, but the job has {communicator.world_size} ranks. "
                "Start that many, or plan again for this job."
            )
        self._options = Options(self.device, plan.training.attention == "fused", checked)
        self._clock = Clock(seed, exact_random, self.program.micro_batches, _random_batch_dims(plan))
        self._prepared = cache(self._prepare)
        self._traced = False
        communicator.connect(all_groups(self.program), all_channels(self.program), self.device)

    def holds(self, port: Port, rank: int) -> bool:
        return rank // self.program.devices in holders(self.program, port.stages)

    def shard(self, tensors: Mapping[str, Tensor]) -> dict[int, dict[str, Tensor]]:
        """The local ranks' tiles of whole parameters and buffers. They may be views of those."""
        ports = (*self.program.parameters, *self.program.buffers)
        return {
            rank: {
                port.name: port_tile(self.program, port, tensors[port.name], rank).to(self.device).contiguous()
                for port in ports
                if self.holds(port, rank)
            }
            for rank in self.ranks
        }

    def feed(self, tensors: Mapping[str, Tensor]) -> Feed:
        """Cuts tiles from the whole inputs of one step."""
        return lambda port, rank, micro_batch: port_tile(self.program, port, tensors[port.name], rank, micro_batch)

    @torch.no_grad()
    def run(
        self,
        state: State,
        feed: Feed,
        *,
        step: int = 0,
        backward: bool = True,
        dropout: bool = True,
        loss_scale: float = 1.0,
    ) -> dict[int, Results]:
        """One step over all micro-batches. `step` seeds the random ops. Without `backward`, nothing is saved for it."""
        backward = backward and any(stage.backward for stage in self.program.stages)
        pipeline_ranks, order = self._prepared(backward)
        self._clock.step, self._clock.dropout, self._clock.loss_scale = step, dropout, loss_scale
        try:
            # The plan has already chosen every dtype.
            with torch.autocast(self.device.type, enabled=False):
                for pipeline_rank in pipeline_ranks.values():
                    pipeline_rank.begin(state)
                for action in order:
                    pipeline_ranks[action.stage % self.program.pipeline_ranks].act(action, feed, self._traced)
            self.communicator.finish()
            results = {rank: found for each in pipeline_ranks.values() for rank, found in each.end().items()}
        finally:
            for pipeline_rank in pipeline_ranks.values():
                pipeline_rank.clear()
        if backward and self.program.pipeline_ranks > 1:
            self._sum_tied_gradients(state, results)
        if self.plan.mode == "train":
            port = self.program.outputs[0]
            for rank, loss in self.gather(
                port, {rank: found.outputs.get(port, []) for rank, found in results.items()}
            ).items():
                results[rank].loss = loss
        return results

    def outputs(self, results: Mapping[int, Results]) -> dict[str, Tensor]:
        """Each output whole, by its name in the graph."""
        return {
            name: self.gather(port, {rank: found.outputs.get(port, []) for rank, found in results.items()})[
                self.ranks[0]
            ]
            for name, port in zip(self.plan.graph.outputs, self.program.outputs, strict=True)
        }

    def gather(self, port: Port, tiles: Mapping[int, list[Tensor]]) -> dict[int, Tensor]:
        """Gives every local rank the whole of an output, from the tiles that `Results` lists for it."""
        program, value, layout = self.program, self.program.values[port.value], self.program.layout_of(port.value)
        is_whole = layout.mesh.count((*layout.cut_axes, *layout.partial)) == 1
        is_first_copy = layout.mesh.index(layout.copy_axes) == 0
        count = 1 if port.batch_dim is None else program.micro_batches
        wholes = {}
        for rank in self.ranks:
            parts = [torch.zeros(value.shape, dtype=DTYPES[value.dtype], device=self.device) for _ in range(count)]
            if tiles[rank] and (is_whole or is_first_copy[rank % program.devices]):
                for part, tile in zip(parts, tiles[rank], strict=True):
                    cut(part, spans_of(layout, value.shape, rank % program.devices)).copy_(tile)
            wholes[rank] = parts[0] if count == 1 else torch.cat(parts, port.batch_dim or 0)
        if not is_whole:
            first = holders(program, port.stages)[0] * program.devices
            stage = tuple(range(first, first + program.devices))
            wholes |= self._summed({rank: (stage, wholes[rank]) for rank in self.ranks if self.holds(port, rank)})
        if program.pipeline_ranks > 1:
            everyone = tuple(range(program.pipeline_ranks))
            wholes = self._summed(
                {rank: (column(program, everyone, rank % program.devices), whole) for rank, whole in wholes.items()}
            )
        return wholes

    @contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Writes a Chrome trace of what runs inside, with a span for each of the program's steps."""
        self._traced = True
        try:
            with torch.profiler.profile() as profile:
                yield
        finally:
            self._traced = False
        profile.export_chrome_trace(os.fspath(path))

    def _prepare(self, backward: bool) -> tuple[dict[int, PipelineRank], list[Action]]:
        program = self.program if backward else _forward_only(self.program)
        lives = lifetimes(program)
        compiled = self.plan.fusion_groups if self.plan.training.compile else ()
        local = {
            number: PipelineRank(
                Resolver(program, number, self.communicator, self._options, self._clock), number, lives, compiled
            )
            for number in sorted({rank // program.devices for rank in self.ranks})
        }
        schedule = Schedule.of(program)
        if len(local) == 1:
            return local, schedule.actions(*local)
        # One process runs them all, so each action must come after the one whose message it needs.
        turns = schedule.turns()
        return local, sorted(turns, key=turns.__getitem__)

    def _summed(self, terms: Mapping[int, tuple[tuple[int, ...], Tensor]]) -> dict[int, Tensor]:
        """All-reduces a tensor for each of some local ranks, in its group."""
        if not terms:
            return {}
        collective = self.communicator.collective(list(terms), [group for group, _ in terms.values()])
        return dict(zip(terms, collective([AllReduce(term) for _, term in terms.values()], False)(), strict=True))

    def _sum_tied_gradients(self, state: State, results: Mapping[int, Results]) -> None:
        for port in self.program.parameters:
            if port.gradient is None or len(sharing := holders(self.program, port.stages)) == 1:
                continue
            terms = {}
            for rank, found in results.items():
                if self.holds(port, rank):
                    # A stage may use the weight without giving it a gradient.
                    term = found.gradients.get(port.name)
                    term = torch.zeros_like(state[rank][port.name]) if term is None else term
                    terms[rank] = column(self.program, sharing, rank % self.program.devices), term
            for rank, total in self._summed(terms).items():
                results[rank].gradients[port.name] = total


def _forward_only(program: Program) -> Program:
    def untaped(stage: Stage) -> Stage:
        return Stage(tuple(replace(step, tape=None) if isinstance(step, Compute) else step for step in stage.forward))

    return replace(program, stages=tuple(map(untaped, program.stages)))


def _random_batch_dims(plan: Plan) -> dict[str, int]:
    program = plan.program
    random = {number for number, kernel in enumerate(program.kernels) if kernel.rule.random}
    if not random or program.micro_batches == 1:
        return {}
    types = infer_types(plan.graph).types
    return {
        step.op: dim
        for step in program.steps()
        if isinstance(step, Compute) and step.kernel in random
        for dim, sizes in enumerate(zip(program.values[step.output].shape, types[step.op].shape, strict=True))
        if sizes[0] != sizes[1]
    }
