"""Times collectives inside and between nodes, and what overlapping one with compute costs."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from cost_models import Group
from cost_models.collectives import recv_bytes_of
from cost_models.timings import CollectiveTiming
from spmd_runtime.calibration.stopwatch import Stopwatch

KINDS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")

_OVERLAP_TRIALS = 9
# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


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

    def collectives(self, group: Group) -> Iterator[CollectiveTiming]:
        siblings = sibling_ranks(group, dist.get_world_size(), self.devices_per_node)
        process_group, _ = dist.new_subgroups_by_enumeration(siblings)
        for kind in KINDS:
            buffer_bytes = 4096
            while buffer_bytes <= self.largest_buffer_bytes:
                shard = max(1, buffer_bytes // 4 // group.size)
                buffer = torch.zeros(shard * group.size, device=self.stopwatch.device)
                measured_s = self.stopwatch.time_s(_collective(kind, buffer, process_group))
                yield CollectiveTiming(kind, group, recv_bytes_of(kind, group.size, buffer.nbytes), measured_s)
                if measured_s > self.longest_s:
                    break
                buffer_bytes *= 4
        dist.destroy_process_group(process_group)

    def overlap_cost(self, dtype: str, matmul_side: int) -> float:
        """How much longer matmuls take with an all-reduce beside them, as a share of that all-reduce's own time."""
        stopwatch = self.stopwatch
        buffer = torch.zeros(self.largest_buffer_bytes // 16, device=stopwatch.device)
        operand = torch.randn(matmul_side, matmul_side, dtype=getattr(torch, dtype), device=stopwatch.device)
        matmul = partial(torch.matmul, operand, operand)
        collective_s = stopwatch.time_s(partial(dist.all_reduce, buffer))
        # Enough compute to hide the whole collective, so that any extra time is what it takes away.
        matmuls = max(1, round(2 * collective_s / stopwatch.time_s(matmul)))

        def compute() -> None:
            for _ in range(matmuls):
                matmul()

        def overlapped() -> None:
            pending = dist.all_reduce(buffer, async_op=True)
            compute()
            pending.wait()

        def once_s(work: Callable[[], None]) -> float:
            return stopwatch.slowest(stopwatch.batch_time_s(work, 1))

        # In alternation, because the difference is small beside the drift of a clock or a shared machine.
        extra_s = statistics.median(once_s(overlapped) - once_s(compute) for _ in range(_OVERLAP_TRIALS))
        return min(max(extra_s / collective_s, 0.0), 1.0)


def _collective(kind: str, buffer: torch.Tensor, group: dist.ProcessGroup) -> Callable[[], object]:
    size, rank = group.size(), group.rank()
    shard = buffer.chunk(size)[0]

    def all_to_all() -> torch.Tensor:
        received = torch.empty_like(buffer)
        dist.all_to_all_single(received, buffer, group=group)
        return received

    if kind == "all_reduce":
        return lambda: dist.all_reduce(buffer, group=group)
    if kind == "all_gather":
        return lambda: _all_gather(torch.empty_like(buffer), shard, group=group)
    if kind == "all_to_all":
        return all_to_all
    if kind == "reduce_scatter" and buffer.is_cuda:
        return lambda: _reduce_scatter(torch.empty_like(shard), buffer, group=group)
    if kind == "reduce_scatter":
        return lambda: all_to_all().view(size, -1).sum(0)  # Faster than gloo's own.

    def shift() -> None:
        send = dist.P2POp(dist.isend, buffer, group=group, group_peer=(rank + 1) % size)
        receive = dist.P2POp(dist.irecv, torch.empty_like(buffer), group=group, group_peer=(rank - 1) % size)
        for pending in dist.batch_isend_irecv([send, receive]):
            pending.wait()

    return shift
