"""Resolves each step, for the local ranks of one pipeline rank, into a closure over their value slots."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from planner.layouts.exchange import spans_of
from planner.layouts.layout import Layout, Span
from planner.layouts.mesh import Mesh
from planner.program import Accumulate, Combine, Compute, Gradient, Kernel, Move, Program, SendRecv, Step
from spmd_runtime.communication.communicator import Collective, Communicator, Group, converse
from spmd_runtime.communication.moves import Reshard, local_move, transfer
from spmd_runtime.execution.ownership import disposable
from spmd_runtime.execution.wiring import channel_of, group_by_device, kernel_axes, move_axes
from spmd_runtime.kernels import Passes, Site, passes_for
from spmd_runtime.kernels.draws import Draws
from spmd_runtime.kernels.site import Options
from spmd_runtime.tiles import DTYPES, shape_of

Slots = list[Any]
"""A rank's tensors and tapes by value id, with None where there is none."""
Run = Callable[[], None]


@dataclass
class Clock:
    """What random ops need to know about the run."""

    seed: int
    exact: bool
    micro_batches: int
    batch_dims: dict[str, int] = field(default_factory=dict)
    """Of the random ops that micro-batches cut."""
    step: int = 0
    micro_batch: int = 0
    dropout: bool = True
    loss_scale: float = 1.0
    """The gradient that the backward starts from."""

    def draws(self, op: str) -> Draws:
        place = self.batch_dims.get(op), self.micro_batch, self.micro_batches
        return Draws(self.seed, self.step, op, self.exact, self.dropout, *place)


def sites_of(
    kernel: Kernel, layouts: Sequence[Layout], devices: Iterable[int], wanted: tuple[bool, ...], options: Options
) -> list[Site]:
    rule, mesh = kernel.rule, layouts[kernel.writes].mesh
    tensors = zip((*kernel.reads, kernel.writes), (*rule.operands, rule.result), strict=True)
    operands, sites = [(layouts[layout], tensor.shape) for layout, tensor in tensors], []
    for device in devices:
        experts: tuple[Span, ...] = ()
        if kernel.dispatch_axes and rule.dispatch:
            holder = next(place for place, dims in enumerate(rule.dims) if rule.dispatch[0] in dims)
            dim, group = rule.dims[holder].index(rule.dispatch[0]), group_by_device(mesh, kernel.dispatch_axes)[device]
            experts = tuple(spans_of(*operands[holder], member)[dim][0] for member in group)
        spans = tuple(spans_of(*operand, device) for operand in operands)
        sites.append(Site(rule, spans, wanted, options, mesh.count(kernel.stat_axes), experts))
    return sites


