"""What every rank of a calibration does: time the probes, then fit the cost model's constants to the times."""

import itertools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from cost_models import Cluster, Device, preset
from cost_models.cluster import GIB
from cost_models.fitting import fit_kernels, fit_links, relative_errors, rounded
from cost_models.preset_files import matching_presets
from cost_models.timings import CollectiveTiming, Timing, median_timings
from planner.errors import InvalidInputError
from planner.progress import Progress
from spmd_runtime.calibration.kernel_probes import KernelProbes
from spmd_runtime.calibration.link_probes import LinkProbes, groups_to_time
from spmd_runtime.calibration.stopwatch import Stopwatch
from spmd_runtime.training.capacity import host_memory_bytes


@dataclass(frozen=True)
class Effort:
    """How long and how large the probes are."""

    dtype: str
    """The dtype that this kind of device mostly trains in."""
    passes: int
    """Each probe runs once in each pass, and its median counts, so a disturbance of some seconds does no harm."""
    batch_s: float
    batches: int
    longest_kernel_s: float
    longest_collective_s: float
    largest_tensor_bytes: int
    overlap_matmul_side: int


EFFORTS = {
    # From 32 MiB on, every CPU tensor is fresh memory from the kernel, whose page faults no single rate describes.
    "cpu": Effort("float32", 3, 0.02, 3, 0.03, 0.01, 2**24, 256),
    "cuda": Effort("bfloat16", 1, 0.002, 5, 0.01, 0.01, 2**29, 2048),
}
_SUSTAINED_S = 8.0
_BUSY_SHARE = 0.1
# The elementwise chain holds about this many tensors of the largest size; twice as many fit.
_LARGEST_TENSORS_IN_MEMORY = 32


@dataclass(frozen=True)
class Measurements:
    kernels: list[Timing]
    collectives: list[CollectiveTiming]
    sustained_share: float
    overlap_cost: float | None
    stolen_share: float
    """How much of the ranks' time on their cores other work took."""


@dataclass(frozen=True)
class StartingPoint:
    """What is known of a device before any timing."""

    name: str
    memory_bytes: int
    preset: str
    peak_is_known: bool
    """Whether the preset's data sheet is this very device's."""


def calibrate_rank(device: torch.device, effort: Effort, progress: Progress) -> Cluster:
    """Call on every rank of the default process group. All of them get the same cluster."""
    devices_per_node = _devices_per_node()
    nodes = dist.get_world_size() // devices_per_node
    measurements = measure(device, devices_per_node, effort, progress)
    progress("Fitting", 0.97)
    start = _starting_point(device, devices_per_node)
    shared = [fit_device(start, measurements, effort.dtype)]
    dist.broadcast_object_list(shared, src=0, device=device)
    progress("Done", 1.0)
    return Cluster(device=shared[0], nodes=nodes, devices_per_node=devices_per_node)


