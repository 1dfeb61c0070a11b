"""Runs a plan on real ranks with no model at hand, and measures it."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from cost_models.preset_files import matching_presets
from planner.errors import DoesNotFitError, InvalidInputError, RunError
from planner.plan import Plan
from planner.progress import Progress, no_progress
from planner.tensors import TensorType
from spmd_runtime.communication.distributed import backend_for
from spmd_runtime.training.capacity import local_capacity
from spmd_runtime.training.group import failing_together, from_all, is_launched, joined
from spmd_runtime.training.local_ranks import run_on_local_ranks
from spmd_runtime.training.parallelizing import check_rank_count, check_same_plan
from spmd_runtime.training.placements import placements
from spmd_runtime.training.profiling import peak_memory_bytes
from spmd_runtime.training.run_tensors import RunTensors
from spmd_runtime.training.run_verification import verify_ranks
from spmd_runtime.training.tensor_files import write_safetensors
from spmd_runtime.training.trainer import StrPath, Trainer
from spmd_runtime.training.watch import watch_for
from spmd_runtime.training.weights import load_tiles

__all__ = ["RunReport", "local_capacity", "run_plan"]

_OPTIMIZERS: dict[str, tuple[type[torch.optim.Optimizer], dict[str, float]]] = {
    "adamw": (torch.optim.AdamW, {}),
    "sgd": (torch.optim.SGD, {}),
    "sgd_momentum": (torch.optim.SGD, {"momentum": 0.9}),
}


class RunReport(BaseModel):
    steps: int
    losses: list[float]
    """One for each step of a training plan. Every step gets the same batch."""
    step_time_s: float
    """The median on the slowest rank, without the first step if there are more."""
    peak_memory_bytes: int
    """Tensors on the fullest rank."""
    verification: dict[str, Any] | None
    device: str
    backend: str
    ranks: int
    predicted_step_time_s: float
    predicted_peak_memory_bytes: int
    warnings: list[str]


@dataclass(frozen=True)
class _Job:
    plan_json: bytes
    steps: int
    seed: int
    verify: bool
    tensors_path: Path | None
    outputs_path: Path | None
    trace_path: Path | None


def run_plan(
    plan: Plan,
    *,
    steps: int = 3,
    seed: int = 0,
    verify: bool = False,
    tensors_path: StrPath | None = None,
    outputs_path: StrPath | None = None,
    should_stop: Callable[[], bool] | None = None,
    progress: Progress = no_progress,
    trace_path: StrPath | None = None,
) -> RunReport:
    """Starts the plan's ranks on this machine. Under torchrun, call it on every rank instead.

    What the safetensors file at `tensors_path` lacks is generated from the seed. `outputs_path` gets the trained
    weights, or an inference plan's outputs. The optimizer is the plan's, with PyTorch's default settings.
    """
    if steps < 1:
        raise InvalidInputError(f"A run needs at least 1 step, not {steps}.")
    paths = [None if path is None else Path(path).absolute() for path in (tensors_path, outputs_path, trace_path)]
    job = _Job(plan.to_json(), steps, seed, verify, *paths)
    if is_launched():
        check_rank_count(plan)
        return _run_this_rank(job, progress, should_stop)
    if refusal := local_capacity().refusal(plan):
        raise DoesNotFitError(refusal)
    for path in filter(None, paths[1:]):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise InvalidInputError(f"Cannot write {path}. Name a file in a folder that exists and is writable.")
    # Both refuse bad input, seconds sooner than the ranks would.
    placements(plan)
    RunTensors(plan.graph, job.tensors_path, seed)
    return run_on_local_ranks(plan.program.world_size, partial(_run_this_rank, job), progress, should_stop)


def _run_this_rank(job: _Job, progress: Progress, should_stop: Callable[[], bool] | None = None) -> RunReport:
    plan = Plan.model_validate_json(job.plan_json)
    with joined() as device, watch_for(device).guard():
        check_same_plan(plan)
        progress("Loading tensors", 0.05)
        placed = placements(plan)
        with failing_together():
            given = RunTensors(plan.graph, job.tensors_path, job.seed)
            batch = {source.name: given.whole(source.name) for source in plan.graph.inputs}
        tiles = load_tiles(placed, device, given.stored, lambda placement: given.whole(placement.source.name))
        trainer = Trainer(plan, placed, tiles, device, job.seed)
        verification = None
        if job.verify:
            progress("Comparing with one device", 0.1)
            verification = verify_ranks(trainer, batch, given).to_dict()
        step, losses, times_s = _stepper(trainer, batch), [], []
        for number in range(job.steps):
            if should_stop and any(from_all(should_stop())):
                raise RunError("The run was stopped.")
            progress(f"Step {number + 1} of {job.steps}", 0.2 + 0.7 * number / job.steps)
            start = time.perf_counter()
            losses += step()
            times_s.append(time.perf_counter() - start)
        if job.outputs_path:
            progress("Writing the outputs", 0.9)
            _write_outputs(trainer, batch, job.outputs_path)
        # In steps of their own, after the weights are written, because profiling slows them.
        progress("Measuring memory", 0.95)
        peak_bytes = peak_memory_bytes(step, device)
        if device.type == "cpu":
            peak_bytes -= _unread_bytes(plan, batch)
        if job.trace_path:
            with trainer.executor.trace(job.trace_path) if trainer.rank == 0 else nullcontext():
                step()
        figures = from_all((statistics.median(times_s[1:] or times_s), peak_bytes))
        return RunReport(
            steps=job.steps,
            losses=losses,
            step_time_s=max(time_s for time_s, _ in figures),
            peak_memory_bytes=max(size for _, size in figures),
            verification=verification,
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
            backend=backend_for(device),
            ranks=trainer.world_size,
            predicted_step_time_s=plan.estimate.step_time_s,
            predicted_peak_memory_bytes=plan.estimate.peak_memory_bytes,
            warnings=given.warnings + _timing_warnings(plan, device),
        )


def _stepper(trainer: Trainer, batch: dict[str, Tensor]) -> Callable[[], list[float]]:
    """A step that has ended on the device when it returns, and that gives its loss if it has one."""
    factory, options = _OPTIMIZERS[trainer.plan.training.optimizer]
    optimizer = trainer.optimizer(factory, None, **options) if trainer.plan.mode == "train" else None

    def step() -> list[float]:
        if optimizer is None:
            trainer.run(batch, backward=False, dropout=False)
            losses = []
        else:
            losses = [trainer.step(**batch)]
            optimizer.step()
            optimizer.zero_grad()
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
        return [loss.item() for loss in losses]

    return step


def _write_outputs(trainer: Trainer, batch: dict[str, Tensor], path: Path) -> None:
    if trainer.plan.mode == "train":
        trainer.export(path, as_file=True)
        return
    outputs = trainer.infer(**batch)
    types = {
        name: TensorType(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for name, each in outputs.items()
    }
    with failing_together():
        if trainer.rank == 0:
            write_safetensors(path, types, outputs.values())


def _unread_bytes(plan: Plan, batch: dict[str, Tensor]) -> int:
    """The whole batch is in host memory, but only a rank's tiles of it would be on its device."""
    program = plan.program
    read_bytes = dict.fromkeys(batch, 0)
    for port in program.inputs:
        value = program.values[port.value]
        size = program.layout_of(port.value).largest_elements(value.shape) * value.type.item_bytes
        read_bytes[port.name] = max(read_bytes[port.name], size)
    return sum(max(0, tensor.nbytes - read_bytes[name]) for name, tensor in batch.items())


def _timing_warnings(plan: Plan, device: torch.device) -> list[str]:
    on_gpu, warnings = device.type == "cuda", []
    planned, here = plan.cluster.spec.name, torch.cuda.get_device_name(device) if on_gpu else "cpu"
    if not any(map(planned.startswith, (here, *matching_presets(here)))):
        warnings.append(f"The plan is priced for {planned} and ran on {here}, so the times are not comparable.")
    units = torch.cuda.device_count() if on_gpu else os.cpu_count() or 1
    if (local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > units:
        warnings.append(f"{local_ranks} ranks shared {units} {'GPUs' if on_gpu else 'cores'}, which slows them.")
    return warnings
