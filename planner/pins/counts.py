"""MindSpore's cut counts, such as `[[2, 4], [4, 8]]` for a matmul."""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

from planner.errors import StrategyError
from planner.graph.typed import Node
from planner.layouts.layout import WHOLE, Cut, Layout
from planner.layouts.mesh import Mesh
from planner.pins.ops import cut_differently, is_grouped
from planner.rules import OUTPUT, Rule
from planner.strategy import Strategy, place

Counts = Sequence[int]


def check_counts(name: str, counts: Counts, rank: int) -> None:
    if len(counts) != rank:
        raise StrategyError(
            f"{name} has {rank} dims, but its cut counts {list(counts)[:20]} have {len(counts)}. Give one for each dim."
        )
    if any(count < 1 for count in counts):
        raise StrategyError(
            f"the cut counts {list(counts)} of {name} must be at least 1. An uncut dim has the count 1."
        )


def counted_mesh(counts: Counts, devices: int) -> Mesh:
    """MindSpore's device matrix. Devices left over repeat the calculation, on the fastest axis."""
    needed = math.prod(counts)
    if devices % needed:
        problem = "but there are" if needed > devices else "which does not divide"
        raise StrategyError(
            f"the cuts need {needed} devices, {problem} {devices}. Use counts whose product divides {devices}."
        )
    return Mesh((*counts, devices // needed))


def layouts_from_counts(node: Node, counts: Sequence[Counts], devices: int) -> list[Layout]:
    """The layouts that MindSpore's cut counts give an op's inputs."""
    rule = node.rule
    for name, ways, tensor in zip(node.inputs, counts, rule.operands, strict=True):
        check_counts(name, ways, tensor.rank)
    # In the device matrix, the dims that inputs broadcast over come first, in the result's order.
    leading = rule.dims[OUTPUT] if rule.family == "pointwise" else rule.dims[OUTPUT][:-2] if rule.op == "matmul" else ()
    cut: dict[object, int] = dict.fromkeys(leading, 1)
    first: dict[object, int] = {}
    keys = []
    for operand, ways in enumerate(counts):
        keys.append([_axis_key(rule, operand, dim, counts, cut) for dim in range(len(ways))])
        for key, count in zip(keys[-1], ways, strict=True):
            if first.setdefault(key, operand) != operand and cut[key] != count:
                raise StrategyError(_disagreement(node, counts, key, first[key], operand))
            cut[key] = count
    cut = _with_major_parts(cut)
    mesh, axes = counted_mesh(list(cut.values()), devices), list(cut)

    def axes_of(key: object) -> tuple[int, ...]:
        return tuple(axes.index(part) for part in (_Major(key), key) if part in cut)

    return [Layout(mesh, tuple(Cut(axes_of(key)) for key in operand_keys)) for operand_keys in keys]


class _Major(NamedTuple):
    """The outer part of a factor's axis. It cuts the groups, such as key heads, where they are fewer than the tiles."""

    factor: object


def _with_major_parts(cut: dict[object, int]) -> dict[object, int]:
    ordered: dict[object, int] = {}
    for key, count in cut.items():
        factor = key.factor if isinstance(key, _Major) else key
        if _Major(factor) in cut:
            ordered |= {_Major(factor): cut[_Major(factor)], factor: cut[factor] // cut[_Major(factor)]}
        else:
            ordered[key] = count
    return ordered


def _axis_key(rule: Rule, operand: int, dim: int, counts: Sequence[Counts], cut: dict[object, int]) -> object:
    """Dims with one key share an axis of the device matrix."""
    factor, count = rule.dims[operand][dim], counts[operand][dim]
    if rule.scores and factor == rule.scores.keys and count == cut.get(rule.scores.queries):
        return rule.scores.queries
    if rule.dispatch and factor == rule.dispatch[0]:
        finer = (_Major(token) for token in rule.dispatch[1] if count > 1 and cut.get(token, 1) % count == 0)
        return next((token for token in rule.dispatch[1] if cut.get(token) == count), next(finer, factor))
    if is_grouped(rule, operand, dim) and count != (members := _count_of(rule, counts, factor)):
        if count == 1:
            return (operand, dim)
        # MindSpore ties a convolution's channels to the weight's input features, whatever the groups.
        if rule.op == "conv" and count == _count_of(rule, counts, "I"):
            return "I"
        if members % count == 0:
            return _Major(factor)
    return (operand, dim) if factor is None else factor


def _count_of(rule: Rule, counts: Sequence[Counts], factor: str | None) -> int:
    """In the first input that shows the factor directly."""
    return next(
        counts[operand][dim]
        for operand, dims in enumerate(rule.dims[:OUTPUT])
        for dim, name in enumerate(dims)
        if name == factor and (operand, dim) not in rule.windows
    )


def _disagreement(node: Node, counts: Sequence[Counts], key: object, first: int, second: int) -> str:
    dims, factor = node.rule.dims, key.factor if isinstance(key, _Major) else key
    if not isinstance(factor, str) or factor not in dims[first] or factor not in dims[second]:
        return f"{node.inputs[first]} and {node.inputs[second]} cut a dim that they share in different ways."
    ways = [counts[operand][dims[operand].index(factor)] for operand in (first, second)]

    def mended(count: int) -> str:
        pairs = (zip(dims[operand], given, strict=True) for operand, given in enumerate(counts))
        return json.dumps([[count if name == factor else old for name, old in pair] for pair in pairs]).replace(" ", "")

    return f"{cut_differently(node, factor, (first, second), ways)} Use {mended(ways[0])} or {mended(ways[1])}."


def result_from_counts(node: Node, strategy: Strategy | None, counts: Counts, devices: int) -> Layout:
    """MindSpore's `out_strategy`: a partial result is all-reduced, or reduce-scattered along one dim."""
    check_counts(node.name, counts, node.rule.result.rank)
    if strategy is not None:
        made = place(node.rule, strategy).outer[OUTPUT]
        for scattered in (None, *range(len(counts))):
            cuts = tuple(Cut(cut.axes + made.partial * (dim == scattered)) for dim, cut in enumerate(made.cuts))
            if (layout := Layout(made.mesh, cuts)).counts == tuple(counts):
                return layout
    return Layout(
        counted_mesh(counts, devices), tuple(Cut((dim,)) if count > 1 else WHOLE for dim, count in enumerate(counts))
    )
