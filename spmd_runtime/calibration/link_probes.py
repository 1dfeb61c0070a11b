"""Times collectives inside and between nodes, and what overlapping one with compute costs."""

import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import torch
import torch.distributed as dist

from cost_models import Group
from cost_models.collectives import recv_bytes_of
from cost_models.timings import CollectiveTiming
from spmd_runtime.calibration.stopwatch import Stopwatch
from spmd_runtime.communication.communicator import Channel, Communicator
from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.messages import AllGather, AllReduce, AllToAll, Message, ReduceScatter

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")

_OVERLAP_TRIALS = 9
_TRIALS_AFTER_COMPUTE = 12


def groups_to_time(nodes: int, devices_per_node: int) -> list[Group]:
    """A pair and a whole node; across nodes, one device of each and all of them."""
    pair = [2] if devices_per_node % 2 == 0 else []
    groups = [Group(size, size) for size in (*pair, devices_per_node)]
    groups += [Group(nodes, 1), Group(nodes * devices_per_node, devices_per_node)]
    return [group for group in dict.fromkeys(groups) if group.size > 1]


def sibling_ranks(group: Group, world_size: int, devices_per_node: int) -> list[list[int]]:
    """Splits all ranks into groups of this shape, which run side by side."""
    if group.in_node == 1:
        return [list(range(first, world_size, devices_per_node)) for first in range(devices_per_node)]
    return [list(range(first, first + group.size)) for first in range(0, world_size, group.size)]


@dataclass(frozen=True)
class LinkProbes:
    stopwatch: Stopwatch
    devices_per_node: int
    longest_s: float
    largest_buffer_bytes: int
    communicator: Communicator = field(default_factory=Distributed)
    """The one that runs plans, so that what is timed is what they do."""

    def collectives(self, group: Group) -> Iterator[CollectiveTiming]:
        siblings = list(map(tuple, sibling_ranks(group, dist.get_world_size(), self.devices_per_node)))
        channels = [channel for members in siblings for channel in _ring(members)]
        self.communicator.connect(siblings, channels, self.stopwatch.device)
        for kind in KINDS:
            buffer_bytes = 4096
            while buffer_bytes <= self.largest_buffer_bytes:
                shard = max(1, buffer_bytes // 4 // group.size)
                buffer = torch.zeros(shard * group.size, device=self.stopwatch.device)
                measured_s = self._time_s(self._work(kind, buffer, siblings))
                yield CollectiveTiming(kind, group, recv_bytes_of(kind, group.size, buffer.nbytes), measured_s)
                if measured_s > self.longest_s:
                    break
                buffer_bytes *= 4

    def _time_s(self, work: Callable[[], object]) -> float:
        """On a CPU, a collective that follows computation finds cold caches, a sleeping thread and a late peer."""
        alone_s = self.stopwatch.time_s(work)
        if self.stopwatch.device.type != "cpu":
            return alone_s
        swept, times_s = torch.zeros(self.largest_buffer_bytes // 8), []
        for _ in range(_TRIALS_AFTER_COMPUTE):
            swept.add_(1).add_(1)
            start = time.perf_counter()
            work()
            times_s.append(time.perf_counter() - start)
        return max(alone_s, self.stopwatch.slowest(statistics.mean(sorted(times_s)[:-1])))

    def overlap_cost(self, dtype: str, matmul_side: int) -> float:
        """How much longer matmuls take with an all-reduce beside them, as a share of that all-reduce's own time."""
        stopwatch = self.stopwatch
        buffer = torch.zeros(self.largest_buffer_bytes // 16, device=stopwatch.device)
        operand = torch.randn(matmul_side, matmul_side, dtype=getattr(torch, dtype), device=stopwatch.device)
        matmul = partial(torch.matmul, operand, operand)
        collective = self.communicator.collective([dist.get_rank()], [tuple(range(dist.get_world_size()))])
        collective_s = stopwatch.time_s(lambda: collective([AllReduce(buffer)], False)())
        # Enough compute to hide the whole collective, so that any extra time is what it takes away.
        matmuls = max(1, round(2 * collective_s / stopwatch.time_s(matmul)))

        def compute() -> None:
            for _ in range(matmuls):
                matmul()

        def overlapped() -> None:
            wait = collective([AllReduce(buffer)], True)
            compute()
            wait()

        def once_s(work: Callable[[], None]) -> float:
            return stopwatch.slowest(stopwatch.batch_time_s(work, 1))

        # In alternation, because the difference is small beside the drift of a clock or a shared machine.
        extra_s = statistics.median(once_s(overlapped) - once_s(compute) for _ in range(_OVERLAP_TRIALS))
        return min(max(extra_s / collective_s, 0.0), 1.0)

    def _work(self, kind: str, buffer: torch.Tensor, siblings: list[tuple[int, ...]]) -> Callable[[], object]:
        rank, communicator = dist.get_rank(), self.communicator
        members = next(members for members in siblings if rank in members)
        shard, place = buffer.chunk(len(members))[0], members.index(rank)
        counts = [len(shard)] * len(members)
        messages: dict[str, Message] = {
            "all_reduce": AllReduce(buffer),
            "all_gather": AllGather(shard),
            "reduce_scatter": ReduceScatter(buffer),
            "all_to_all": AllToAll(buffer, counts, counts),
        }
        if kind in messages:
            collective = communicator.collective([rank], [members])
            return lambda: collective([messages[kind]], False)()
        ring = _ring(members)

        def shift() -> None:
            communicator.send(ring[place], buffer)
            communicator.receive(ring[place - 1], buffer.shape, buffer.dtype, buffer.device)
            communicator.finish()

        return shift


def _ring(members: tuple[int, ...]) -> list[Channel]:
    return [Channel(sender, receiver, False) for sender, receiver in pairwise((*members, members[0]))]
