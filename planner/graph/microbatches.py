"""Cuts a step into micro-batches, where that leaves the loss and the gradients as they are.

That needs the batch to pass through every op unmixed until it is summed, and only linear ops after that. Sums of the
data alone, such as the count of labels that divides a loss, are instead computed once on the whole batch.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from planner.graph.dims import Dim, Dims
from planner.graph.schema import Input, Parameter
from planner.graph.simplify import Editor
from planner.graph.typed import Node, TypedGraph
from planner.rules import Rule, rule_for
from planner.rules.rule import Window
from planner.tensors import TensorType


def data_only(graph: TypedGraph) -> frozenset[str]:
    """Tensors that follow from the inputs and fixed buffers alone, cheaply, so that any stage can make its own."""
    found = {
        name
        for name, source in graph.sources.items()
        if not isinstance(source, Parameter)
        and name not in graph.updates
        and not getattr(source, "requires_grad", False)
    }
    for name, inputs, rule in graph.nodes.values():
        if found.issuperset(inputs) and not rule.random and not rule.scores:
            found.add(name)
    return frozenset(found)


@dataclass(frozen=True)
class Batching:
    graph: TypedGraph
    dims: Dims
    whole: frozenset[str] = frozenset()
    """Tensors that have the whole batch even under micro-batching."""
    allowed: bool = True

    @cached_property
    def summed(self) -> frozenset[str]:
        """Tensors of which each micro-batch gives a term."""
        return self._analysis[0]

    @property
    def obstacle(self) -> str | None:
        """Why micro-batches would change the result, if they would."""
        return self._analysis[1]

    def dim_of(self, name: str) -> int | None:
        return None if name in self.whole else self.dims.batch.of.get(name)

    def type_of(self, name: str, count: int) -> TensorType:
        """The type in one of `count` micro-batches."""
        return _divided(self.graph.types[name], self.dim_of(name), count)

    def rule_of(self, node: Node, count: int) -> Rule:
        if count == 1:
            return node.rule
        return _divided_rule(node.rule, tuple(map(self.dim_of, (*node.inputs, node.name))), count)

    @cached_property
    def _analysis(self) -> tuple[frozenset[str], str | None]:
        batch, summed = self.dims.batch, set[str]()
        if not self.allowed:
            return frozenset(), "a pin has irregular tiles"
        if not batch:
            return frozenset(), "the graph has no batch dim"
        if self.graph.updates:
            return frozenset(), f"the buffer {next(iter(self.graph.updates))} is updated from the whole batch"
        for node in self.graph.nodes.values():
            if node.name in self.whole:
                continue
            factors = batch.factors(node)
            terms = tuple(operand for operand, name in enumerate(node.inputs) if name in summed)
            if terms and (factors or terms not in node.rule.linear):
                return frozenset(), f"{node.name} is not linear in a sum over the batch"
            if not _is_separable(node, batch, factors):
                return frozenset(), f"{node.name} mixes the samples of a batch"
            if terms or factors & node.rule.summed:
                summed.add(node.name)
        loss = self.graph.outputs[0]
        if not self.graph.types[loss].shape and loss not in summed:
            return frozenset(), f"{loss} is not a sum over the batch"
        return frozenset(summed), None


def _divided(tensor: TensorType, dim: int | None, count: int) -> TensorType:
    if dim is None or count == 1:
        return tensor
    return TensorType((*tensor.shape[:dim], tensor.shape[dim] // count, *tensor.shape[dim + 1 :]), tensor.dtype)


@lru_cache(maxsize=65_536)
def _divided_rule(rule: Rule, dims: tuple[int | None, ...], count: int) -> Rule:
    *operands, result = (_divided(*pair, count) for pair in zip((*rule.operands, rule.result), dims, strict=True))
    return rule_for(
        rule.op, tuple(operands), {**rule.attrs, "shape": result.shape} if "shape" in rule.attrs else rule.attrs
    )


def _is_separable(node: Node, batch: Dim, factors: set[str]) -> bool:
    rule = node.rule
    if not factors:
        return not rule.random and not any(name in batch.of for name in (*node.inputs, node.name))
    if len(factors) > 1 or factors & (rule.stat | rule.whole) or rule.op in ("arange", "constant"):
        return False
    if any(
        name in batch.of and dims[batch.of[name]] is None for name, dims in zip(node.inputs, rule.dims, strict=False)
    ):
        return False
    windows = (window for (operand, dim), window in rule.windows.items() if rule.dims[operand][dim] in factors)
    return all(rule.op == "reshape" and window == Window(unit=window.unit) for window in windows)


def prepare_batching(graph: TypedGraph, allowed: bool) -> Batching:
    plain = Batching(graph, dims := Dims(graph), allowed=allowed)
    if not allowed or not dims.batch or graph.updates:
        return plain
    data = data_only(graph)
    sums = [node.name for node in graph.nodes.values() if node.name in data and _reduces(node, dims.batch)]
    if not sums or graph.outputs[0] in data:
        return plain
    editor, copies = Editor(graph), {name: name for name in sums}
    needed = graph.ancestors(sums) & dims.batch.of.keys()
    for name, source in graph.sources.items():
        if name in needed and isinstance(source, Input):
            copies[name] = editor.declare(editor.fresh(f"{name}.whole"), source)
    for node in graph.nodes.values():
        on_whole = node._replace(inputs=tuple(copies.get(name, name) for name in node.inputs))
        if node.name in needed:
            copies[node.name] = editor.keep(on_whole._replace(name=editor.fresh(f"{node.name}.whole")))
        editor.keep(on_whole if node.name in sums else node)
    changed = editor.finish()
    batching = Batching(changed, Dims(changed), frozenset(copies.values()))
    return plain if batching.obstacle else batching


def _reduces(node: Node, batch: Dim) -> bool:
    return node.name not in batch.of and any(name in batch.of for name in node.inputs)
