"""Why not another strategy: what each way to split one op would cost while its neighbours stay as planned."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from planner.errors import InvalidInputError, suggestion
from planner.layouts.layout import Layout
from planner.layouts.links import links_of
from planner.layouts.routes import route, route_s
from planner.plan import Plan, TensorPlan
from planner.pricing.kernels import inner_collectives, kernel_seconds, received_share
from planner.pricing.steps import tile_of
from planner.program import Compute
from planner.reports.figures import bytes_text, seconds_text
from planner.reports.layers import Ledger
from planner.reports.names import folded
from planner.reports.reading import Reading
from planner.reports.splits import splits_text
from planner.reports.tables import Block, Printable, Table, counted
from planner.rules import OUTPUT
from planner.strategy import Placement, Strategy, place, roles_of
from planner.tensors import TensorType

MAX_STRATEGIES = 4096
"""Past this, only strategies that differ from the plan on one mesh axis are priced."""
ON_ONE_SCREEN = 15


@dataclass(frozen=True)
class Alternative:
    """Seconds on a device that runs the op, in one training step, for one copy of the op."""

    splits: str
    cuts: tuple[tuple[int, ...], ...]
    """Cut counts per input."""
    is_planned: bool
    kernels_s: float
    """Forward, backward and recomputation, with the communication inside them."""
    inputs_s: float
    """Bringing the inputs from their makers, and their gradients back. What another reader also needs is free."""
    result_s: float
    """Handing the result to its readers, and their gradients back."""
    weights_s: float
    """The part of gathering weights and reducing their gradients that overlap cannot hide."""
    total_s: float
    weight_bytes: int
    """Of the tiles that the kernel reads."""
    result_bytes: int
    collectives: tuple[str, ...]


@dataclass(frozen=True)
class Alternatives(Printable):
    name: str
    op: str
    layer: str
    """The ops that share its strategy."""
    copies: int
    mesh: tuple[int, ...]
    inputs: Sequence[tuple[str, str]]
    """Each one's name and layout."""
    output: str
    alternatives: Sequence[Alternative]
    """The cheapest first."""

    def blocks(self, everything: bool = False) -> list[Block]:
        planned = next(each for each in self.alternatives if each.is_planned)
        shown = [
            each
            for place, each in enumerate(self.alternatives)
            if everything or place < ON_ONE_SCREEN or each.is_planned
        ]
        copies = f", one of {self.copies} alike in {self.layer}" if self.copies > 1 else ""
        rows = [
            [
                f"{'*' if each.is_planned else ' '} {each.splits}",
                *map(seconds_text, (each.kernels_s, each.inputs_s, each.result_s, each.weights_s, each.total_s)),
                "planned"
                if each.is_planned
                else f"{'+' * (each.total_s > planned.total_s + 1e-12)}{seconds_text(each.total_s - planned.total_s)}",
                bytes_text(each.weight_bytes + each.result_bytes),
                ", ".join(each.collectives),
            ]
            for each in shown
        ]
        columns = [
            "Strategies",
            ">kernels",
            ">inputs",
            ">result",
            ">weights",
            ">total",
            ">vs plan",
            ">tiles",
            "reshards",
        ]
        hidden = len(self.alternatives) - len(shown)
        notes = ["Times are per step for one copy of the op, with its neighbours as planned."]
        if self.alternatives[0].total_s < 0.99 * planned.total_s:
            notes.append(
                "A row above the plan's may be ruled out by a pin or recipe, need more memory, or not overlap as well."
            )
        return [
            [f"{self.name}: {self.op} on mesh {list(self.mesh)}{copies}"],
            Table(["Operands", "layout"], [*self.inputs, ("-> result", self.output)]),
            Table(columns, rows, f"And {counted(hidden, 'costlier one')}: see --all." if hidden else ""),
            notes,
        ]


