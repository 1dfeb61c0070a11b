"""Cuts a graph into balanced pipeline stages."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from planner.graph.analysis import Analysis
from planner.layouts.links import Links
from planner.pricing.kernels import Tile, kernel_seconds
from planner.schedule import PassKind, Schedule
from planner.search.choices import Floats

MAX_CUTS_OUTSIDE_BLOCKS = 256
FORWARD_SHARE = 1 / 3
FUSED_SHARE = 0.35
"""What is left of a pointwise op's time when it is compiled into its reader."""


class Partition(NamedTuple):
    starts: tuple[int, ...]
    slowest_share: float
    """The busiest pipeline rank's share of the work."""

    def least_weight(self, virtual_stages: int, micro_batches: int) -> float:
        """`Workload.weight` if messages took no time and a rank's stages were equal."""
        return micro_batches * self.slowest_share + (1 - self.slowest_share) / virtual_stages


@dataclass
class Workload:
    """Each op's time if one device ran the whole batch. No split does better than its share of this."""

    analysis: Analysis
    links: Links

    def __post_init__(self) -> None:
        self._partitions: dict[tuple[int, int], Partition] = {}
        self._weights: dict[tuple[int, int, int], float] = {}
        self._least_costs: list[Floats] = []
        """Of reaching each cut with one stage, two stages and so on."""

    def fused_share(self, name: str) -> float:
        graph = self.analysis.graph
        if not self.analysis.training.compile or graph.nodes[name].rule.family != "pointwise":
            return 1.0
        readers = {graph.nodes[op].rule.family for op, _ in graph.readers[name]}
        return FUSED_SHARE if readers <= {"pointwise", "reduction"} else 1.0

    @cached_property
    def seconds(self) -> Floats:
        """Forward and backward, by position. What runs only once a step counts as free."""
        analysis, by_template = self.analysis, {}
        for name in analysis.copies:
            rule = analysis.graph.nodes[name].rule
            passes = kernel_seconds(rule, Tile.whole(rule), analysis.wanted[name], self.links.device, analysis.training)
            by_template[name] = 0.0 if analysis.runs_once(name) else float(sum(passes)) * self.fused_share(name)
        return np.array([by_template[template] for template in analysis.folding.template.values()])

    @cached_property
    def before_s(self) -> Floats:
        """For each position, and the end, the time of all earlier ops."""
        return np.concatenate([[0.0], np.cumsum(self.seconds)])

    @cached_property
    def cuts(self) -> list[int]:
        """Where a stage may start: between blocks, or elsewhere where it would have work of its own."""
        analysis, folding = self.analysis, self.analysis.folding
        loose = sum(stop - start for start, stop in folding.gaps())
        candidates = folding.boundaries(1 + loose // MAX_CUTS_OUTSIDE_BLOCKS)
        is_heavy = [bool(rule.products or rule.scores) and name not in analysis.data for name, _, rule in folding.nodes]
        heavy_before = np.cumsum([0, *is_heavy])
        # Of the places between the same two heavy ops, the one that the fewest bytes cross.
        best: dict[int, int] = {0: 0}
        for position in candidates:
            done = int(heavy_before[position])
            if 0 < done < heavy_before[-1]:
                best[done] = min(best.get(done, position), position, key=lambda at: folding.crossing_bytes[at])
        return sorted(best.values()) if not analysis.graph.updates else [0]

    def partition(self, ranks: int, virtual_stages: int) -> Partition:
        key = (ranks, virtual_stages)
        if key not in self._partitions:
            starts = self._equal(ranks * virtual_stages) or self._balanced(ranks * virtual_stages)
            stage_s = np.diff(self.before_s[[*starts, -1]])
            share = stage_s.reshape(virtual_stages, ranks).sum(0).max() / stage_s.sum() if stage_s.any() else 1.0
            self._partitions[key] = Partition(starts, float(share))
        return self._partitions[key]

    def weight(self, ranks: int, virtual_stages: int, micro_batches: int) -> float:
        """The step time, per second that one micro-batch computes in all stages. It includes the pipeline's bubble."""
        key = (ranks, virtual_stages, micro_batches)
        if key not in self._weights:
            partition = self.partition(ranks, virtual_stages)
            played = self._played(partition.starts, ranks, micro_batches) if ranks > 1 else 0.0
            self._weights[key] = max(played, partition.least_weight(virtual_stages, micro_batches))
        return self._weights[key]

    def _played(self, starts: tuple[int, ...], ranks: int, micro_batches: int) -> float:
        """Plays the schedule with perfectly split ops and messages. Beyond a few rounds it is in a steady state."""
        is_training, devices = self.analysis.is_training, self.links.cluster.device_count // ranks
        stage_s = (np.diff(self.before_s[[*starts, -1]]) / (micro_batches * devices)).tolist()
        latency_s, per_byte_s = self.links.between_stages(devices)
        crossing_bytes = self.analysis.folding.crossing_bytes[[*starts, -1]]
        message_s = latency_s + per_byte_s * crossing_bytes / (micro_batches * devices)
        shares, delays = (FORWARD_SHARE if is_training else 1.0, 1 - FORWARD_SHARE), message_s.tolist()

        def timing(action: PassKind) -> tuple[float, float, float]:
            seconds = stage_s[action.stage] * shares[action.backward]
            return seconds, seconds + delays[action.stage + (not action.backward)], 0.0

        def makespan_s(count: int) -> float:
            return float(Schedule(ranks, len(starts) // ranks, count, is_training).play(timing)[1].max())

        if micro_batches <= 4 * ranks:
            return makespan_s(micro_batches) / sum(stage_s)
        early_s, later_s = makespan_s(2 * ranks), makespan_s(3 * ranks)
        return (early_s + (later_s - early_s) * (micro_batches / ranks - 2)) / sum(stage_s)

    @cached_property
    def _handed_on(self) -> tuple[list[str], Floats, Floats]:
        """The template, position and last reader's position of each result that a stage may have to send."""
        analysis, position = self.analysis, self.analysis.folding.position
        last = {name: at for at, node in enumerate(analysis.folding.nodes) for name in node.inputs if name in position}
        names = [name for name in last if name not in analysis.data]
        spans = np.array([(position[name], last[name]) for name in names], float).reshape(-1, 2)
        return [analysis.folding.template[name] for name in names], spans[:, 0], spans[:, 1]

    def crossings(self, ranks: int, virtual_stages: int) -> Counter[str]:
        """For each template, how many stage boundaries its copies' results cross."""
        templates, made, read = self._handed_on
        starts = self.partition(ranks, virtual_stages).starts
        crossed = np.searchsorted(starts, read, side="right") - np.searchsorted(starts, made, side="right")
        return Counter(templates[each] for each in np.repeat(np.arange(len(made)), crossed).tolist())

    def _equal(self, stages: int) -> tuple[int, ...]:
        """As many blocks in each stage, if the settings ask for that and there are enough of them."""
        blocks = [start for run in self.analysis.folding.runs for start in range(run.start, run.stop, run.period)]
        if self.analysis.training.stage_split != "equal" or len(blocks) < stages:
            return ()
        return (0, *(blocks[-(-stage * len(blocks) // stages)] for stage in range(1, stages)))

    @cached_property
    def _stage_costs(self) -> Floats:
        """A high power of the time of a stage from one cut to another, or to the end."""
        edges = np.array([*self.cuts, len(self.seconds)])
        crossing = self.analysis.folding.crossing_bytes[edges]
        message_s = self.links.between_stages(1)[1] * self.links.device.overlap_cost * crossing
        seconds = (
            self.before_s[edges][None, :] - self.before_s[edges][:, None] + message_s[None, :] + message_s[:, None]
        )
        return np.where(edges[None, :] > edges[:, None], (seconds / self.before_s[-1]) ** 8, np.inf)

    def _balanced(self, stages: int) -> tuple[int, ...]:
        """Minimises the sum of the stages' costs: the slowest stage first, and then the rest."""
        least = self._least_costs
        while len(least) < stages - 1:
            least.append((least[-1][:, None] + self._stage_costs).min(0) if least else self._stage_costs[0])
        chosen = [len(self.cuts)] if stages > 1 else []
        for before in reversed(least[: stages - 1]):
            chosen.append(int((before + self._stage_costs[:, chosen[-1]]).argmin()))
        return (0, *(self.cuts[cut] for cut in chosen[:0:-1]))
