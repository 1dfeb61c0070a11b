"""Rewrites that leave results as they are, and make the graph cheaper or easier to split."""

import math
import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

from planner.graph.schema import Buffer, Input, Parameter
from planner.graph.typed import Node, TypedGraph
from planner.rules import rule_for
from planner.tensors import TensorType

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_Replacement = tuple[str, tuple[str, ...], dict[str, Any]]
"""An op, its inputs and its attrs."""


class Editor:
    """Builds a changed copy of a graph, op by op."""

    def __init__(self, graph: TypedGraph) -> None:
        self.graph = graph
        self.sources = dict(graph.sources)
        self.nodes: dict[str, Node] = {}
        self.types = dict(graph.types)

    def fresh(self, name: str) -> str:
        while name in self.types:
            name += "'"
        return name

    def declare(self, name: str, source: Input | Parameter | Buffer) -> str:
        self.sources[name], self.types[name] = source, source.type
        return name

    def add(self, name: str, op: str, inputs: tuple[str, ...], attrs: Mapping[str, Any]) -> str:
        return self.keep(Node(name, inputs, rule_for(op, tuple(self.types[each] for each in inputs), attrs)))

    def keep(self, node: Node) -> str:
        self.nodes[node.name], self.types[node.name] = node, node.rule.result
        return node.name

    def finish(self) -> TypedGraph:
        """Without dead code."""
        graph = TypedGraph(self.sources, self.nodes, self.graph.outputs)
        live = graph.ancestors([*graph.outputs, *graph.updates, *graph.updates.values()])
        sources = {name: source for name, source in self.sources.items() if name in live}
        return TypedGraph(sources, {name: node for name, node in self.nodes.items() if name in live}, graph.outputs)


def simplify(graph: TypedGraph, pinned: Container[str]) -> TypedGraph:
    editor = Editor(graph)
    for node in graph.nodes.values():
        if node.rule.op == "cross_entropy" and node.rule.attrs["reduction"] == "mean" and len(node.inputs) == 2:
            editor.add(node.name, "cross_entropy", (*node.inputs, _label_count(editor, node)), node.rule.attrs)
        elif node.name in pinned:
            editor.keep(node)
        elif _hold_reshaped(editor, node, pinned):
            editor.add(node.name, "identity", node.inputs, {})
        elif replacement := _folded(editor, node, pinned):
            editor.add(node.name, *replacement)
        else:
            editor.keep(node)
    return _with_chains_together(editor.finish())


def _with_chains_together(graph: TypedGraph) -> TypedGraph:
    """Moves a pointwise op down to its only reader if that is pointwise too, so that they can fuse.

    An `add` stays, as it frees its inputs and may end a block.
    """
    chains: dict[str, list[Node]] = {}
    order: list[Node] = []
    for node in graph.nodes.values():
        waiting = [chains.pop(name) for name in node.inputs if name in chains]
        chain = waiting[0] if waiting else []
        chain += [*(each for other in waiting[1:] for each in other), node]
        readers = {reader for reader, _ in graph.readers[node.name]}
        rules = [node.rule, *(graph.nodes[reader].rule for reader in readers)]
        if (
            len(rules) == 2
            and all(rule.family == "pointwise" and rule.result == node.rule.result for rule in rules)
            and node.rule.op != "add"
        ):
            chains[node.name] = chain
        else:
            order += chain
    return TypedGraph(graph.sources, {node.name: node for node in order}, graph.outputs)


def _label_count(editor: Editor, loss: Node) -> str:
    """The divisor of a mean loss, as an op of its own so that it counts over all devices and micro-batches."""
    name, (logits, labels) = editor.fresh(f"{loss.name}.count"), loss.rule.operands
    if labels.is_float:
        rows = math.prod(size for dim, size in enumerate(logits.shape) if dim != loss.rule.attrs["axis"])
        return editor.add(name, "full", (), {"shape": [], "value": rows, "dtype": "int64"})
    ignored = {"scalar": loss.rule.attrs["ignore_index"]}
    counted = editor.add(editor.fresh(f"{loss.name}.counted"), "ne", loss.inputs[1:], ignored)
    return editor.add(name, "sum", (counted,), {})


def _hold_reshaped(editor: Editor, node: Node, pinned: Container[str]) -> bool:
    """A parameter that is only ever reshaped is held in the new shape, where a fused projection can be cut by heads."""
    if node.rule.op != "reshape" or not isinstance(source := editor.sources.get(name := node.inputs[0]), Parameter):
        return False
    if name in pinned or name in editor.graph.outputs or len(editor.graph.readers[name]) > 1:
        return False
    if [size for size in source.shape if size != 1] == [size for size in node.rule.result.shape if size != 1]:
        return False
    editor.declare(name, source.model_copy(update={"shape": node.rule.result.shape}))
    return True


def _folded(editor: Editor, node: Node, pinned: Container[str]) -> _Replacement | None:
    """Folds uniform constants into their readers, and turns arithmetic that changes nothing into a view."""
    op, result = node.rule.op, node.rule.result
    if op not in (*_NEUTRAL, "reshape", "transpose", "expand", "slice", "identity", "cast"):
        return None
    values = [_uniform(editor, name, result) if name not in pinned else None for name in node.inputs]
    if op in _NEUTRAL:
        return _folded_arithmetic(editor, node, values)
    if values[0] is not None:
        return _full(result, values[0])
    return ("identity", node.inputs, {}) if op == "cast" and node.rule.operands[0] == result else None


def _folded_arithmetic(editor: Editor, node: Node, values: list[Any]) -> _Replacement | None:
    """`values` has, for each input, the number that fills it or None."""
    op, attrs, result = node.rule.op, node.rule.attrs, node.rule.result
    inputs, reverse = node.inputs, attrs["reverse"]
    if len(inputs) == 1:
        values = [*values, attrs["scalar"]]
    elif values[1] is None:
        inputs, values, reverse = inputs[::-1], values[::-1], not reverse
    if values[1] is None or not result.is_float:
        return None
    if values[0] is not None and op in _ARITHMETIC and result.item_bytes >= 4:
        value = _ARITHMETIC[op](*(values[::-1] if reverse else values))
        return _full(result, value) if abs(value) < 1e38 else None
    if editor.types[inputs[0]] != result:
        return None
    if values[1] == _NEUTRAL[op] and (not reverse or op in ("add", "mul")):
        return "identity", inputs[:1], {}
    # A 16-bit constant is rounded before use, and a scalar attr is not.
    return (op, inputs[:1], {"scalar": values[1], "reverse": reverse}) if result.item_bytes >= 4 else None


def _full(result: TensorType, value: Any) -> _Replacement:
    return "full", (), {**result._asdict(), "value": value}


def _uniform(editor: Editor, name: str, result: TensorType) -> Any:
    """The one value of a `full` of the result's dtype, else None."""
    node = editor.nodes.get(name)
    if node and node.rule.op == "full" and node.rule.result.dtype == result.dtype:
        return node.rule.attrs["value"]
    return None
