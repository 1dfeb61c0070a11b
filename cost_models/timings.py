"""Measured times, each of which can say what the model predicts for it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from cost_models.collectives import Group, device_collective_terms
from cost_models.device import Device
from cost_models.kernels import attention_s, matmul_s, stream_s


class StreamTiming(NamedTuple):
    bytes_moved: float
    measured_s: float

    def predicted_s(self, device: Device) -> float:
        return float(stream_s(device, self.bytes_moved))


class MatmulTiming(NamedTuple):
    dtype: str
    batch: int
    m: int
    n: int
    k: int
    measured_s: float

    def predicted_s(self, device: Device) -> float:
        return float(matmul_s(device, self.dtype, self.batch, self.m, self.n, self.k))


class AttentionTiming(NamedTuple):
    """Fused causal self-attention."""

    dtype: str
    batch_heads: int
    sequence: int
    head_dim: int
    backward: bool
    measured_s: float

    def predicted_s(self, device: Device) -> float:
        sizes = (self.batch_heads, self.sequence, self.sequence, self.head_dim)
        return float(attention_s(device, self.dtype, *sizes, 0.5, fused=True, backward=self.backward))


class CollectiveTiming(NamedTuple):
    kind: str
    group: Group
    recv_bytes: float
    measured_s: float

    @property
    def spans_nodes(self) -> bool:
        return self.group.in_node < self.group.size

    def predicted_s(self, device: Device) -> float:
        latency_s, seconds_per_byte = device_collective_terms(device, self.kind, self.group)
        return latency_s + self.recv_bytes * seconds_per_byte


Timing = StreamTiming | MatmulTiming | AttentionTiming | CollectiveTiming


def median_timings(timings: Iterable[Timing]) -> list[Timing]:
    """One timing for each kernel or collective: the median of its repeats, or the faster of the middle two."""
    repeats = defaultdict(list)
    for timing in timings:
        repeats[type(timing), timing[:-1]].append(timing)
    return [sorted(same, key=lambda timing: timing.measured_s)[(len(same) - 1) // 2] for same in repeats.values()]
