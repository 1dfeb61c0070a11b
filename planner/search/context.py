"""What all configurations of one search share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planner.graph.analysis import Analysis, Flow, Reader
from planner.layouts.links import Links
from planner.layouts.mesh import Mesh
from planner.pins.resolve import Pins
from planner.pricing.kernels import has_large_tape, is_fused_away
from planner.search.choices import Reshards
from planner.search.moments import Positions, Pressure
from planner.search.pipeline import Workload
from planner.search.roles import Traits, traits_of

TAPE = -2
"""In place of an operand: what a kernel keeps for itself."""


class Saved(NamedTuple):
    """What the copies of one op keep for the backward, of one operand."""

    holder: Reader
    names: Sequence[str]
    """The tensors, or for tapes the ops, in order."""
    positions: Positions
    chain: Sequence[str]
    """The templates that run again if it is dropped; none if it cannot be."""
    is_selected: bool
    """Whether a recipe's `selective` drops it."""
    selective_keeps: Sequence[str]
    """The matmuls of the chain whose results `selective` keeps, so that they need not run again."""
    is_fused_away: bool


@dataclass(frozen=True, eq=False)
class Context:
    workload: Workload
    pins: Pins
    """The analysis's pins, or none when a baseline is priced."""

    @property
    def analysis(self) -> Analysis:
        return self.workload.analysis

    @property
    def links(self) -> Links:
        return self.workload.links

    @cached_property
    def traits(self) -> Mapping[str, Traits]:
        return {name: traits_of(self.analysis, name) for name in self.analysis.copies}

    @cached_property
    def positions(self) -> Mapping[str, Positions]:
        """Of each template's copies."""
        position = self.analysis.folding.position
        return {name: np.array([position[copy] for copy in copies]) for name, copies in self.analysis.copies.items()}

    @cached_property
    def pressure(self) -> Pressure:
        return Pressure.of(self.analysis)

    @cached_property
    def _reshards(self) -> dict[Mesh, Reshards]:
        return {}

    def reshards(self, mesh: Mesh) -> Reshards:
        if mesh not in self._reshards:
            self._reshards[mesh] = Reshards(mesh, self.links)
        return self._reshards[mesh]

    @cached_property
    def weight_positions(self) -> Mapping[int, Positions]:
        """For each flow of weights, where they are read."""
        graph, position = self.analysis.graph, self.analysis.folding.position
        return {
            number: np.array([position[op] for name in flow.tensors for op, _ in graph.readers[name]], np.int64)
            for number, flow in enumerate(self.analysis.flows)
            if self.analysis.is_weight(flow.tensors[0])
        }

    @cached_property
    def weight_bytes(self) -> int:
        analysis = self.analysis
        return sum(source.type.bytes for name, source in analysis.graph.sources.items() if analysis.is_weight(name))

    def flow(self, name: str) -> Flow:
        return self.analysis.flows[self.analysis.flow_of[name]]

    @cached_property
    def saved(self) -> Sequence[Saved]:
        analysis, template, position = self.analysis, self.analysis.folding.template, self.analysis.folding.position
        nodes = analysis.graph.nodes
        groups: dict[tuple[Reader, bool], list[tuple[str, str]]] = {}
        for root, (op, operand) in analysis.saved.items():
            if not analysis.is_weight(root):
                groups.setdefault(((template[op], operand), root not in analysis.anchors), []).append((root, op))
        for name, copies in analysis.copies.items():
            if nodes[name].rule.kept and any(analysis.wanted[name]):
                groups[(name, TAPE), has_large_tape(nodes[name].rule, analysis.training)] = [(op, op) for op in copies]
            elif analysis.training.recompute_whole_blocks and self._ends_block(name):
                # An op that drops its tape runs again with all that it needs, even if that tape is empty.
                groups[(name, TAPE), True] = [(op, op) for op in copies]
        found = []
        for (holder, can_drop), members in groups.items():
            chain = list(dict.fromkeys(template[op] for op in analysis.chain(members[-1][0]))) if can_drop else []
            is_block_end = holder[1] == TAPE and not nodes[holder[0]].rule.kept
            chain = chain[:1] if holder[1] == TAPE and not is_block_end else chain
            keeps = [op for op in chain if op in self._odd_matmuls] if is_block_end else []
            found.append(
                Saved(
                    holder,
                    [name for name, _ in members],
                    np.array([position[op] for _, op in members]),
                    chain,
                    bool(keeps) or self._is_selected(chain, holder[1] == TAPE),
                    keeps,
                    len(chain) == 1 and is_fused_away(nodes[chain[0]].rule, analysis.training),
                )
            )
        return found

    def _ends_block(self, name: str) -> bool:
        analysis = self.analysis
        return name in analysis.folding.block and name in analysis.anchors and any(analysis.wanted[name])

    @cached_property
    def _odd_matmuls(self) -> frozenset[str]:
        """The first, third and so on of the blocks' matmuls, if `selective` goes by that."""
        analysis = self.analysis
        matmuls = [
            op for op in analysis.copies if op in analysis.folding.block and analysis.graph.nodes[op].rule.products
        ]
        return frozenset(matmuls[::2] if analysis.training.selective == "alternate_matmuls" else ())

    def _is_selected(self, chain: Sequence[str], is_tape: bool) -> bool:
        analysis, scope = self.analysis, self.analysis.training.selective
        rules = {op: analysis.graph.nodes[op].rule for op in chain}
        if any(rule.scores for rule in rules.values()):
            return is_tape and len(chain) == 1
        matmuls = {op for op, rule in rules.items() if rule.products}
        if scope == "alternate_matmuls":
            return not matmuls & self._odd_matmuls
        return scope == "cheap" and not matmuls
