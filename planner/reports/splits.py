"""Recovers an op's strategy from its kernel's layouts, and names what each mesh axis splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Literal

from planner.graph.dims import Dim, Dims
from planner.graph.typed import Node
from planner.layouts.layout import COPY, SHARED, Cut, Layout
from planner.rules import OUTPUT, Rule
from planner.strategy import REPEAT, Role, Strategy, roles_of

Kind = Literal["data", "tensor", "sequence", "expert", "spatial", "repeat"]
_FACTOR_WORDS = {
    ("attention", "h"): "heads",
    ("embedding", "entry"): "vocabulary",
    ("matmul", "k"): "row-parallel",
    ("matmul", "n"): "column-parallel",
    ("conv", "I"): "input channels",
    ("conv", "O"): "output channels",
    ("conv_transpose", "I"): "input channels",
    ("conv_transpose", "O"): "output channels",
    ("moe", "inner"): "expert width",
}


@dataclass(frozen=True)
class Split:
    """What some devices divide among themselves."""

    what: str
    ways: int
    kind: Kind

    def __str__(self) -> str:
        return f"{self.what} {self.ways}"


def splits_text(splits: Sequence[Split]) -> str:
    return " x ".join(map(str, splits)) or "one device"


@lru_cache(maxsize=4096)
def strategy_of(rule: Rule, layouts: tuple[Layout, ...]) -> Strategy:
    """From what the kernel sees, for the inputs and then the result. A plan does not say whether repeats are I or R."""
    operands = (*range(len(rule.operands)), OUTPUT)
    by_states = {
        tuple(COPY if (state := role.state(rule, operand)) == SHARED else state for operand in operands): role
        for role in roles_of(rule, False)
    }
    columns = zip(*(layout.states() for layout in layouts), strict=True)
    strategy = Strategy(layouts[OUTPUT].mesh, tuple(by_states.get(states, REPEAT) for states in columns))
    cuts: dict[str, Cut] = {}
    for operand in operands:
        for dim, (factor, cut) in enumerate(zip(rule.dims[operand], layouts[operand].cuts, strict=True)):
            if factor and (operand, dim) in rule.windows:
                cuts.setdefault(factor, Cut(cut.axes))
            elif factor:
                cuts[factor] = replace(cut, mirrored=False)
    return replace(strategy, cuts=tuple(pair for pair in cuts.items() if pair[1] != strategy.cut_of(pair[0])))


class NamedDims(Dims):
    @cached_property
    def heads(self) -> Dim:
        return self._dim((node.name, 1) for node in self.graph.nodes.values() if node.rule.scores)

    @cached_property
    def space(self) -> Dim:
        """What convolutions and pools slide over."""
        sliding = (node for node in self.graph.nodes.values() if node.rule.family == "window")
        return self._dim(
            (node.inputs[0], dim)
            for node in sliding
            for operand, dim in node.rule.windows
            if operand == 0 and node.rule.dims[0][dim] != "O"
        )

    def splits(self, node: Node, strategy: Strategy) -> tuple[Split, ...]:
        """In the mesh's order. Neighbouring axes that do the same are one entry."""
        found: list[Split] = []
        for role, ways in zip(strategy.roles, strategy.mesh.shape, strict=True):
            if ways > 1:
                what, kind = self._words(node, role)
                merged = found.pop().ways if found and found[-1].what == what else 1
                found.append(Split(what, ways * merged, kind))
        return tuple(found)

    def _words(self, node: Node, role: Role) -> tuple[str, Kind]:
        if not role.split:
            return ("partial sums", "tensor") if role.carry else ("repeated", "repeat")
        if len(role.split) > 1:
            return "experts", "expert"
        rule, factor = node.rule, role.split[0]
        if factor in self.batch.factors(node):
            return "batch", "data"
        if factor in self.seq.factors(node) and (rule.op, factor) != ("matmul", "k"):
            return "sequence", "sequence"
        if factor in self.space.factors(node):
            return "space", "spatial"
        if words := _FACTOR_WORDS.get((rule.op, factor)):
            return words, "tensor"
        if rule.op == "cross_entropy" and factor in rule.stat:
            return "vocabulary", "tensor"
        dims = next(dims for dims in (rule.dims[OUTPUT], *rule.dims) if factor in dims)
        if dims.index(factor) == len(dims) - 1:
            return "features", "tensor"
        return "heads" if factor in self.heads.factors(node) else f"dim {dims.index(factor)}", "tensor"
