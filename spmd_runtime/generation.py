"""Makes up tensors for a graph, at scales that keep activations near 1 and with indices that are in range."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from planner.graph.schema import Graph, Input, Source
from planner.graph.typed import Node, TypedGraph, infer_types
from spmd_runtime.kernels.draws import seed_from
from spmd_runtime.tiles import DTYPES

_KEEPS_VALUES = ("identity", "detach", "cast", "repeat_elements")
_NEEDS_POSITIVE = ("log", "log1p", "sqrt", "rsqrt", "reciprocal")
_NORMS = ("layer_norm", "rms_norm", "batch_norm")
_MAX_READERS = 256
"""Enough to see how a tensor is used, however large the graph."""


def generate_tensors(graph: Graph, seed: int = 0, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """All inputs, parameters and buffers, or the named ones. Each depends only on the seed, its name and its use."""
    typed = infer_types(graph)
    return {name: generate_tensor(typed, name, seed) for name in (typed.sources if names is None else names)}


def generate_tensor(graph: TypedGraph, name: str, seed: int) -> Tensor:
    source, generator = graph.sources[name], torch.Generator().manual_seed(seed_from(seed, name))
    if source.type.is_float:
        return _floats(graph, source, generator).to(DTYPES[source.dtype])
    limit = min((size for use in _uses(graph, name) if (size := _index_limit(*use)) is not None), default=None)
    if limit is not None and source.dtype != "bool":
        limit = min(limit, torch.iinfo(DTYPES[source.dtype]).max)
        return torch.randint(max(limit, 1), source.shape, generator=generator).to(DTYPES[source.dtype])
    # Probably a mask. Mostly ones, and always at the start of a row, so that every query sees a key.
    mask = torch.rand(source.shape, generator=generator) < 0.8
    if mask.dim():
        mask[..., :1] = True
    return mask.to(DTYPES[source.dtype])


def _uses(graph: TypedGraph, name: str, shifts: bool = False) -> Iterator[tuple[Node, int]]:
    """The ops that read a tensor's values, perhaps rearranged or (with `shifts`) added to, and as which operand."""
    pending, seen = [name], {name}
    while pending and len(seen) < _MAX_READERS:
        for reader, operand in graph.readers[pending.pop()]:
            node = graph.nodes[reader]
            selects = (node.rule.op, operand) in (("where", 1), ("where", 2), ("gather", 0))
            if (
                node.rule.family == "view"
                or node.rule.op in _KEEPS_VALUES
                or selects
                or (shifts and node.rule.op == "add")
            ):
                pending += [] if reader in seen else [reader]
                seen.add(reader)
            else:
                yield node, operand
            if selects:
                yield node, operand


def _index_limit(node: Node, operand: int) -> int | None:
    rule = node.rule
    if operand == 1 and rule.op == "cross_entropy":
        return int(rule.operands[0].shape[rule.attrs["axis"]])
    return rule.sizes.get("expert" if rule.op == "moe" else "entry") if operand == 1 else None


def _floats(graph: TypedGraph, source: Source, generator: torch.Generator) -> Tensor:
    values, uses = torch.randn(source.shape, generator=generator), list(_uses(graph, source.name))
    for node, operand in _uses(graph, source.name, shifts=True):
        op = node.rule.op
        if op in _NEEDS_POSITIVE or (op, operand) == ("div", 1) or (op == "pow" and not _is_whole_power(node)):
            return values.uniform_(0.5, 1.5, generator=generator)
    for node, operand in uses:
        if (node.rule.op, operand) == ("cross_entropy", 1):
            return values.softmax(node.rule.attrs["axis"] if node.inputs[1] == source.name else -1)
    if isinstance(source, Input):
        return values
    if terms := max((_terms_summed(node, operand) for node, operand in uses), default=0):
        return values.div_(math.sqrt(terms))
    if any(node.rule.op == "mul" or (node.rule.op in _NORMS and operand == 1) for node, operand in uses):
        return values.mul_(0.1).add_(1)
    return values.mul_(0.1)


def _is_whole_power(node: Node) -> bool:
    exponent = node.rule.attrs["scalar"]
    return exponent is not None and exponent >= 0 and float(exponent).is_integer()


def _terms_summed(node: Node, operand: int) -> int:
    """The fan-in of a weight in a matrix product, or 0."""
    rule = node.rule
    if rule.op == "moe":
        return rule.operands[operand].shape[-1] if operand > 2 else 0
    return max((math.prod(rule.sizes[factor] for factor in product.inner) for product in rule.products), default=0)
