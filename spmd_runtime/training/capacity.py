"""What this machine can run."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from planner.plan import Plan
from planner.units import format_bytes

MAX_LOCAL_RANKS = 64
_RANK_HOST_BYTES = 300 * 2**20
_CUDA_CONTEXT_BYTES = 600 * 2**20


@dataclass(frozen=True)
class Capacity:
    kind: str
    """`cuda` or `cpu`."""
    device: str
    count: int
    """The CPU counts as one device, which all ranks share."""
    memory_bytes: int
    """Of each device."""
    max_ranks: int

    def refusal(self, plan: Plan) -> str | None:
        """Why the plan cannot run here, if it cannot."""
        ranks = plan.program.world_size
        way_out = "Run it under torchrun on the cluster that it was planned for, or plan for this machine."
        if ranks > self.max_ranks:
            return f"The plan needs {ranks} ranks, and this machine can start {self.max_ranks}. {way_out}"
        sharing = -(-ranks // self.count)
        overhead_bytes = _CUDA_CONTEXT_BYTES if self.kind == "cuda" else _RANK_HOST_BYTES
        needed_bytes = sharing * (plan.estimate.peak_memory_bytes + overhead_bytes)
        if needed_bytes > self.memory_bytes:
            return (
                f"The plan needs {format_bytes(needed_bytes)} for {sharing} of its ranks on one {self.device}, "
                f"which has {format_bytes(self.memory_bytes)}. {way_out}"
            )
        return None


def local_capacity() -> Capacity:
    """This machine's GPUs, or else its CPU."""
    max_ranks = max(1, min(MAX_LOCAL_RANKS, host_memory_bytes() // _RANK_HOST_BYTES))
    if not (gpus := torch.cuda.device_count()):
        return Capacity("cpu", "cpu", 1, host_memory_bytes(), max_ranks)
    smallest = min(map(torch.cuda.get_device_properties, range(gpus)), key=lambda gpu: gpu.total_memory)
    return Capacity("cuda", smallest.name, gpus, smallest.total_memory, max_ranks)


def host_memory_bytes() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if path.exists() and (text := path.read_text().strip()).isdecimal():
            limits.append(int(text))
    return min(limits)
