"""Reads a plan's program back into a graph of ops, each with its strategy."""

import math
from collections.abc import Hashable, Mapping
from functools import cached_property

from planner.errors import InvalidInputError
from planner.graph.folding import SMALL_GRAPH_OPS
from planner.graph.typed import Node, TypedGraph
from planner.layouts.layout import Layout
from planner.plan import Plan
from planner.program import Compute, Gradient
from planner.reports.names import stem
from planner.reports.splits import NamedDims, Split, strategy_of
from planner.strategy import Strategy

MAX_PASSES = 1_000_000
"""Stages times micro-batches."""


def check_consistent(plan: Plan) -> None:
    """The id vouches for the program, but not for the parts that describe it."""
    program = plan.program
    ops = {step.op for stage in program.stages for step in stage.forward if isinstance(step, Compute)}
    printed = [each.layout for each in plan.tensors.values()]
    printed += [each for op in plan.ops.values() for each in (*op.inputs, op.output)]
    holds = {
        "`ops` does not list the program's ops": ops == plan.ops.keys(),
        "`tensors` lacks a weight": all(port.name in plan.tensors for port in (*program.parameters, *program.buffers)),
        "`tensors` lists one that the graph lacks": plan.tensors.keys() <= {each.name for each in plan.graph.sources},
        "a layout's number is out of range": all(0 <= each.layout < len(program.layouts) for each in printed),
        "the program is for another number of devices": program.world_size == plan.cluster.device_count
        and math.prod(plan.parallelism.mesh) == program.devices
        and all(layout.mesh.size == program.devices for layout in program.layouts),
        "its stages do not divide among its ranks": program.stages and not len(program.stages) % program.pipeline_ranks,
        f"it has more than {MAX_PASSES:,} passes": len(program.stages) * program.micro_batches <= MAX_PASSES,
    }
    if faults := [fault for fault, is_sound in holds.items() if not is_sound]:
        raise InvalidInputError(f"The plan was edited or damaged: {faults[0]}. Plan again.")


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
