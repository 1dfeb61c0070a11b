"""One configuration as a numeric problem.

Minimise the time of a training step, with memory under the limit at each moment, by choosing an option for each node:

    an op          its strategy, priced by its kernels
    a tensor       with several readers, the layout that they share; or its pin; or the layout of an input or output
    a weight       how it is held, priced by what of its gathers and reductions computation cannot hide
    a saved value  in how many blocks it is dropped and computed again

An edge between two layouts costs the reshard and that of its gradient. Repeated blocks share their nodes.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cost_models import stream_s
from planner.graph.analysis import Flow, Reader
from planner.graph.schema import Buffer
from planner.layouts.layout import COPY, Layout
from planner.pricing.kernels import received_share
from planner.request import Recipe
from planner.rules import OUTPUT
from planner.search.candidates import enumerate_options
from planner.search.choices import Choices, Floats, merged, states_of
from planner.search.context import Context
from planner.search.holdings import Holdings, Use, holdings_of
from planner.search.moments import Moment, Moments, working_operands
from planner.search.pipeline import FORWARD_SHARE
from planner.search.space import Configuration
from planner.solver import Edge, Load, Problem


class End(NamedTuple):
    """A node, and the layout that it gives a tensor under each of its options."""

    node: int
    layouts: Choices


class Link(NamedTuple):
    first: int
    second: int
    forward_s: Floats
    reader: Reader | None


@dataclass
class Path:
    """The nodes that a flow of tensors passes through."""

    origin: End | None = None
    holdings: tuple[int, Holdings] | None = None
    stops: list[End] = field(default_factory=list)
    result: End | None = None
    links: list[Link] = field(default_factory=list)


class Formulation:
    def __init__(
        self,
        context: Context,
        configuration: Configuration,
        recipe: Recipe,
        seen: Iterable[Moment] = (),
        relaxed: bool = False,
        weight: float | None = None,
    ) -> None:
        """A `relaxed` problem prices one micro-batch's ops and activations only, which bounds many configurations.

        So does a `weight` below the pipeline's own.
        """
        self.context, self.configuration, self.recipe, self.relaxed = context, configuration, recipe, relaxed
        analysis, count = context.analysis, configuration.micro_batches
        self.mesh, self.reshards = configuration.axes.mesh, context.reshards(configuration.axes.mesh)
        self.partition = context.workload.partition(configuration.pipeline_ranks, configuration.virtual_stages)
        self.weight = weight or context.workload.weight(*configuration[1:])
        self.rules = {name: analysis.batching.rule_of(analysis.graph.nodes[name], count) for name in analysis.copies}
        self.options = enumerate_options(context, configuration, recipe, self.rules)
        self.costs: list[Floats] = []
        self.edges: list[Edge] = []
        self.loads: list[Load] = []
        self.moments = (
            None if relaxed else Moments(analysis, context.pressure, configuration, self.partition.starts, seen)
        )
        self.nodes = {name: self._op(name) for name in self.rules}
        self._least_pass_s = sum(float(costs.min()) for costs in self.costs) / self.weight
        self.paths = [self._flow(number, flow) for number, flow in enumerate(analysis.flows)]
        if self.moments:
            self._working_memory(self.moments)
            self._messages()

    def problem(self) -> Problem:
        """Without what the backward keeps, which `recomputation` adds."""
        return Problem(self.costs, self.edges)

    def node(self, costs: Floats) -> int:
        self.costs.append(costs)
        return len(self.costs) - 1

    def end(self, reader: Reader) -> End:
        return End(self.nodes[reader[0]], self.options[reader[0]].layouts[reader[1]])

    def tile_bytes(self, reader: Reader) -> Floats:
        tensor = self.rules[reader[0]].type_of(reader[1])
        return self.end(reader).layouts.elements(self.mesh, tensor.shape) * tensor.item_bytes

    def runs(self, name: str) -> float:
        """What a second spent on a tensor in one micro-batch adds to the step."""
        return self.weight if not self.context.analysis.runs_once(name) else float(not self.relaxed)

    def _op(self, name: str) -> int:
        costs, copies = self.options[name].costs, len(self.context.analysis.copies[name])
        runs = copies * self.runs(name) * self.context.workload.fused_share(name)
        return self.node((costs.forward_s + costs.backward_s) * runs)

    def _edge(self, first: int, second: int, table: Floats) -> None:
        if len(table) == 1:
            self.costs[second] = self.costs[second] + table[0]
        elif table.shape[1] == 1:
            self.costs[first] = self.costs[first] + table[:, 0]
        else:
            self.edges.append(Edge(first, second, table))

    def _link(
        self,
        path: Path,
        flow: Flow,
        source: End,
        target: End,
        reader: Reader | None = None,
        rows: np.ndarray | None = None,
    ) -> None:
        """`rows` gives the source's layout for each of its options, where they are not one to one."""
        analysis, name = self.context.analysis, flow.tensors[0]
        tensor = analysis.batching.type_of(name, self.configuration.micro_batches)
        table = forward_s = self.reshards.table(tensor, source.layouts, target.layouts, False)
        is_result = target is path.result
        if reader:
            op, operand = reader
            has_gradient = analysis.wanted[op][operand]
        else:
            has_gradient = name in analysis.differentiated and not is_result
        if has_gradient:
            table = table + self.reshards.table(tensor, source.layouts, target.layouts, True)
        # A result that is summed over the micro-batches is delivered once.
        runs = float(not self.relaxed) if is_result and name in analysis.batching.summed else self.runs(name)
        runs *= 1 - analysis.training.stack.activation_overlap
        # A forbidden pair stays forbidden where time does not count, and zero times infinity is not a number.
        table = table * (runs * len(flow.tensors)) if runs else np.where(np.isinf(table), np.inf, 0)
        self._edge(source.node, target.node, table if rows is None else table[rows])
        if rows is None:
            path.links.append(Link(source.node, target.node, forward_s, reader))

    def _stop(self, layouts: Choices) -> End:
        return End(self.node(np.zeros(len(layouts))), layouts)

    def _flow(self, number: int, flow: Flow) -> Path:
        analysis, name, path = self.context.analysis, flow.tensors[0], Path()
        readers = [self.end(reader) for reader in flow.readers]
        pin = self.context.pins.tensors.get(name)
        pinned = Choices.pinned([pin], self.mesh) if pin else None
        axis_count = len(self.mesh.shape)
        wanted = tuple(end.layouts for end in readers) or (Choices(states_of(((COPY,) * axis_count,), axis_count)),)
        if flow.producer is not None:
            last = self.end((flow.producer, OUTPUT))
        elif analysis.is_weight(name):
            return self._weight(number, flow, readers, merged(wanted, summed=True), pin)
        elif pinned or name in analysis.differentiated or name in analysis.graph.outputs:
            last = path.origin = self._stop(pinned or merged(wanted, summed=True, unshared=True))
        else:
            return self._free(readers)
        stops = [pinned] if pinned and flow.producer else []
        if len(readers) > 1 and name not in analysis.tables:
            stops.append(merged((pinned or last.layouts, *wanted), unshared=name not in analysis.differentiated))
        for layouts in stops:
            path.stops.append(self._stop(layouts))
            self._link(path, flow, last, path.stops[-1])
            last = path.stops[-1]
        if stops:
            self._sum_of_gradients(flow, last)
        for reader, end in zip(flow.readers, readers, strict=True):
            self._link(path, flow, last, end, reader)
        if name in analysis.graph.outputs:
            path.result = self._stop(pinned or merged((last.layouts,), summed=True, unshared=True))
            self._link(path, flow, last, path.result)
        return path

    def _sum_of_gradients(self, flow: Flow, shared: End) -> None:
        """The readers' gradients are added up in the layout that they share. An addition moves three tiles."""
        analysis = self.context.analysis
        additions = sum(analysis.wanted[op][operand] for op, operand in flow.readers) - 1
        if additions > 0:
            tensor = analysis.batching.type_of(flow.tensors[0], self.configuration.micro_batches)
            moved_bytes = 3 * tensor.item_bytes * shared.layouts.elements(self.mesh, tensor.shape)
            adding_s = stream_s(self.context.links.device, moved_bytes)
            self.costs[shared.node] = self.costs[shared.node] + additions * len(flow.tensors) * self.weight * adding_s

    def _free(self, readers: Sequence[End]) -> Path:
        """A tensor that each reader gets in whatever layout it likes, except as a partial sum."""
        for end in readers:
            if not end.layouts.is_pinned:
                self.costs[end.node] = np.where(end.layouts.has_partial(), np.inf, self.costs[end.node])
        return Path()

    def _weight(self, number: int, flow: Flow, readers: Sequence[End], used: Choices, pin: Layout | None) -> Path:
        context, analysis, name, path = self.context, self.context.analysis, flow.tensors[0], Path()
        tensor, axes, positions = analysis.graph.types[name], self.configuration.axes, context.weight_positions[number]
        if self.moments is None:
            return self._free(readers)
        if isinstance(analysis.graph.sources[name], Buffer):
            axes = axes._replace(zero=0)
        window_s = self._travel_window_s(flow, tensor.bytes, positions)
        share = FORWARD_SHARE if analysis.is_training else 1.0
        use = Use(
            tensor,
            name in analysis.differentiated,
            name in analysis.saved,
            self.configuration.micro_batches,
            window_s * share,
            window_s * (1 - share),
        )
        holdings = holdings_of(use, used, axes, pin, self.reshards, analysis.training)
        seconds = holdings.seconds * (len(flow.tensors) / self.configuration.pipeline_ranks)
        holders = len(set(self.moments.rank_of[positions].tolist())) if len(flow.tensors) == 1 else 1
        if holders > 1 and use.is_trained:
            received = received_share("all_reduce", holders) * holdings.stored_bytes
            seconds = seconds + context.links.tie_seconds(self.mesh.size, received)
        node = self.node(seconds)
        path.holdings = (node, holdings)
        if len(readers) == 1 and not (readers[0].layouts.is_pinned and readers[0].layouts.has_partial().any()):
            self._edge(node, readers[0].node, self._equality(used, readers[0].layouts)[holdings.variants.used])
        else:
            for reader, end in zip(flow.readers, readers, strict=True):
                self._link(path, flow, End(node, used), end, reader, holdings.variants.used)
        moments, each = self.moments, len(flow.tensors)
        for usage, alive in (
            (holdings.resident_bytes, np.minimum(moments.resident(positions), each)),
            (holdings.gradient_bytes, np.minimum(moments.gradients(positions), each)),
            (holdings.passing_bytes, np.minimum(moments.nearby(positions, 2 if each > 1 else 1), min(each, 2))),
        ):
            self.load(self.loads, node, usage, alive)
        return path

    def _travel_window_s(self, flow: Flow, size_bytes: int, positions: np.ndarray) -> float:
        """Each weight has its share of a pass in which to travel, but no more than its stage's earlier ops take."""
        before_s, starts = self.context.workload.before_s, np.array(self.partition.starts)
        earlier_s = before_s[positions] - before_s[starts[np.searchsorted(starts, positions, side="right") - 1]]
        windows_s = np.minimum(before_s[-1] * size_bytes / max(self.context.weight_bytes, 1), earlier_s)
        window_s = float(windows_s.mean() if len(flow.tensors) > 1 else windows_s.min(initial=before_s[-1]))
        return window_s * self._least_pass_s / (before_s[-1] or 1)

    def _equality(self, used: Choices, wanted: Choices) -> Floats:
        rows = {layout: row for row, layout in enumerate((*used.states.rows, *used.foreign))}
        matches = np.array([rows.get(layout, -1) for layout in (*wanted.states.rows, *wanted.foreign)])
        return np.where(np.arange(len(used))[:, None] == matches, 0, np.inf)

    @staticmethod
    def load(loads: list[Load], node: int, usage: Floats, alive: Floats) -> None:
        """Adds `alive[moment]` times the usage at each moment."""
        loads += [
            Load(node, usage * copies, moment, moment + 1) for moment, copies in enumerate(alive.tolist()) if copies
        ]

    def _working_memory(self, moments: Moments) -> None:
        folding = self.context.analysis.folding
        for number, (_, position) in enumerate(moments.moments):
            name = folding.template[folding.nodes[position].name]
            usage = sum(
                (self.tile_bytes((name, operand)) for operand in working_operands(self.context.analysis, name)),
                self.options[name].costs.scratch_bytes,
            )
            self.loads.append(Load(self.nodes[name], usage, number, number + 1))

    def _messages(self) -> None:
        """What passes between stages: it slows computation. Its delay is in the pipeline's weight."""
        context, (_, ranks, virtual, count) = self.context, self.configuration
        if ranks == 1:
            return
        latency_s, per_byte_s = context.links.between_stages(self.mesh.size)
        share = context.links.device.overlap_cost if context.analysis.training.overlap else 1.0
        directions = 2 if context.analysis.is_training else 1
        runs = directions * share * count / ranks
        for name, boundaries in context.workload.crossings(ranks, virtual).items():
            sent, node = self.tile_bytes((name, OUTPUT)), self.nodes[name]
            if context.analysis.training.stack.scattered_messages:
                sent = np.minimum(sent, self.rules[name].result.bytes / self.mesh.size)
            self.costs[node] = self.costs[node] + runs * boundaries * (latency_s + sent * per_byte_s)
