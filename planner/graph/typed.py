"""A checked graph: ops in an order that can run, each with its rule, and every tensor with its type."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from planner.errors import InvalidInputError, suggestion
from planner.graph.schema import Buffer, Graph, Input, Op, Parameter
from planner.rules import Rule, rule_for
from planner.tensors import MAX_ELEMENTS, MAX_RANK, TensorType


class Node(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    rule: Rule


@dataclass(frozen=True, eq=False)
class TypedGraph:
    sources: Mapping[str, Input | Parameter | Buffer]
    nodes: Mapping[str, Node]
    """In an order that can run."""
    outputs: tuple[str, ...]

    @cached_property
    def types(self) -> dict[str, TensorType]:
        sources = {name: source.type for name, source in self.sources.items()}
        return sources | {name: node.rule.result for name, node in self.nodes.items()}

    @cached_property
    def readers(self) -> dict[str, list[tuple[str, int]]]:
        """For each tensor, the ops that read it, each with the operand's position."""
        readers: dict[str, list[tuple[str, int]]] = {name: [] for name in self.types}
        for node in self.nodes.values():
            for operand, name in enumerate(node.inputs):
                readers[name].append((node.name, operand))
        return readers

    @cached_property
    def updates(self) -> dict[str, str]:
        """For each buffer that changes, the tensor that replaces it."""
        buffers = (source for source in self.sources.values() if isinstance(source, Buffer))
        return {buffer.name: buffer.update for buffer in buffers if buffer.update}

    @cached_property
    def differentiated(self) -> frozenset[str]:
        """The tensors that get a gradient from the first output."""
        varying = {
            name
            for name, source in self.sources.items()
            if not isinstance(source, Buffer) and source.requires_grad and source.type.is_float
        }
        for node in self.nodes.values():
            if any(node.inputs[operand] in varying for operand in node.rule.saves):
                varying.add(node.name)
        reached = {self.outputs[0]} & varying
        for node in reversed(list(self.nodes.values())):
            if node.name in reached:
                reached.update(varying.intersection(node.inputs[operand] for operand in node.rule.saves))
        return frozenset(reached)

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """The given tensors and all that they are computed from."""
        found = set(names)
        for node in reversed(list(self.nodes.values())):
            if node.name in found:
                found.update(node.inputs)
        return found


def infer_types(graph: Graph) -> TypedGraph:
    """Checks a graph and infers the type of every result."""
    _check_names(graph)
    types = {source.name: source.type for source in graph.sources}
    for name, tensor in types.items():
        _check_size(name, tensor)
    nodes = {}
    for op in _running_order(graph):
        try:
            rule = rule_for(op.op, tuple(types[name] for name in op.inputs), op.attrs)
        except InvalidInputError as error:
            operands = ", ".join(f"{name}: {types[name]}" for name in op.inputs[:8])
            raise InvalidInputError(f"{op.name} = {op.op}({operands}): {error}") from None
        _check_size(op.name, rule.result)
        nodes[op.name] = Node(op.name, op.inputs, rule)
        types[op.name] = rule.result
    for buffer in graph.buffers:
        if buffer.update and types[buffer.update] != buffer.type:
            raise InvalidInputError(
                f"{buffer.name} is {buffer.type}, but its update {buffer.update} is {types[buffer.update]}."
            )
    return TypedGraph({source.name: source for source in graph.sources}, nodes, graph.outputs)


def _check_size(name: str, tensor: TensorType) -> None:
    if tensor.rank > MAX_RANK or math.prod(tensor.shape) > MAX_ELEMENTS:
        raise InvalidInputError(f"{name} is {tensor}; the limits are {MAX_RANK} dims and 2^56 elements.")


def _check_names(graph: Graph) -> None:
    names = Counter([source.name for source in graph.sources] + [op.name for op in graph.ops])
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InvalidInputError(f"The name {repeated[0]!r} is used twice. Give each tensor and op its own.")
    uses = [(op.name, op.inputs) for op in graph.ops]
    uses += [
        ("outputs", graph.outputs),
        *((buffer.name, (buffer.update,)) for buffer in graph.buffers if buffer.update),
    ]
    for user, used in uses:
        for name in used:
            if name not in names:
                raise InvalidInputError(f"{user}: there is no tensor or op named {name!r}.{suggestion(name, names)}")


def _running_order(graph: Graph) -> list[Op]:
    """The given order, except that an op listed after its reader moves up."""
    waiting = {op.name: op for op in graph.ops}
    order: list[Op] = []
    for root in graph.ops:
        path = {root.name: root} if root.name in waiting else {}
        while path:
            op = next(reversed(path.values()))
            needed = next((name for name in op.inputs if name in waiting), None)
            if needed is None:
                order.append(waiting.pop(path.popitem()[0]))
            elif needed in path:
                raise InvalidInputError(f"{op.name} reads {needed}, which depends on it. A graph may have no cycle.")
            else:
                path[needed] = waiting[needed]
    return order
