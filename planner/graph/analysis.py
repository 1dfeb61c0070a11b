"""What the search and lowering need to know about a graph, whatever the mesh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from planner.errors import InvalidInputError
from planner.graph.folding import Folding, fold
from planner.graph.microbatches import Batching, data_only, prepare_batching
from planner.graph.precision import in_precision
from planner.graph.schema import Input
from planner.graph.simplify import simplify
from planner.graph.typed import Node, TypedGraph
from planner.pins.resolve import Pins
from planner.request import Training
from planner.rules import OUTPUT

Reader = tuple[str, int]
"""An op and the position of one of its operands."""


class Flow(NamedTuple):
    """Tensors that are alike in who makes and reads them, once ops stand for their templates."""

    tensors: list[str]
    producer: str | None
    """None for inputs, parameters and buffers."""
    readers: Sequence[Reader]


@dataclass(frozen=True, eq=False)
class Analysis:
    batching: Batching
    pins: Pins
    is_training: bool
    training: Training

    @property
    def graph(self) -> TypedGraph:
        return self.batching.graph

    @cached_property
    def differentiated(self) -> frozenset[str]:
        return self.graph.differentiated if self.is_training else frozenset()

    @cached_property
    def data(self) -> frozenset[str]:
        return data_only(self.graph)

    @cached_property
    def wanted(self) -> Mapping[str, tuple[bool, ...]]:
        """For each op, which of its inputs get a gradient from it."""
        varying = self.differentiated
        return {
            op: tuple(
                op in varying and operand in rule.saves and name in varying for operand, name in enumerate(inputs)
            )
            for op, inputs, rule in self.graph.nodes.values()
        }

    def saved_operands(self, node: Node) -> list[int]:
        wanted = self.wanted[node.name]
        return sorted({read for operand, reads in node.rule.saves.items() if wanted[operand] for read in reads})

    def runs_once(self, name: str) -> bool:
        """Whether a tensor is the same for all micro-batches and depends on no weight."""
        return name in self.data and self.batching.dim_of(name) is None and name not in self.batching.summed

    @cached_property
    def folding(self) -> Folding:
        graph, pins, batching = self.graph, self.pins, self.batching
        traits = {
            name: (
                pins.ops.get(name),
                self.wanted[name],
                name in self.data,
                name in batching.whole,
                batching.dim_of(name),
            )
            for name in graph.nodes
        }
        return fold(graph, traits, self.data)

    @cached_property
    def copies(self) -> Mapping[str, list[str]]:
        """For each template, the ops that take its strategy."""
        found: dict[str, list[str]] = {}
        for name, template in self.folding.template.items():
            found.setdefault(template, []).append(name)
        return found

    @cached_property
    def flows(self) -> Sequence[Flow]:
        graph, template, leaving = self.graph, self.folding.template, set(self.graph.outputs)
        found: dict[tuple[object, ...], Flow] = {}
        for name, readers in graph.readers.items():
            folded = tuple(dict.fromkeys((template[op], operand) for op, operand in readers))
            source = graph.sources.get(name)
            alone = name if name in leaving or not readers else None
            key = (
                template.get(name),
                type(source),
                folded,
                self.pins.tensors.get(name),
                name in self.differentiated,
                alone,
            )
            found.setdefault(key, Flow([], template.get(name), folded)).tensors.append(name)
        return list(found.values())

    @cached_property
    def flow_of(self) -> Mapping[str, int]:
        return {name: number for number, flow in enumerate(self.flows) for name in flow.tensors}

    @cached_property
    def tables(self) -> frozenset[str]:
        """Masks and position tables that several blocks read, and what they are made from."""
        block, readers = self.folding.block, self.graph.readers
        shared = (name for name in self.data if len({block[op] for op, _ in readers[name] if op in block}) > 1)
        return frozenset(self.graph.ancestors(shared))

    @cached_property
    def roots(self) -> Mapping[str, str]:
        """For each tensor, the one whose storage it shows whole."""
        found = {name: name for name in self.graph.types}
        for name, inputs, rule in self.graph.nodes.values():
            if rule.is_view and (rule.op != "slice" or self.is_weight(found[inputs[0]])):
                found[name] = found[inputs[0]]
        return found

    def is_weight(self, name: str) -> bool:
        return name in self.graph.sources and not isinstance(self.graph.sources[name], Input)

    @cached_property
    def saved(self) -> Mapping[str, Reader]:
        """For each root that the backward pass reads, the first op that reads it, or failing that its maker."""
        found: dict[str, Reader] = {}
        for node in self.graph.nodes.values():
            for operand in self.saved_operands(node):
                root = self.roots[node.name if operand == OUTPUT else node.inputs[operand]]
                if root not in found or found[root][1] == OUTPUT:
                    found[root] = (node.name, operand)
        return found

    @cached_property
    def anchors(self) -> frozenset[str]:
        """Tensors from which recomputation starts: they are given, or pass from one segment to another."""
        segment, graph = self.folding.segment, self.graph
        crossing = (
            name for node in graph.nodes.values() for name in node.inputs if segment.get(name) != segment[node.name]
        )
        return frozenset(self.roots[name] for name in (*crossing, *graph.outputs, *self.data))

    def chain(self, name: str) -> list[str]:
        """The ops that make a tensor again, starting from anchors and from tensors that the backward needs anyway."""
        ops, pending = {name: None}, [name]
        while pending:
            for each in self.graph.nodes[pending.pop()].inputs:
                root = self.roots[each]
                if each not in ops and root not in self.anchors and root not in self.saved:
                    ops[each] = None
                    pending.append(each)
        return list(ops)


def analyse(graph: TypedGraph, pins: Pins, mode: Literal["train", "infer"], training: Training) -> Analysis:
    loss = graph.outputs[0]
    if mode == "train" and (graph.types[loss].bytes != graph.types[loss].item_bytes or not graph.types[loss].is_float):
        raise InvalidInputError(
            f"In `train` mode the first output must be a scalar loss, but {loss} is {graph.types[loss]}. "
            "Add a loss, or set `mode` to `infer`."
        )
    graph = simplify(graph, pins)
    if training.precision != "graph":
        graph = in_precision(graph, training.precision)
    # Irregular tiles are given for the whole batch.
    cuts = [cut for layout in pins.tensors.values() for cut in layout.cuts]
    cuts += [cut for strategy in pins.ops.values() for _, cut in strategy.cuts]
    regular = all(cut.is_plain for cut in cuts) and not any(strategy.given for strategy in pins.ops.values())
    return Analysis(prepare_batching(graph, regular), pins, mode == "train", training)
