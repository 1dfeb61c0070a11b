"""Turns the pinned inputs of an op into a strategy, or says why they contradict each other."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from planner.errors import StrategyError
from planner.graph.typed import Node
from planner.layouts.layout import Cut, Layout, Span
from planner.layouts.mesh import Ints
from planner.pins.hlo import ordered_mesh, owner_of
from planner.rules import OUTPUT, Rule
from planner.strategy import REPEAT, Role, Strategy, place

Positions = dict[Role, Ints]
"""For each role, every device's position along it."""
Tiles = dict[str, tuple[Span, ...] | None]


def strategy_from_layouts(node: Node, layouts: Sequence[Layout], devices: int) -> Strategy:
    """A layout that the kernel cannot use, as a cut along a scan, is honoured: the op reshards that input itself."""
    positions, tiles = _positions(node, layouts, devices)
    cells, sizes = _cells(positions.values(), devices)
    order = tuple(np.argsort(cells, kind="stable").tolist())
    mesh = ordered_mesh((*sizes, devices // math.prod(sizes)), order)
    mesh, parts = mesh.in_natural_order() or (mesh, tuple((axis,) for axis in range(len(mesh.shape))))
    axes_of = dict(zip([*positions, REPEAT], parts, strict=True))
    by_axis = {axis: role for role, axes in axes_of.items() for axis in axes}
    cutting: dict[str, tuple[int, ...]] = {}
    for role, axes in axes_of.items():
        cutting |= {factor: cutting.get(factor, ()) + axes for factor in role.split}
    cuts = tuple((factor, Cut(axes, tiles.get(factor))) for factor, axes in cutting.items())
    strategy = Strategy(mesh, tuple(by_axis[axis] for axis in range(len(mesh.shape))), cuts)
    pairs = enumerate(zip(layouts, place(node.rule, strategy).outer, strict=False))
    given = ((operand, pinned.canonical()) for operand, (pinned, derived) in pairs if not _same_tiles(pinned, derived))
    return replace(strategy, given=tuple(given))


def is_grouped(rule: Rule, operand: int, dim: int) -> bool:
    """Whether a dim has one part for a group of another input's, as key heads have for query heads."""
    factor = rule.dims[operand][dim]
    return (operand, dim) in rule.windows and any(
        factor in dims and (other, dims.index(factor)) not in rule.windows
        for other, dims in enumerate(rule.dims[:OUTPUT])
    )


def cut_differently(node: Node, factor: str, operands: tuple[int, int], ways: Sequence[int]) -> str:
    what = "the contracted dim" if factor in node.rule.summed and node.rule.products else "a shared dim"
    pairs = zip(ways, operands, strict=True)
    first, second = (f"{count} way{'s' * (count > 1)} in {node.inputs[operand]}" for count, operand in pairs)
    return f"{what} is cut {first} but {second}."


def _same_tiles(first: Layout, second: Layout) -> bool:
    pairs = zip((*first.cuts, Cut(first.partial)), (*second.cuts, Cut(second.partial)), strict=True)
    return all(
        a.tiles == b.tiles and np.array_equal(first.mesh.index(a.axes), second.mesh.index(b.axes)) for a, b in pairs
    )


def _cells(positions: Iterable[Ints], devices: int) -> tuple[Ints, list[int]]:
    """Each device's place in the grid that the positions span, and the grid's shape."""
    cells, sizes = np.zeros(devices, np.int64), []
    for position in positions:
        sizes.append(int(position.max()) + 1)
        cells = cells * sizes[-1] + position
    return cells, sizes


def _is_grid(positions: Iterable[Ints], devices: int) -> bool:
    """Whether every combination of positions has equally many devices."""
    cells, sizes = _cells(positions, devices)
    return devices % math.prod(sizes) == 0 and bool((np.bincount(cells) == devices // math.prod(sizes)).all())


def _positions(node: Node, layouts: Sequence[Layout], devices: int) -> tuple[Positions, Tiles]:
    rule = node.rule
    found: dict[str, tuple[int, Ints]] = {}
    tiles: Tiles = {}
    optional = []
    for operand, layout in enumerate(layouts):
        for dim, (factor, cut) in enumerate(zip(rule.dims[operand], layout.cuts, strict=True)):
            position = layout.mesh.index(cut.axes)
            # A copy can be sliced for free, so an uncut dim agrees with any cut.
            if factor is None or factor in rule.whole or not position.any():
                continue
            own_tiles = None if (operand, dim) in rule.windows else cut.tiles
            if is_grouped(rule, operand, dim) or owner_of(layout, rule.operands[operand].shape) is not None:
                optional.append((factor, position, own_tiles))
                continue
            other, known = found.setdefault(factor, (operand, position))
            if not np.array_equal(known, position):
                raise StrategyError(_misaligned(node, factor, (other, operand), known, position))
            tiles.setdefault(factor, own_tiles)
    positions = {Role((factor,)): position for factor, (_, position) in found.items()}
    _dispatch(rule, positions)
    _carry(node, layouts, positions)
    if not _is_grid(positions.values(), devices):
        raise StrategyError(
            "no device holds some of the pairs of tiles that the result needs, since the inputs are split in "
            "different ways over the same devices. Split them along different mesh axes."
        )
    # Grouped dims and single owners split the work only where the other inputs leave devices for it.
    for factor, position, own_tiles in optional:
        if factor not in tiles and _is_grid([*positions.values(), position], devices):
            positions[Role((factor,))], tiles[factor] = position, own_tiles
    return positions, tiles


def _dispatch(rule: Rule, positions: Positions) -> None:
    """Experts are split only together with tokens: along all of their cut, or its inner or its outer part."""
    if not rule.dispatch or (experts := positions.pop(Role(rule.dispatch[:1]), None)) is None:
        return
    ways = int(experts.max()) + 1
    for token in rule.dispatch[1]:
        alone, together = Role((token,)), Role((token, rule.dispatch[0]))
        if (tokens := positions.get(alone)) is None or (int(tokens.max()) + 1) % ways:
            continue
        rest = (int(tokens.max()) + 1) // ways
        for parts in (
            {alone: tokens // ways, together: tokens % ways},
            {together: tokens // rest, alone: tokens % rest},
        ):
            if np.array_equal(parts[together], experts):
                del positions[alone]
                positions.update({role: position for role, position in parts.items() if position.any()})
                return


def _carry(node: Node, layouts: Sequence[Layout], positions: Positions) -> None:
    for operand, layout in enumerate(layouts):
        if (position := layout.mesh.index(layout.partial)).any():
            inputs = next((inputs for inputs in node.rule.linear if operand in inputs), None)
            if inputs is None:
                raise StrategyError(
                    f"{node.inputs[operand]} cannot be a partial sum, as {node.rule.op} is not linear in it. "
                    "Pin the tensor instead, and it is summed before the op."
                )
            if not np.array_equal(positions.setdefault(Role(carry=inputs), position), position):
                raise StrategyError("the inputs are partial sums over different devices. Use the same mesh axes.")


def _misaligned(node: Node, factor: str, operands: tuple[int, int], *positions: Ints) -> str:
    ways = [int(position.max()) + 1 for position in positions]
    first, second = (node.inputs[operand] for operand in operands)
    cause = (
        cut_differently(node, factor, operands, ways)
        if ways[0] != ways[1]
        else f"{first} and {second} give the tiles of a shared dim to different devices."
    )
    return f"{cause} Cut it alike in both, or pin the tensors and leave the op to the search."