class Resolver:
    def __init__(
        self, program: Program, pipeline_rank: int, communicator: Communicator, options: Options, clock: Clock
    ) -> None:
        self.program, self.communicator, self.options, self.clock = program, communicator, options, clock
        self.ranks = [rank for rank in communicator.ranks if rank // program.devices == pipeline_rank]
        self.devices = [rank % program.devices for rank in self.ranks]
        self.slots: list[Slots] = [[None] * len(program.values) for _ in self.ranks]
        self.after_send: Run = lambda: None
        # Repeated layers have equal kernels and moves, which are resolved once.
        self._kernels, self._transfers = cache(self._kernel), cache(self._transfer)
        self._collective = cache(self._connect)
        self._passes, self._message_shapes = cache(passes_for), cache(self.local_shapes)
        stages = program.stages[pipeline_rank :: program.pipeline_ranks]
        steps = [step for stage in stages for step in (*stage.forward, *stage.backward)]
        self._wanted = {
            step.op: tuple(value is not None for value in step.gradients)
            for step in steps
            if isinstance(step, Gradient)
        }
        self.disposable = disposable(program, steps, lambda step: all(passes.fresh for passes in self.passes(step)))

    def local_shapes(self, value: int) -> list[tuple[int, ...]]:
        layout, shape = self.program.layout_of(value), self.program.values[value].shape
        return [shape_of(spans_of(layout, shape, device)) for device in self.devices]

    def dtype(self, value: int) -> torch.dtype:
        return DTYPES[self.program.values[value].dtype]

    def sites(self, step: Compute | Gradient) -> list[Site]:
        return self._kernels(step.kernel, self._wanted.get(step.op))[0]

    def passes(self, step: Compute | Gradient) -> list[Passes]:
        return self._kernels(step.kernel, self._wanted.get(step.op))[1]

    def resolve(self, step: Step) -> Run:
        """For any step but a move that communicates."""
        match step:
            case Compute():
                return self._compute(step)
            case Gradient():
                return self._gradient(step)
            case Move():
                return self._local_move(step)
            case Combine():
                return self._combine(step)
            case Accumulate():
                return self._accumulate(step)
            case SendRecv():
                return self._send(step) if step.role == "send" else self._receive(step)

    def _groups(self, mesh: Mesh, axes: tuple[int, ...]) -> list[Group]:
        """Of devices, for each local rank."""
        return [group_by_device(mesh, axes)[device] if axes else (device,) for device in self.devices]

    def _connect(self, mesh: Mesh, axes: tuple[int, ...]) -> Collective:
        first = self.ranks[0] - self.devices[0]
        groups = [tuple(first + device for device in group) for group in self._groups(mesh, axes)]
        return self.communicator.collective(self.ranks, groups)

    def _kernel(self, number: int, wanted: tuple[bool, ...] | None) -> tuple[list[Site], list[Passes]]:
        kernel = self.program.kernels[number]
        wanted = wanted or (False,) * len(kernel.operands)
        sites = sites_of(kernel, self.program.layouts, self.devices, wanted, self.options)
        return sites, list(map(self._passes, sites))

    def _calls(self, step: Compute | Gradient) -> list[Callable[..., Any]]:
        calls: list[Any] = [each.forward if isinstance(step, Compute) else each.backward for each in self.passes(step)]
        if not self.sites(step)[0].rule.random:
            return calls
        return [lambda *arguments, call=call: call(self.clock.draws(step.op), *arguments) for call in calls]

    def _compute(self, step: Compute) -> Run:
        work, site = list(zip(self.slots, self._calls(step), strict=True)), self.sites(step)[0]
        inputs, output, tape, has_tape = step.inputs, step.output, step.tape, bool(site.rule.kept)

        def plain() -> None:
            for slots, forward in work:
                slots[output] = forward(*[slots[value] for value in inputs])

        if not (has_tape or site.communicates):
            return plain
        collective = self._collective(*kernel_axes(self.program, step.kernel)) if site.communicates else None

        def general() -> None:
            results = [forward(*[slots[value] for value in inputs]) for slots, forward in work]
            for slots, result in zip(self.slots, converse(collective, results) if collective else results, strict=True):
                slots[output] = result[0] if has_tape else result
                if tape is not None:
                    slots[tape] = result[1]

        return general

    def _gradient(self, step: Gradient) -> Run:
        work, site = list(zip(self.slots, self._calls(step), strict=True)), self.sites(step)[0]
        upstream, saved, tape = step.upstream, step.saved, step.tape
        outputs = [(position, value) for position, value in enumerate(step.gradients) if value is not None]
        collective = self._collective(*kernel_axes(self.program, step.kernel)) if site.communicates else None

        def run() -> None:
            results = [
                backward(
                    slots[upstream],
                    [None if value is None else slots[value] for value in saved],
                    None if tape is None else slots[tape],
                )
                for slots, backward in work
            ]
            for slots, result in zip(self.slots, converse(collective, results) if collective else results, strict=True):
                for position, value in outputs:
                    slots[value] = result[position]

        return run

    def _reshards(self, step: Move) -> tuple[Reshard, ...]:
        layouts, values = self.program.layouts, self.program.values
        return tuple(
            Reshard(values[part.input].shape, layouts[part.source], layouts[part.target]) for part in step.parts
        )

    def _transfer(self, kind: Any, reshards: tuple[Reshard, ...], axes: tuple[int, ...]) -> list[Any]:
        if kind == "local":
            return [[local_move(reshard, device) for reshard in reshards] for device in self.devices]
        groups = self._groups(reshards[0].source.mesh, axes)
        return [transfer(kind, reshards, device, group) for device, group in zip(self.devices, groups, strict=True)]

    def _local_move(self, step: Move) -> Run:
        work = [
            (slots, move, part.input, part.output)
            for slots, moves in zip(self.slots, self._transfers("local", self._reshards(step), ()), strict=True)
            for move, part in zip(moves, step.parts, strict=True)
        ]

        def run() -> None:
            for slots, move, source, target in work:
                slots[target] = move(slots[source])

        return run

    def start_and_finish(self, step: Move) -> tuple[Run, Run]:
        work = list(zip(self.slots, self._transfers(step.kind, self._reshards(step), step.axes), strict=True))
        collective = self._collective(*move_axes(self.program, step))
        inputs, outputs = [part.input for part in step.parts], [part.output for part in step.parts]
        overwrite, under_way = self.disposable.issuperset(inputs), list[Any]()

        def start() -> None:
            talks = [run([slots[value] for value in inputs], overwrite) for slots, run in work]
            under_way[:] = talks, collective([next(talk) for talk in talks], step.overlap)

        def finish() -> None:
            for slots, results in zip(self.slots, converse(collective, *under_way), strict=True):
                for value, result in zip(outputs, results, strict=True):
                    slots[value] = result
            under_way.clear()

        return start, finish

    def _combine(self, step: Combine) -> Run:
        dtype, output = self.dtype(step.output), step.output
        terms: Sequence[int] = sorted(step.inputs, key=lambda value: value not in self.disposable)
        overwrite = bool(terms) and terms[0] in self.disposable

        def ones() -> None:
            for slots, shape in zip(self.slots, self.local_shapes(output), strict=True):
                slots[output] = torch.full(shape, self.clock.loss_scale, dtype=dtype, device=self.options.device)

        def run() -> None:
            for slots in self.slots:
                total = slots[terms[0]].to(dtype)
                in_place = overwrite and total.is_contiguous()
                for term in terms[1:]:
                    total, in_place = total.add_(slots[term]) if in_place else (total + slots[term]).to(dtype), True
                slots[output] = total

        return run if terms else ones

    def _accumulate(self, step: Accumulate) -> Run:
        dtype, term, total, adopt = self.dtype(step.total), step.input, step.total, step.input in self.disposable

        def run() -> None:
            for slots in self.slots:
                tensor: Tensor = slots[term]
                if slots[total] is not None:
                    slots[total].add_(tensor)
                elif adopt and tensor.dtype == dtype and tensor.is_contiguous():
                    slots[total] = tensor
                else:
                    slots[total] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

        return run

    def _send(self, step: SendRecv) -> Run:
        channels = [channel_of(self.program, step, device) for device in self.devices]

        def run() -> None:
            for slots, channel in zip(self.slots, channels, strict=True):
                for value in step.values:
                    self.communicator.send(channel, slots[value])
            self.after_send()

        return run

    def expect(self, step: SendRecv) -> None:
        """Starts a receiving step ahead of its place."""
        for value in step.values:
            for device, shape in zip(self.devices, self._message_shapes(value), strict=True):
                channel = channel_of(self.program, step, device)
                self.communicator.expect(channel, shape, self.dtype(value), self.options.device)

    def _receive(self, step: SendRecv) -> Run:
        work = [
            (slots, value, channel_of(self.program, step, device), shape, self.dtype(value))
            for value in step.values
            for slots, device, shape in zip(self.slots, self.devices, self.local_shapes(value), strict=True)
        ]

        def run() -> None:
            for slots, value, channel, shape, dtype in work:
                slots[value] = self.communicator.receive(channel, shape, dtype, self.options.device)

        return run
