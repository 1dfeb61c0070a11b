"""What each step of a program costs."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from cost_models import Cluster, stream_s
from planner.layouts.layout import Layout
from planner.layouts.links import links_of
from planner.layouts.routes import hop_of
from planner.plan import CollectiveKind
from planner.pricing.fusion import fusion_groups
from planner.pricing.kernels import Tile, inner_collectives, kernel_seconds, received_share, scratch_bytes
from planner.program import Accumulate, Combine, Compute, Gradient, Move, Part, Port, Program, SendRecv, Step
from planner.request import Training
from planner.rules import OUTPUT, Rule
from planner.schedule import Schedule
from planner.tensors import ITEM_BYTES, Shape


class Transfer(NamedTuple):
    kind: CollectiveKind
    group_size: int
    recv_bytes: float
    seconds: float


class StepCost(NamedTuple):
    compute_s: float
    transfers: tuple[Transfer, ...] = ()
    repeated_s: float = 0.0
    """The part of `compute_s` that other devices compute as well."""
    scratch_bytes: float = 0.0
    """Held while the step runs, which for an overlapped move is until its result is read."""


FREE = StepCost(0.0)


@lru_cache(maxsize=65_536)
def tile_of(rule: Rule, layouts: tuple[Layout, ...]) -> Tile:
    """From the layouts that a kernel sees, for the inputs and then the result."""
    factors, lopsided = dict(rule.sizes), False
    for operand in (*range(len(rule.operands)), OUTPUT):
        layout = layouts[operand]
        for dim, (factor, cut, count) in enumerate(zip(rule.dims[operand], layout.cuts, layout.counts, strict=True)):
            if factor and count > 1:
                size = rule.sizes[factor]
                factors[factor] = -(-size // count) if (operand, dim) in rule.windows else cut.longest(size, count)
                lopsided |= bool(rule.scores and factor == rule.scores.queries and not cut.mirrored)
    types = (*rule.operands, rule.result)
    elements = [float(layout.largest_elements(tensor.shape)) for layout, tensor in zip(layouts, types, strict=True)]
    return Tile(factors, elements, lopsided)


class StepPrices:
    def __init__(self, program: Program, cluster: Cluster, training: Training) -> None:
        self.program, self.training = program, training
        self.links = links_of(cluster)
        self.device = cluster.spec
        self.rules = [kernel.rule for kernel in program.kernels]
        types: dict[tuple[Shape, str, int], int] = {}
        self._types = [
            types.setdefault((value.shape, value.dtype, value.layout), len(types)) for value in program.values
        ]
        sizes = [program.layouts[layout].largest_elements(shape) * ITEM_BYTES[dtype] for shape, dtype, layout in types]
        self.value_bytes = [sizes[number] for number in self._types]
        """Of each value's largest tile."""
        self.schedule = Schedule.of(program)
        self.held: list[list[Port]] = [[] for _ in range(program.pipeline_ranks)]
        """Each pipeline rank's parameters and buffers."""
        for port in (*program.parameters, *program.buffers):
            for rank in {stage % program.pipeline_ranks for stage in port.stages}:
                self.held[rank].append(port)
        weights = [port.name for port in (*program.parameters, *program.buffers)]
        self._of_weights = {*weights, *(f"grad.{name}" for name in weights)}
        self._kernels: dict[tuple[int, tuple[bool, ...]], StepCost] = {}
        self._moves: dict[tuple[object, ...], StepCost] = {}
        self._parts: dict[tuple[object, ...], float] = {}
        self._fused = self._fused_shares() if training.compile else {}
        self.stages = [
            ([self._cost(step) for step in stage.forward], [self._cost(step) for step in stage.backward])
            for stage in program.stages
        ]

    def _cost(self, step: Step) -> StepCost:
        sizes = self.value_bytes
        match step:
            case Compute() | Gradient():
                wanted = tuple([value is not None for value in step.gradients]) if isinstance(step, Gradient) else ()
                if (cost := self._kernels.get((step.kernel, wanted))) is None:
                    cost = self._kernels[step.kernel, wanted] = self._kernel(step.kernel, wanted)
                share = self._fused.get(step.op)
                return (
                    cost._replace(compute_s=cost.compute_s * share, repeated_s=cost.repeated_s * share)
                    if share
                    else cost
                )
            case Move(parts=(part,)):
                key = (step.kind, step.axes, part.source, part.target, self._types[part.input])
                return self._moves.get(key) or self._moves.setdefault(key, self._move(step))
            case Move():
                return self._move(step)
            case Combine():
                return StepCost(stream_s(self.device, sizes[step.output] + sum(sizes[value] for value in step.inputs)))
            case Accumulate():
                if self.training.stack.fused_accumulation:
                    return FREE
                if step.when == "every" and self.program.micro_batches > 1:
                    return StepCost(stream_s(self.device, sizes[step.input] + 2 * sizes[step.total]))
                is_cast = sizes[step.input] != sizes[step.total]
                return StepCost(stream_s(self.device, sizes[step.input] + sizes[step.total])) if is_cast else FREE
            case SendRecv():
                return FREE if step.role == "recv" else StepCost(0.0, (self._message(step),))

    def _message(self, step: SendRecv) -> Transfer:
        seconds, per_byte_s = self.links.between_stages(self.program.devices)
        sent = 0.0
        for value in step.values:
            layout, size = self.program.layout_of(value), self.value_bytes[value]
            # A stack that scatters has summed a partial gradient before it sends it.
            uncut = (*layout.copy_axes, *layout.partial) if self.training.stack.scattered_messages else ()
            sent += (part := size / layout.mesh.count(uncut))
            if uncut:
                seconds += self.links.seconds("all_gather", layout.mesh, uncut, size - part)
        return Transfer("send_recv", 2, sent, seconds + sent * per_byte_s)

    def _kernel(self, index: int, wanted: tuple[bool, ...]) -> StepCost:
        """The backward if any gradient is wanted, else the forward."""
        kernel, rule, backward = self.program.kernels[index], self.rules[index], any(wanted)
        layouts = tuple(self.program.layouts[layout] for layout in (*kernel.reads, kernel.writes))
        tile, mesh = tile_of(rule, layouts), layouts[OUTPUT].mesh
        seconds = float(
            kernel_seconds(rule, tile, wanted or (False,) * len(kernel.reads), self.device, self.training)[backward]
        )
        transfers = []
        for kind, phase, buffer_bytes in inner_collectives(rule, tile):
            axes = kernel.stat_axes if kind == "all_reduce" else kernel.dispatch_axes
            if (size := mesh.count(axes)) > 1 and (phase == "backward") == backward:
                received = buffer_bytes * received_share(kind, size)
                transfers.append(Transfer(kind, size, received, self.links.seconds(kind, mesh, axes, received)))
        copies = Counter(axis for layout in layouts for axis in layout.copy_axes)
        repeat = mesh.count(axis for axis, count in copies.items() if count == len(layouts))
        scratch = scratch_bytes(rule, tile, wanted, self.device, self.training)
        return StepCost(seconds, tuple(transfers), seconds * (1 - 1 / repeat), scratch)

    def _move(self, step: Move) -> StepCost:
        sizes = self.value_bytes
        if step.kind == "local":
            return (
                FREE
                if self.is_slice(step)
                else StepCost(sum(stream_s(self.device, 2 * sizes[part.output]) for part in step.parts))
            )
        mesh = self.program.layouts[step.parts[0].source].mesh
        received = sum(self._received_bytes(step, part) for part in step.parts)
        transfer = Transfer(
            step.kind, mesh.count(step.axes), received, self.links.seconds(step.kind, mesh, step.axes, received)
        )
        sent_bytes, result_bytes = (sum(sizes[value] for value in side) for side in (step.reads, step.writes))
        # Gloo's reduce-scatter receives all other members' terms, and sums them into one of those.
        terms_bytes = max(received - result_bytes, 0) if self.device.is_host and step.kind == "reduce_scatter" else 0
        if len(step.parts) == 1:
            return StepCost(0.0, (transfer,), scratch_bytes=terms_bytes)
        # A bucket is a copy of its inputs, and an all-reduce's results are views of it.
        buffer_bytes = terms_bytes + sent_bytes * (step.kind != "all_reduce")
        return StepCost(stream_s(self.device, 2 * max(sent_bytes, result_bytes)), (transfer,), 0.0, buffer_bytes)

    def exposed_share(self, step: Step) -> float:
        """How much of a collective that the program waits for holds up the computation."""
        hidden = self.training.stack.activation_overlap
        if (
            hidden
            and isinstance(step, Move)
            and self.program.values[step.parts[0].input].tensor not in self._of_weights
        ):
            return 1 - hidden
        return 1.0

    def is_slice(self, step: Move) -> bool:
        """Whether a move only looks at a part of what the device holds."""
        part = step.parts[0]
        source, target = self.program.layouts[part.source], self.program.layouts[part.target]
        return step.kind == "local" and source.mesh.count(source.partial) == target.mesh.count(target.partial)

    def _received_bytes(self, step: Move, part: Part) -> float:
        value, layouts = self.program.values[part.input], self.program.layouts
        key = (step.kind, self._types[part.input], part.source, part.target, step.axes)
        if key not in self._parts:
            hop = hop_of(step.kind, value.shape, layouts[part.source], layouts[part.target], step.axes)
            self._parts[key] = hop.recv_elements * value.type.item_bytes
        return self._parts[key]

    def _fused_shares(self) -> dict[str, float]:
        """For each op of a fusion group, what is left of its time when only the group's ends touch memory."""
        shares = {}
        for group in fusion_groups(self.program):
            apart_s = sum(self._kernel(step.kernel, ()).compute_s for step in group.steps)
            fused_s = stream_s(self.device, sum(self.value_bytes[value] for value in (*group.inputs, *group.outputs)))
            shares.update(dict.fromkeys((step.op for step in group.steps), min(1.0, fused_s / apart_s)))
        return shares
