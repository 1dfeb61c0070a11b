"""Enumerates and prices the strategies of one op, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.layouts.layout import chunks
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh
from planner.pricing.kernels import Tile, inner_collectives, kept_bytes, kernel_seconds, received_share, scratch_bytes
from planner.request import Training
from planner.rules import OUTPUT, Rule
from planner.rules.rule import Window
from planner.search.choices import Choices, Floats, States, states_of
from planner.strategy import Role, Strategy, is_balanced, place

Roles = tuple[Role, ...]


class Costs(NamedTuple):
    """For each option, on one device and one micro-batch. Times include the kernel's own communication."""

    forward_s: Floats
    backward_s: Floats
    tape_bytes: Floats
    scratch_bytes: Floats


@dataclass(frozen=True)
class Options:
    mesh: Mesh
    native: Sequence[Roles]
    foreign: Sequence[Strategy]
    layouts: Sequence[Choices]
    """For the inputs and then the result."""
    costs: Costs

    def strategy(self, option: int) -> Strategy:
        return (
            Strategy(self.mesh, self.native[option])
            if option < len(self.native)
            else self.foreign[option - len(self.native)]
        )


class _Grid(NamedTuple):
    """All ways to give each axis one of its roles."""

    roles: tuple[Roles, ...]
    splits: dict[str, NDArray[np.int64]]
    """For each factor, a bit for every axis that splits it."""


@lru_cache(maxsize=4096)
def _grid(allowed: tuple[Roles, ...]) -> _Grid:
    roles = tuple(product(*allowed))
    factors = dict.fromkeys(factor for axis in allowed for role in axis for factor in role.split)
    bits = {
        factor: [sum(1 << axis for axis, role in enumerate(row) if factor in role.split) for row in roles]
        for factor in factors
    }
    return _Grid(roles, {factor: np.array(masks, np.int64) for factor, masks in bits.items()})


@lru_cache(maxsize=16_384)
def _states(per_axis: tuple[tuple[int, ...], ...]) -> States:
    return states_of(tuple(product(*per_axis)), len(per_axis))


@lru_cache(maxsize=16_384)
def _operand_states(rule: Rule, allowed: tuple[Roles, ...]) -> list[States]:
    operands = (*range(len(rule.operands)), OUTPUT)
    return [
        _states(tuple(tuple(role.state(rule, operand) for role in axis) for axis in allowed)) for operand in operands
    ]


@lru_cache(maxsize=16_384)
def searched_options(
    rule: Rule,
    wanted: tuple[bool, ...],
    mesh: Mesh,
    allowed: tuple[Roles, ...],
    foreign: tuple[Strategy, ...],
    links: Links,
    training: Training,
) -> Options:
    """The strategies with the allowed roles on each axis, and then some that follow from neighbours' pins."""
    costs = _joined(
        [_price(rule, wanted, mesh, allowed, links, training), *_price_each(rule, wanted, foreign, links, training)]
    )
    outer = [place(rule, strategy).outer for strategy in foreign]
    layouts = [
        Choices(states, tuple(layouts[operand].canonical() for layouts in outer))
        for operand, states in enumerate(_operand_states(rule, allowed))
    ]
    return Options(mesh, _grid(allowed).roles, foreign, layouts, costs)


@lru_cache(maxsize=4096)
def pinned_options(
    rule: Rule, wanted: tuple[bool, ...], mesh: Mesh, pinned: tuple[Strategy, ...], links: Links, training: Training
) -> Options:
    """A pin leaves open only whether repeating devices share the gradient or each get all of it."""
    if any(wanted):
        pinned = tuple(dict.fromkeys((*pinned, *(strategy.with_shared_repeats() for strategy in pinned))))
    per_operand = list(zip(*(place(rule, strategy).outer for strategy in pinned), strict=True))
    layouts = [
        Choices.pinned(layouts, mesh, operand < len(rule.operands)) for operand, layouts in enumerate(per_operand)
    ]
    return Options(mesh, (), pinned, layouts, _joined(_price_each(rule, wanted, pinned, links, training)))


def _price_each(
    rule: Rule, wanted: tuple[bool, ...], strategies: Sequence[Strategy], links: Links, training: Training
) -> list[Costs]:
    return [
        _price(rule, wanted, each.mesh, tuple((role,) for role in each.roles), links, training) for each in strategies
    ]


def _joined(parts: Sequence[Costs]) -> Costs:
    return parts[0] if len(parts) == 1 else Costs(*map(np.concatenate, zip(*parts, strict=True)))