def measure(device: torch.device, devices_per_node: int, effort: Effort, progress: Progress) -> Measurements:
    stopwatch = Stopwatch(device, effort.batch_s, effort.batches)
    free_bytes = (
        torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else host_memory_bytes() // devices_per_node
    )
    largest_bytes = min(effort.largest_tensor_bytes, free_bytes // _LARGEST_TENSORS_IN_MEMORY)
    largest_bytes = -int(stopwatch.slowest(-largest_bytes))  # The least of any rank: all must climb the same ladders.
    kernels = KernelProbes(stopwatch, effort.dtype, effort.longest_kernel_s, largest_bytes)
    links = LinkProbes(stopwatch, devices_per_node, effort.longest_collective_s, largest_bytes)
    # Connecting also sets up the allocator as for a run, which changes the kernels' times.
    links.communicator.connect([], [], device)
    groups = groups_to_time(dist.get_world_size() // devices_per_node, devices_per_node)
    one_pass: list[tuple[str, Callable[[], Iterator[Timing]]]] = [
        ("Elementwise kernels", kernels.streams),
        ("Matmuls", kernels.matmuls),
        ("Matmuls in other dtypes", kernels.other_dtypes),
        ("Attention", kernels.attentions),
        *((_stage_name(group.size, group.in_node), partial(links.collectives, group)) for group in groups),
    ]
    stages = one_pass * effort.passes
    timings: list[Timing] = []
    stolen_shares = []
    for index, (stage, probe) in enumerate(stages):
        progress(stage, 0.85 * index / len(stages))
        stolen_shares.append(stopwatch.stolen_share())
        for count, timing in enumerate(probe(), 1):
            timings.append(timing)
            # A ladder's length is known only at its end.
            progress(stage, 0.85 * (index + count / (count + 10)) / len(stages))
    timings = median_timings(timings)
    progress("Overlap and sustained load", 0.85)
    return Measurements(
        kernels=[timing for timing in timings if not isinstance(timing, CollectiveTiming)],
        collectives=[timing for timing in timings if isinstance(timing, CollectiveTiming)],
        stolen_share=float(np.mean(stolen_shares)),
        overlap_cost=links.overlap_cost(effort.dtype, effort.overlap_matmul_side) if groups else None,
        # A CPU's probes run without rests, so its rates are sustained ones already.
        sustained_share=kernels.sustained_share(_SUSTAINED_S) if device.type == "cuda" else 1.0,
    )


def fit_device(start: StartingPoint, measured: Measurements, dtype: str) -> Device:
    """The device that explains the measurements, with a note of how well it does and of what was not measured."""
    rested = preset(start.preset).replace(sustained_share=1)
    device = fit_kernels(rested, measured.kernels, dtype, peak_is_known=start.peak_is_known)
    device = fit_links(device, measured.collectives)
    notes = [f"Measured with PyTorch {torch.__version__}.", _fit_quality("kernels", device, measured.kernels)]
    if measured.collectives:
        notes.append(_fit_quality("collectives", device, measured.collectives))
    for spans_nodes, links in ((False, "inside a node"), (True, "between nodes")):
        if not any(timing.spans_nodes == spans_nodes for timing in measured.collectives):
            notes.append(f"Links {links} were not measured: they are the {start.preset} preset's.")
    if measured.stolen_share > _BUSY_SHARE:
        notes.append(
            f"The cores were shared: ranks lost {measured.stolen_share:.0%} of their time to other work. "
            "Unless training shares them too, calibrate again on the idle machine."
        )
    return device.replace(
        name=f"{start.name} (calibrated)",
        note=" ".join(notes),
        memory_gib=rounded(start.memory_bytes / GIB),
        sustained_share=rounded(measured.sustained_share),
        overlap_cost=device.overlap_cost if measured.overlap_cost is None else rounded(measured.overlap_cost),
    )


def _devices_per_node() -> int:
    # A node is what one torchrun started; without torchrun, a host.
    nodes: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(nodes, os.environ.get("GROUP_RANK", socket.gethostname()))
    counts = [len(list(ranks)) for _, ranks in itertools.groupby(nodes)]
    if len(set(counts)) > 1 or len(counts) != len(set(nodes)):
        raise InvalidInputError(
            "Calibration needs the same number of ranks on every node, numbered node by node. "
            "Give every node's torchrun the same --nproc-per-node."
        )
    return counts[0]


def _fit_quality(what: str, device: Device, timings: Sequence[Timing]) -> str:
    return f"Median error on {len(timings)} {what}: {np.median(np.abs(relative_errors(device, timings))):.0%}."


def _stage_name(size: int, in_node: int) -> str:
    return f"Collectives of {size} ranks {'in one node' if size == in_node else 'across nodes'}"


def _starting_point(device: torch.device, devices_per_node: int) -> StartingPoint:
    if device.type == "cpu":
        return StartingPoint("cpu", host_memory_bytes() // devices_per_node, "cpu", peak_is_known=False)
    name = torch.cuda.get_device_name(device)
    memory_bytes = torch.cuda.get_device_properties(device).total_memory
    if len(known := matching_presets(name)) == 1:
        return StartingPoint(known[0], memory_bytes, known[0], peak_is_known=True)
    # Data-centre modules sit behind a switch; any other card is taken to be on PCIe.
    like = "mi300x" if "Instinct" in name else "a100-80gb" if "SXM" in name else "l40s"
    return StartingPoint(name, memory_bytes, like, peak_is_known=False)