def alternatives(plan: Plan, name: str) -> Alternatives:
    """`name` is an op, or a layer as the explanation writes it."""
    reading = Reading(plan)
    groups = Ledger(reading).groups()
    if name not in plan.ops:
        labels = {folded(group): group[0] for group in groups}
        if name not in labels:
            raise InvalidInputError(f"The plan has no op {name[:200]!r}.{suggestion(name[:200], labels.values())}")
        name = labels[name]
    group = next((group for group in groups if name in group), [name])
    site, planned, op = _Site(reading, name), reading.strategy(name), plan.ops[name]
    priced = (
        min((site.price(each, strategy == planned) for each in site.variants(strategy)), key=_rank)
        for strategy in site.strategies(planned)
    )
    inputs = [(tensor, each.text) for tensor, each in zip(site.node.inputs, op.inputs, strict=True)]
    return Alternatives(
        name, op.op, folded(group), len(group), planned.mesh.shape, inputs, op.output.text, sorted(priced, key=_rank)
    )


def _rank(alternative: Alternative) -> tuple[float, bool]:
    return round(alternative.total_s, 12), not alternative.is_planned


class _Site:
    """One op among its neighbours."""

    def __init__(self, reading: Reading, name: str) -> None:
        self.reading, self.plan, self.program = reading, reading.plan, reading.program
        self.node, self.links = reading.graph.nodes[name], links_of(reading.plan.cluster)
        self.runs = self.program.micro_batches if reading.forward[name].when == "every" else 1
        self.wanted = [self._gradient(name, operand) is not None for operand in range(len(self.node.inputs))]
        steps = (step for stage in self.program.stages for step in stage.backward)
        self.forwards = 1 + any(isinstance(step, Compute) and step.op == name for step in steps)

    def strategies(self, planned: Strategy) -> Iterator[Strategy]:
        roles = roles_of(self.node.rule, False)
        choices = [roles if size > 1 else [role] for size, role in zip(planned.mesh.shape, planned.roles, strict=True)]
        rows = (
            product(*choices)
            if math.prod(map(len, choices)) <= MAX_STRATEGIES
            else (
                (*planned.roles[:axis], role, *planned.roles[axis + 1 :])
                for axis, each in enumerate(choices)
                for role in each
            )
        )
        yield planned
        for row in rows:
            strategy = Strategy(planned.mesh, row)
            counts = (
                (strategy.mesh.count(strategy.axes_splitting([factor])), size)
                for factor, size in self.node.rule.sizes.items()
            )
            sums_weights = any(self._weight(self.node.inputs[operand]) for role in row for operand in role.carry)
            if row != planned.roles and all(count <= max(size, 1) for count, size in counts) and not sums_weights:
                yield strategy

    def variants(self, strategy: Strategy) -> list[Strategy]:
        """Devices that repeat an op may each get the whole gradient or a term of it. The search takes the better."""
        return [strategy, strategy.with_shared_repeats()] if strategy.repeat > 1 and any(self.wanted) else [strategy]

    def price(self, strategy: Strategy, is_planned: bool) -> Alternative:
        rule, placement = self.node.rule, place(self.node.rule, strategy)
        seen: dict[str, None] = {}
        inputs_s, weights_s, weight_bytes = 0.0, 0.0, 0
        for operand, name in enumerate(self.node.inputs):
            if held := self._weight(name):
                weights_s += self._weight_s(held, operand, placement.inner[operand])
                weight_bytes += _tile_bytes(rule.operands[operand], placement.inner[operand])
            else:
                inputs_s += self._moves_s(rule.operands[operand], self._input_moves(operand, placement), seen)
        result_s = self._moves_s(rule.result, self._result_moves(placement), seen)
        parts = (self._kernels_s(strategy, placement), inputs_s, result_s, weights_s)
        return Alternative(
            splits_text(self.reading.dims.splits(self.node, strategy)),
            tuple(layout.counts for layout in placement.outer[: len(self.plan.ops[self.node.name].strategy)]),
            is_planned,
            *parts,
            sum(parts),
            weight_bytes,
            _tile_bytes(rule.result, placement.inner[OUTPUT]),
            tuple(seen),
        )

    def _kernels_s(self, strategy: Strategy, placement: Placement) -> float:
        rule, mesh = self.node.rule, strategy.mesh
        tile = tile_of(rule, placement.inner)
        forward_s, backward_s = kernel_seconds(rule, tile, self.wanted, self.links.device, self.plan.training)
        seconds = self.forwards * forward_s + backward_s
        for kind, phase, buffer_bytes in inner_collectives(rule, tile):
            axes = placement.stat_axes if kind == "all_reduce" else placement.dispatch_axes
            if (size := mesh.count(axes)) > 1:
                times = self.forwards if phase == "forward" else any(self.wanted)
                seconds += times * self.links.seconds(kind, mesh, axes, buffer_bytes * received_share(kind, size))
        return float(self.runs * seconds)

    def _moves_s(self, tensor: TensorType, moves: Iterator[tuple[Layout, Layout]], seen: dict[str, None]) -> float:
        hops = tuple(
            hop for source, target in dict.fromkeys(moves) for hop in route(tensor, source, target, self.links)
        )
        seen.update((hop.kind.replace("_", "-"), None) for hop in hops if hop.kind != "local")
        return self.runs * route_s(hops, tensor, self.links)

    def _input_moves(self, operand: int, placement: Placement) -> Iterator[tuple[Layout, Layout]]:
        name, wanted, reading = self.node.inputs[operand], placement.inner[operand], self.reading
        others = [reader for reader in reading.graph.readers[name] if reader[0] != self.node.name]
        if name in reading.forward:
            source = reading.kernel_layouts(name)[OUTPUT]
            back = self.program.layout_of(reading.backward[name].upstream) if name in reading.backward else source
        else:
            # Every device has the global batch, and takes the slice that it needs.
            source = back = Layout.replicated(wanted.mesh, len(wanted.cuts))
        if _bare(wanted) not in (_bare(reading.kernel_layouts(op)[place]) for op, place in others):
            yield source, wanted
        if self.wanted[operand] and _bare(wanted.dual()) not in (self._gradient(*reader) for reader in others):
            yield wanted.dual(), back

    def _result_moves(self, placement: Placement) -> Iterator[tuple[Layout, Layout]]:
        made, name, reading = placement.inner[OUTPUT], self.node.name, self.reading
        for op, operand in reading.graph.readers[name]:
            yield made, _bare(reading.kernel_layouts(op)[operand])
            if gradient := self._gradient(op, operand):
                yield gradient, made.dual()
        for port in self.program.outputs:
            if port.name == name:
                yield made, _bare(self.program.layout_of(port.value))

    def _gradient(self, op: str, operand: int) -> Layout | None:
        """The layout in which an op gives the gradient of an input."""
        value = self.reading.backward[op].gradients[operand] if op in self.reading.backward else None
        return None if value is None else _bare(self.program.layout_of(value))

    def _weight(self, name: str) -> TensorPlan | None:
        nodes = self.reading.graph.nodes
        while name in nodes and nodes[name].rule.is_view:
            name = nodes[name].inputs[0]
        return self.plan.tensors[name] if self.reading.is_weight(name) else None

    def _weight_s(self, held: TensorPlan, operand: int, used: Layout) -> float:
        """A weight would be stored to suit the strategy, at its planned ZeRO level."""
        size, count = _tile_bytes(self.node.rule.operands[operand], used), self.program.micro_batches

        def once_s(kind: str, axes: tuple[int, ...]) -> float:
            group = used.mesh.count(axes)
            return self.links.seconds(kind, used.mesh, axes, size * received_share(kind, group)) if group > 1 else 0.0

        gathers = count * (1 + held.regathered) if held.zero == 3 else held.zero > 0
        reductions = self.wanted[operand] * (count if held.zero >= 2 else 1)
        seconds = gathers * once_s("all_gather", used.copy_axes)
        seconds += reductions * once_s("reduce_scatter" if held.zero else "all_reduce", used.shared)
        return seconds * (self.links.device.overlap_cost if self.plan.training.overlap else 1.0)


def _bare(layout: Layout) -> Layout:
    return layout.values_only().canonical()


def _tile_bytes(tensor: TensorType, layout: Layout) -> int:
    return layout.largest_elements(tensor.shape) * tensor.item_bytes
