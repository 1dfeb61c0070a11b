"""Reads a plan's program back into a graph of ops, each with its strategy."""

from collections.abc import Hashable, Mapping
from functools import cached_property

from planner.consistency import check_consistent
from planner.graph.folding import SMALL_GRAPH_OPS
from planner.graph.typed import Node, TypedGraph
from planner.layouts.layout import Layout
from planner.plan import Plan
from planner.program import Compute, Gradient
from planner.reports.names import stem
from planner.reports.splits import NamedDims, Split, strategy_of
from planner.strategy import Strategy


class Reading:
    def __init__(self, plan: Plan) -> None:
        check_consistent(plan)
        self.plan, self.program = plan, plan.program
        self.forward: dict[str, Compute] = {}
        for stage in self.program.stages:
            for step in stage.forward:
                if isinstance(step, Compute):
                    self.forward.setdefault(step.op, step)
        self._splits: dict[Hashable, tuple[Split, ...]] = {}

    @cached_property
    def backward(self) -> Mapping[str, Gradient]:
        steps = (step for stage in self.program.stages for step in stage.backward)
        return {step.op: step for step in steps if isinstance(step, Gradient)}

    @cached_property
    def graph(self) -> TypedGraph:
        """As it runs: after the planner's rewrites, and with ops shaped for one micro-batch."""
        rules, values = [kernel.rule for kernel in self.program.kernels], self.program.values
        nodes = {
            name: Node(name, tuple(values[value].tensor for value in step.inputs), rules[step.kernel])
            for name, step in self.forward.items()
        }
        sources = {source.name: source for source in self.plan.graph.sources}
        sources |= {values[port.value].tensor: sources[port.name] for port in self.program.inputs}
        return TypedGraph(sources, nodes, self.plan.graph.outputs)

    @cached_property
    def dims(self) -> NamedDims:
        return NamedDims(self.graph)

    def kernel_layouts(self, name: str) -> tuple[Layout, ...]:
        kernel = self.program.kernels[self.forward[name].kernel]
        return tuple(self.program.layouts[number] for number in (*kernel.reads, kernel.writes))

    def strategy(self, name: str) -> Strategy:
        return strategy_of(self.graph.nodes[name].rule, self.kernel_layouts(name))

    def splits(self, name: str) -> tuple[Split, ...]:
        key = (self.plan.ops[name].template, self.forward[name].kernel)
        if key not in self._splits:
            self._splits[key] = self.dims.splits(self.graph.nodes[name], self.strategy(name))
        return self._splits[key]

    def family(self, name: str) -> str:
        """Equal for the ops that do the same job in different layers."""
        bare = stem(name)
        return bare if bare != name else self.plan.ops[name].template

    def is_weight(self, name: str) -> bool:
        return name in self.plan.tensors and self.plan.tensors[name].kind != "input"

    @cached_property
    def owner(self) -> Mapping[str, str]:
        """The op to which a report charges each tensor. A large graph's views are too many and too cheap to list."""
        graph, owner = self.graph, dict[str, str]()
        hides_views = len(graph.nodes) > SMALL_GRAPH_OPS
        for name, inputs, rule in graph.nodes.values():
            if not (hides_views and rule.is_view and graph.readers[name]):
                owner[name] = name
            elif inputs[0] in owner:
                owner[name] = owner[inputs[0]]
        for name in reversed(graph.types):
            if name not in owner and graph.readers[name]:
                owner[name] = owner[graph.readers[name][0][0]]
        return owner
