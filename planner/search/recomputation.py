"""Adds what the backward pass keeps to a problem, and the choice to drop it and compute it again.

Each saved value gets a node that says in how many of a rank's blocks it is dropped. Dropping costs the ops that remake
it from anchors and other saved values. That cost depends on those ops' strategies, so it is first taken at its least,
which bounds the optimum, and then as it is under a solution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from planner.rules import OUTPUT
from planner.search.choices import Floats
from planner.search.context import TAPE, Saved
from planner.search.moments import Moments
from planner.search.problem import Formulation
from planner.solver import Edge, Load, Problem

MAX_LEVELS = 16


class _Choice(NamedTuple):
    saved: Saved
    node: int
    shares: Floats
    """For each option, the share of the copies that it drops."""


@dataclass
class Recomputation:
    formulation: Formulation
    moments: Moments

    def __post_init__(self) -> None:
        formulation = self.formulation
        self._edges, self._loads, self._choices = list[Edge](), list[Load](), list[_Choice]()
        self.regathered: set[str] = set()
        self.kept: set[str] = set()
        for saved in formulation.context.saved:
            op, usage = self._usage(saved)
            alive, levels = self.moments.saved(saved.positions), self._levels(saved)
            for matmul in saved.selective_keeps if formulation.recipe.recompute == "selective" else ():
                self.kept.update(formulation.context.analysis.copies[matmul])
                formulation.load(
                    self._loads, formulation.nodes[matmul], formulation.tile_bytes((matmul, OUTPUT)), alive
                )
            if not levels.any():
                formulation.load(self._loads, formulation.nodes[op], usage, alive)
                continue
            sizes, size_of = np.unique(usage, return_inverse=True)
            shares, size = np.repeat(levels, len(sizes)), np.tile(np.arange(len(sizes)), len(levels))
            node = len(formulation.costs) + len(self._choices)
            self._choices.append(_Choice(saved, node, shares))
            self._edges.append(Edge(node, formulation.nodes[op], np.where(size[:, None] == size_of, 0, np.inf)))
            # A dropped value is back while its own segment runs backward.
            remade = np.minimum(self.moments.nearby(saved.positions, 1 if len(saved.names) > 1 else 0), 1)
            for moment, (copies, back) in enumerate(zip(alive.tolist(), remade.tolist(), strict=True)):
                if copies:
                    kept = np.minimum(copies * (1 - shares) + back * (shares == 1), copies)
                    self._loads.append(Load(node, sizes[size] * kept, moment, moment + 1))

    def _usage(self, saved: Saved) -> tuple[str, Floats]:
        """The op whose strategy decides the size, and the size under each."""
        formulation, (op, operand) = self.formulation, saved.holder
        analysis = formulation.context.analysis
        if operand == TAPE:
            return op, formulation.options[op].costs.tape_bytes
        maker = analysis.folding.template.get(saved.names[-1])
        # Megatron's sequence parallelism keeps a norm's result cut, and gathers it again.
        if (
            formulation.recipe.sequence_parallel
            and maker
            and formulation.rules[maker].stat & formulation.context.traits[maker].hidden
        ):
            self.regathered.update(saved.names)
            op, operand = maker, OUTPUT
        return op, formulation.tile_bytes((op, operand))

    def _levels(self, saved: Saved) -> Floats:
        formulation, policy = self.formulation, self.formulation.recipe.recompute
        folding = formulation.context.analysis.folding
        if saved.is_fused_away:
            return np.ones(1)
        if not saved.chain or policy == "none":
            return np.zeros(1)
        if policy is not None:
            in_scope = not folding.runs or saved.holder[0] in folding.block
            return np.array([float(in_scope and (policy == "full" or saved.is_selected))])
        per_rank = math.ceil(len(saved.names) / formulation.configuration.pipeline_ranks)
        dropped_blocks = np.unique(np.ceil(np.linspace(0, per_rank, min(per_rank, MAX_LEVELS) + 1)))
        return np.asarray(dropped_blocks / per_rank)

    def problem(self, limit: float, under: Sequence[int] | None = None) -> Problem:
        """With recomputation priced under the given choices, or else at its least."""
        formulation = self.formulation
        costs = [
            choice.shares * (len(choice.saved.names) * formulation.weight * self._seconds(choice.saved, under))
            for choice in self._choices
        ]
        return Problem(
            [*formulation.costs, *costs], [*formulation.edges, *self._edges], [*formulation.loads, *self._loads], limit
        )

    def _seconds(self, saved: Saved, choices: Sequence[int] | None) -> float:
        formulation, context = self.formulation, self.formulation.context
        # Even a free view is kept unless dropping it helps.
        total = 1e-9
        for op in (op for op in saved.chain if op not in self.kept):
            forward_s = formulation.options[op].costs.forward_s * context.workload.fused_share(op)
            total += forward_s.min() if choices is None else forward_s[choices[formulation.nodes[op]]]
            if choices is not None and saved.holder[1] != TAPE:
                for link in formulation.paths[context.analysis.flow_of[context.analysis.copies[op][0]]].links:
                    if link.reader is None or link.reader == saved.holder or link.reader[0] in saved.chain:
                        total += link.forward_s[choices[link.first], choices[link.second]]
        return float(total)

    def drops_any(self, choices: Sequence[int]) -> bool:
        return any(choice.shares[choices[choice.node]] for choice in self._choices)

    def dropped(self, choices: Sequence[int]) -> tuple[frozenset[str], frozenset[str]]:
        """The tensors and the tapes. Each rank drops in its earliest blocks, which are the last to need them."""
        found: tuple[set[str], set[str]] = (set(), set())
        for saved, node, shares in self._choices:
            ranks = self.moments.rank_of[saved.positions]
            for rank in np.unique(ranks) if shares[choices[node]] else ():
                own = np.flatnonzero(ranks == rank)
                found[saved.holder[1] == TAPE].update(
                    saved.names[each] for each in own[: math.ceil(shares[choices[node]] * len(own) - 1e-9)]
                )
        return frozenset(found[0]), frozenset(found[1])
