"""Measures the tensor memory of a step, and traces it."""

import gc
import itertools
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from planner.errors import InvalidInputError


def peak_memory_bytes(step: Callable[[], object], device: torch.device, trace_path: Path | None = None) -> int:
    """The most that tensors take on the device during `step`, those from before it included."""
    on_gpu = device.type == "cuda"
    gc.collect()
    held_bytes = 0 if on_gpu else _live_cpu_bytes()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (on_gpu and trace_path is not None)]
    with profile(activities=activities, profile_memory=not on_gpu, acc_events=False) as profiler:
        step()
        if on_gpu:
            torch.cuda.synchronize(device)
    if on_gpu:
        peak_bytes = torch.cuda.max_memory_allocated(device)
    else:
        # PyTorch keeps no count for the CPU, but its profiler reports each allocation and release.
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        peak_bytes = max(itertools.accumulate((event.nbytes() for event in events), initial=held_bytes))
    if trace_path:
        try:
            profiler.export_chrome_trace(str(trace_path))
        except OSError as error:
            raise InvalidInputError(f"Cannot write {trace_path}: {error.strerror}.") from None
    return peak_bytes


def _live_cpu_bytes() -> int:
    tensors = (item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
