"""Measures the most memory that a step's tensors take, kernels' own temporaries included."""

from itertools import accumulate

import torch

from spmd_runtime.executor import Executor
from spmd_runtime.generation import generate_tensors


def peak_bytes(run, device):
    """Above what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def measured_over_estimate(plan, communicator, device):
    """For a process with one rank. The optimizer's state is taken as estimated."""
    tensors, executor = generate_tensors(plan.graph), Executor(plan, communicator, device)
    state = executor.shard(tensors)

    def step():
        executor.run(state, executor.feed(tensors))

    step()
    held = sum(tile.nbytes for tiles in state.values() for tile in tiles.values())
    return (held + plan.estimate.memory.optimizer_bytes + peak_bytes(step, device)) / plan.estimate.peak_memory_bytes
