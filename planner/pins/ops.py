"""Turns the pinned inputs of an op into a strategy, or says why they contradict each other."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from planner.errors import StrategyError
from planner.graph.typed import Node
from planner.layouts.layout import WHOLE, Cut, Layout
from planner.layouts.mesh import Ints, Mesh
from planner.pins.hlo import ordered_mesh
from planner.rules import OUTPUT, Rule
from planner.strategy import REPEAT, Role, Strategy, place

Counts = Sequence[int]


def check_counts(name: str, counts: Counts, rank: int) -> None:
    if len(counts) != rank:
        raise StrategyError(f"{name} has {rank} dims, but its cut counts {list(counts)[:20]} have {len(counts)}.")
    if any(count < 1 for count in counts):
        raise StrategyError(f"the cut counts {list(counts)} of {name} must be at least 1.")


def counted_mesh(counts: Counts, devices: int) -> Mesh:
    """MindSpore's device matrix. Devices left over repeat the calculation, on the fastest axis."""
    needed = math.prod(counts)
    if devices % needed:
        problem = "but there are" if needed > devices else "which does not divide"
        raise StrategyError(f"the cuts need {needed} devices, {problem} {devices}.")
    return Mesh((*counts, devices // needed))


def layouts_from_counts(node: Node, counts: Sequence[Counts], devices: int) -> list[Layout]:
    """The layouts that MindSpore's cut counts give an op's inputs."""
    rule = node.rule
    cut: dict[object, int] = dict.fromkeys(rule.dims[OUTPUT], 1) if rule.family == "pointwise" else {}
    first: dict[object, int] = {}
    keys = []
    for operand, ways in enumerate(counts):
        check_counts(node.inputs[operand], ways, rule.operands[operand].rank)
        keys.append([_axis_key(rule, operand, dim, ways, cut) for dim in range(len(ways))])
        for key, count in zip(keys[-1], ways, strict=True):
            if first.setdefault(key, operand) != operand and cut[key] != count:
                raise StrategyError(_disagreement(node, counts, str(key), first[key], operand))
            cut[key] = count
    mesh, axes = counted_mesh(list(cut.values()), devices), list(cut)
    return [Layout(mesh, tuple(Cut((axes.index(key),)) for key in operand_keys)) for operand_keys in keys]


def _axis_key(rule: Rule, operand: int, dim: int, ways: Counts, cut: dict[object, int]) -> object:
    """Dims with one key share an axis of the device matrix."""
    factor = rule.dims[operand][dim]
    if rule.scores and factor == rule.scores.keys and ways[dim] == cut.get(rule.scores.queries):
        return rule.scores.queries
    if rule.dispatch and factor == rule.dispatch[0]:
        return next((token for token in rule.dispatch[1] if cut.get(token) == ways[dim]), factor)
    if factor is None or (rule.scores and (operand, dim) in rule.windows and ways[dim] == 1):
        return (operand, dim)
    return factor


def _disagreement(node: Node, counts: Sequence[Counts], factor: str, first: int, second: int) -> str:
    dims = node.rule.dims
    ways = [counts[operand][dims[operand].index(factor)] for operand in (first, second)]

    def mended(count: int) -> str:
        pairs = (zip(dims[operand], given, strict=True) for operand, given in enumerate(counts))
        return json.dumps([[count if name == factor else old for name, old in pair] for pair in pairs]).replace(" ", "")

    what = "the contracted dim" if factor in node.rule.summed and node.rule.products else "a shared dim"
    return (
        f"{what} is cut {ways[0]} ways in {node.inputs[first]} but {ways[1]} ways in {node.inputs[second]}. "
        f"Use {mended(ways[0])} or {mended(ways[1])}."
    )


def strategy_from_layouts(node: Node, layouts: Sequence[Layout], devices: int) -> Strategy:
    """A cut that the kernel cannot use, as along a scan, is honoured: the op gathers that input itself."""
    rule = node.rule
    positions, tiles = _positions(node, layouts)
    roles = list(positions)
    sizes = [int(position.max()) + 1 for position in positions.values()]
    cell = np.zeros(devices, np.int64)
    for position, size in zip(positions.values(), sizes, strict=True):
        cell = cell * size + position
    if devices % math.prod(sizes) or (np.bincount(cell, minlength=1) != devices // math.prod(sizes)).any():
        raise StrategyError(
            "no device holds some of the pairs of tiles that the result needs, since the inputs cut different dims "
            "over the same devices. Cut them along different mesh axes."
        )
    mesh = ordered_mesh((*sizes, devices // math.prod(sizes)), tuple(np.argsort(cell, kind="stable").tolist()))
    mesh, parts = mesh.in_natural_order() or (mesh, tuple((axis,) for axis in range(len(mesh.shape))))
    by_axis = {axis: role for role, axes in zip([*roles, REPEAT], parts, strict=True) for axis in axes}
    cuts = tuple(
        (factor, Cut(axes, tiles.get(factor)))
        for role, axes in zip(roles, parts, strict=False)
        for factor in role.split
    )
    strategy = Strategy(mesh, tuple(by_axis[axis] for axis in range(len(mesh.shape))), cuts)
    pairs = enumerate(zip(layouts, place(rule, strategy).outer, strict=False))
    given = tuple((operand, pinned) for operand, (pinned, derived) in pairs if not _same_tiles(pinned, derived))
    return replace(strategy, given=tuple((operand, layout.canonical()) for operand, layout in given))


def _same_tiles(first: Layout, second: Layout) -> bool:
    pairs = zip((*first.cuts, Cut(first.partial)), (*second.cuts, Cut(second.partial)), strict=True)
    return all(
        a.tiles == b.tiles and np.array_equal(first.mesh.index(a.axes), second.mesh.index(b.axes)) for a, b in pairs
    )


def _positions(
    node: Node, layouts: Sequence[Layout]
) -> tuple[dict[Role, Ints], dict[str, tuple[tuple[int, int], ...] | None]]:
    """For each role, every device's position along it; and the irregular tiles of factors."""
    rule = node.rule
    found: dict[str, tuple[int, Ints]] = {}
    tiles: dict[str, tuple[tuple[int, int], ...] | None] = {}
    for operand, layout in enumerate(layouts):
        for dim, (factor, cut) in enumerate(zip(rule.dims[operand], layout.cuts, strict=True)):
            position, windowed = layout.mesh.index(cut.axes), (operand, dim) in rule.windows
            # A copy can be sliced for free, so an uncut dim agrees with any cut.
            if factor is None or factor not in rule.splittable or not position.any():
                continue
            other, known = found.setdefault(factor, (operand, position))
            if not np.array_equal(known, position):
                names = node.inputs[other], node.inputs[operand]
                raise StrategyError(_misaligned(*names, int(known.max()) + 1, int(position.max()) + 1))
            if not windowed:
                tiles.setdefault(factor, cut.tiles)
    positions = {Role((factor,)): position for factor, (_, position) in found.items()}
    if rule.dispatch and (experts := positions.pop(Role(rule.dispatch[:1]), None)) is not None:
        for token in rule.dispatch[1]:
            if np.array_equal(positions.get(Role((token,)), ()), experts):
                positions[Role((token, rule.dispatch[0]))] = positions.pop(Role((token,)))
                break
    for operand, layout in enumerate(layouts):
        if (position := layout.mesh.index(layout.partial)).any():
            inputs = next((inputs for inputs in rule.linear if operand in inputs), None)
            if inputs is None:
                raise StrategyError(
                    f"{node.inputs[operand]} cannot be a partial sum, as {rule.op} is not linear in it."
                )
            if not np.array_equal(positions.setdefault(Role(carry=inputs), position), position):
                raise StrategyError("the inputs are partial sums over different devices.")
    return positions, tiles


def _misaligned(first: str, second: str, first_count: int, second_count: int) -> str:
    if first_count != second_count:
        return f"a shared dim is cut {first_count} ways in {first} but {second_count} ways in {second}."
    return (
        f"{first} and {second} give the tiles of a shared dim to different devices. Use one device order, or pin the "
        "tensors and leave the op to the search."
    )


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
