"""Everything that the search decides, and all that lowering needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.strategy import Strategy


class Holding(NamedTuple):
    """How a parameter or buffer is stored, and the layout into which it is gathered for use.

    | zero | gathered                                       | gradient reduced  |
    |------|------------------------------------------------|-------------------|
    | 0, 1 | once a step                                    | once a step       |
    | 2    | once a step                                    | every micro-batch |
    | 3    | every micro-batch, and again for the backward  | every micro-batch |
    """

    stored: Layout
    used: Layout
    zero: int


@dataclass(frozen=True)
class Decisions:
    mesh: Mesh
    pipeline_ranks: int
    micro_batches: int
    stage_starts: tuple[int, ...]
    """The position of each stage's first op."""
    strategies: Mapping[str, Strategy]
    holdings: Mapping[str, Holding]
    origins: Mapping[str, Layout]
    """The layouts of the inputs that are pinned or have a gradient. Others are loaded as each reader wants them."""
    stops: Mapping[str, tuple[Layout, ...]]
    """Layouts that a tensor passes through on the way to its readers: its pin, and one that several readers share."""
    results: Mapping[str, Layout]
    """The layouts of the outputs."""
    pinned: frozenset[str]
    """The ops whose layouts follow from pins."""
    pinned_tensors: frozenset[str]
    dropped: frozenset[str] = frozenset()
    """Saved tensors that are freed after the forward and computed again."""
    dropped_tapes: frozenset[str] = frozenset()
    """Ops that keep nothing, and run again before their backward."""
    kept: frozenset[str] = frozenset()
    """Tensors that no gradient reads, but that a recomputation starts from."""
    regathered: frozenset[str] = frozenset()
    """Saved tensors that are kept as they were made, and resharded again for the backward."""