class _Groups:
    """Looks up the groups of devices that bit masks of axes stand for."""

    def __init__(self, mesh: Mesh, links: Links) -> None:
        self.mesh, self.links = mesh, links

    def _axes(self, mask: int) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.mesh.shape)) if mask >> axis & 1)

    def sizes(self, masks: NDArray[np.int64]) -> NDArray[np.int64]:
        bits = masks[:, None] >> np.arange(len(self.mesh.shape)) & 1
        return np.asarray(np.where(bits, self.mesh.shape, 1).prod(1, dtype=np.int64))

    def seconds(self, kind: str, masks: NDArray[np.int64], recv_bytes: Floats) -> Floats:
        listed = masks.tolist()
        by_mask = {mask: self.links.terms(kind, self.mesh, self._axes(mask)) for mask in set(listed)}
        terms = np.array([by_mask[mask] for mask in listed])
        return np.where(recv_bytes > 0, terms[:, 0] + terms[:, 1] * recv_bytes, 0.0)


def _price(
    rule: Rule, wanted: tuple[bool, ...], mesh: Mesh, allowed: tuple[Roles, ...], links: Links, training: Training
) -> Costs:
    grid, groups = _grid(allowed), _Groups(mesh, links)
    zeros = np.zeros(len(grid.roles))
    counts = {factor: groups.sizes(masks) for factor, masks in grid.splits.items()}
    local = {factor: -(-size // counts[factor]) if factor in counts else size for factor, size in rule.sizes.items()}
    elements, exchanges = [], []
    for operand in (*range(len(rule.operands)), OUTPUT):
        size, share, masks, kind = zeros + 1, zeros, np.zeros(len(zeros), np.int64), "halo"
        for dim, (factor, length) in enumerate(zip(rule.dims[operand], rule.type_of(operand).shape, strict=True)):
            if factor is None or factor not in counts:
                size = size * length
                continue
            window = rule.windows.get((operand, dim))
            if window is None and not (rule.scores and factor == rule.scores.queries):
                size = size * local[factor]
                continue
            longest, foreign = np.array(
                [_reach(rule, factor, window, length, count) for count in counts[factor].tolist()]
            ).T
            size, share, masks = size * longest, share + foreign, masks | np.where(foreign > 0, grid.splits[factor], 0)
            kind = kind if window else "exchange"
        elements.append(size)
        if masks.any():
            exchange_s = groups.seconds(kind, masks, size * np.minimum(share, 1) * rule.type_of(operand).item_bytes)
            exchanges.append((exchange_s, any(wanted) if operand == OUTPUT else wanted[operand]))
    lopsided: bool | NDArray[np.bool_] = False
    if rule.scores and (queries := rule.scores.queries) in counts:
        lopsided = np.array([count > 1 and not is_balanced(rule, queries, count) for count in counts[queries].tolist()])
    tile = Tile(local, elements, lopsided)
    forward_s, backward_s = kernel_seconds(rule, tile, wanted, links.device, training)
    seconds = {"forward": zeros + forward_s, "backward": zeros + backward_s}
    for exchange_s, has_gradient in exchanges:
        seconds["forward"] += exchange_s
        seconds["backward"] += exchange_s * has_gradient
    for kind, phase, buffer_bytes in inner_collectives(rule, tile):
        factors = rule.stat if kind == "all_reduce" else rule.dispatch[:1] if rule.dispatch else ()
        split = [grid.splits[factor] for factor in factors if factor in counts]
        if split and (phase == "forward" or any(wanted)):
            masks = np.bitwise_or.reduce(split)
            seconds[phase] += groups.seconds(kind, masks, buffer_bytes * received_share(kind, groups.sizes(masks)))
    tape = kept_bytes(rule, tile, training) if any(wanted) else 0
    return Costs(
        seconds["forward"],
        seconds["backward"],
        zeros + tape,
        zeros + scratch_bytes(rule, tile, wanted, links.device, training),
    )


@lru_cache(maxsize=65_536)
def _reach(rule: Rule, factor: str, window: Window | None, length: int, count: int) -> tuple[int, float]:
    """The longest span of a dim that a device needs, and the most that it lacks as a share of that."""
    if window is None or count == 1:
        return -(-length // count), float(window is None and is_balanced(rule, factor, count))
    if (
        window == Window(unit=window.unit)
        and rule.sizes[factor] % count == 0
        and length == rule.sizes[factor] * window.unit
    ):
        return length // count, 0.0
    needed = [window.span(*tile, length) for tile in chunks(rule.sizes[factor], count)]
    held = chunks(length, count)
    lacking = max(b - a - max(min(b, d) - max(a, c), 0) for (a, b), (c, d) in zip(needed, held, strict=True))
    longest = max(b - a for a, b in needed)
    return longest, lacking / max(longest, 1)
