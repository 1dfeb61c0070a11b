"""Fills a short batch or sequence up to the planned shape, where the graph proves that this changes nothing.

The proof follows the filler through the graph. No op may carry it into a real position, and the only op that may sum
over it is a cross-entropy, whose labels there are its `ignore_index`.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from planner.errors import InvalidInputError
from planner.graph.typed import Node, TypedGraph
from planner.rules import OUTPUT
from planner.rules.rule import Window

Dims = frozenset[int]
_REARRANGING = ("identity", "cast", "detach", "reshape", "transpose")


def padded(graph: TypedGraph, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    short = {name: _short_dims(graph, name, tensor) for name, tensor in tensors.items()}
    lengths: dict[tuple[int, int], str] = {}
    for name, tensor in tensors.items():
        for dim, size in enumerate(graph.types[name].shape):
            other = lengths.setdefault((dim, size), name)
            if tensors[other].shape[dim] != tensor.shape[dim]:
                raise InvalidInputError(
                    f"Dim {dim} is {tensors[other].shape[dim]} long in {other} but {tensor.shape[dim]} in {name}, "
                    "and the plan has one length for both."
                )
    fillers = _label_fillers(graph, short)
    result = dict(tensors)
    for name, dims in short.items():
        for dim in dims:
            tensor = result[name]
            shape = [*tensor.shape[:dim], graph.types[name].shape[dim] - tensor.shape[dim], *tensor.shape[dim + 1 :]]
            # Real values repeated are valid indices, and keep the activations finite.
            filler = tensor.narrow(dim, tensor.shape[dim] - 1, 1).expand(shape)
            if name in fillers:
                filler = torch.full(shape, fillers[name], device=tensor.device)
            result[name] = torch.cat([tensor, filler], dim)
    return result


def _short_dims(graph: TypedGraph, name: str, tensor: Tensor) -> Dims:
    planned = graph.types[name].shape
    if tensor.ndim != len(planned) or any(
        not 0 < size <= most for size, most in zip(tensor.shape, planned, strict=True)
    ):
        raise InvalidInputError(
            f"{name} has the shape {list(tensor.shape)}, which cannot be padded to the plan's {list(planned)}."
        )
    return frozenset(dim for dim, size in enumerate(planned) if tensor.shape[dim] < size)


def _label_fillers(graph: TypedGraph, short: Mapping[str, Dims]) -> dict[str, int]:
    """For each input that holds labels, the value that its loss ignores."""
    filled, fillers = dict(short), {}
    for node in graph.nodes.values():
        rule = node.rule
        places = [(operand, dim) for operand, name in enumerate(node.inputs) for dim in filled.get(name, ())]
        factors = {rule.dims[operand][dim] for operand, dim in places}
        if not factors:
            continue
        has_labels = rule.op == "cross_entropy" and len(rule.operands) == 2 and not rule.operands[1].is_float
        if has_labels and factors <= rule.summed & {rule.dims[1][dim] for dim in filled.get(node.inputs[1], ())}:
            fillers[_labels_of(graph, node, filled)] = rule.attrs["ignore_index"]
            continue
        if rule.scores and rule.attrs["causal"] and rule.sizes[rule.scores.queries] == rule.sizes[rule.scores.keys]:
            factors = {rule.scores.queries if factor == rule.scores.keys else factor for factor in factors}
        if not all(_stays_apart(graph, node, factor) for factor in factors):
            raise _refusal(f"{node.name} ({rule.op}) would mix the filler with the real data")
        filled[node.name] = frozenset(dim for dim, factor in enumerate(rule.dims[OUTPUT]) if factor in factors)
    return fillers


def _stays_apart(graph: TypedGraph, node: Node, factor: str | None) -> bool:
    rule = node.rule
    if factor is None or factor not in rule.dims[OUTPUT] or factor in rule.summed | rule.stat:
        return False
    if rule.op == "slice":
        return bool(rule.attrs.get("step", 1) == 1)
    windows = [window for (operand, dim), window in rule.windows.items() if rule.dims[operand][dim] == factor]
    if rule.op == "pad":
        # At the end of a real sequence the short run would read the pad's value, which only labels' filler equals.
        return not windows or _is_only_labels(graph, node.name)
    return factor not in rule.whole and all(
        rule.op == "reshape" and window == Window(unit=window.unit) for window in windows
    )


def _labels_of(graph: TypedGraph, loss: Node, filled: Mapping[str, Dims]) -> str:
    """The input that the loss's labels are, shifted left at most."""
    name, shown = loss.inputs[1], 0
    while name in graph.nodes:
        rule, source = graph.nodes[name].rule, graph.nodes[name].inputs[0]
        if rule.op == "slice":
            is_filled = rule.attrs["axis"] in filled[name]
            shown += rule.operands[0].shape[rule.attrs["axis"]] - rule.attrs["stop"] if is_filled else 0
        elif rule.op == "pad" and rule.attrs["value"] == loss.rule.attrs["ignore_index"]:
            shown -= min(rule.attrs["padding"][dim][1] for dim in filled[name])
        elif rule.op not in _REARRANGING:
            raise _refusal(f"the labels of {loss.name} come from {name} ({rule.op}), not straight from an input")
        name = source
    if not _is_only_labels(graph, name):
        raise _refusal(f"{name} is used as labels and also as data, so it cannot hold `ignore_index`")
    if shown > 0:
        raise _refusal(f"{loss.name} leaves out the last labels, which would no longer be the last")
    return name


def _is_only_labels(graph: TypedGraph, name: str) -> bool:
    return name not in graph.outputs and all(
        _is_only_labels(graph, reader)
        if graph.nodes[reader].rule.op in (*_REARRANGING, "slice", "pad")
        else (graph.nodes[reader].rule.op, operand) == ("cross_entropy", 1)
        for reader, operand in graph.readers[name]
    )


def _refusal(cause: str) -> InvalidInputError:
    return InvalidInputError(
        f"Padding would change the result: {cause}. Drop the short batch (`drop_last=True`), pad it yourself "
        "with a mask that the model takes, or make a plan for its shape."
    )
