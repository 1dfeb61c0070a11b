"""Compares a plan's sharded run with plain PyTorch on the unsharded graph: outputs, gradients and buffer updates."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import torch
from torch import Tensor

from planner.consistency import require_plan
from planner.errors import DoesNotFitError
from planner.graph.typed import infer_types
from planner.plan import Plan
from planner.units import format_bytes
from spmd_runtime.generation import generate_tensors
from spmd_runtime.reference import evaluate
from spmd_runtime.simulation import chosen_device, run_all_ranks
from spmd_runtime.training.capacity import host_memory_bytes

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
"""For the narrowest float type in the program."""
NOISE_SHARE = 0.01
"""A gradient that is zero in exact arithmetic is all rounding, so each is measured against at least this share of the
largest."""


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    """The norm of the difference over the norm of the reference; for integers, the share that differ."""
    tolerance: float
    copies_agree: bool

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def problem(self) -> str | None:
        if not self.copies_agree:
            return "its copies on different ranks differ"
        if math.isinf(self.error):
            return "it has a NaN or a stray infinity; if the model needs particular inputs, give them"
        return None if self.error <= self.tolerance else "it differs"


@dataclass(frozen=True)
class Verification:
    tensors: tuple[Comparison, ...]
    ranks: int
    device: str

    @property
    def ok(self) -> bool:
        return all(tensor.ok for tensor in self.tensors)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def worst(self) -> Comparison:
        return max(self.tensors, key=lambda tensor: (not tensor.ok, tensor.error))

    @property
    def summary(self) -> str:
        matching, worst = sum(tensor.ok for tensor in self.tensors), self.worst
        return (
            f"{matching} of {len(self.tensors)} tensors match the unsharded model, with {self.ranks} ranks on "
            f"{self.device}. The largest relative error is {worst.error:.1e}, in {worst.name}."
        )

    def to_dict(self) -> dict[str, Any]:
        """For JSON, where an infinite error is null."""
        tensors = [
            asdict(each) | {"error": each.error if math.isfinite(each.error) else None, "ok": each.ok}
            for each in self.tensors
        ]
        worst = tensors[self.tensors.index(self.worst)]
        return {
            "ok": self.ok,
            "max_error": worst["error"],
            "ranks": self.ranks,
            "device": self.device,
            "tensors": tensors,
        }


def verify(
    plan: Plan, seed: int = 0, tensors: Mapping[str, Any] | None = None, device: torch.device | str | None = None
) -> Verification:
    """What `tensors` lacks is generated from the seed."""
    require_plan(plan)
    device, tensors = chosen_device(device, tensors), tensors or {}
    check_room(plan, device)
    sources = plan.graph.sources
    lacking = [each.name for each in sources if tensors.keys().isdisjoint((each.name, *getattr(each, "aliases", ())))]
    tensors = {**generate_tensors(plan.graph, seed, lacking), **tensors}
    # By default a GPU runs float32 convolutions with 10 bits of precision, and rounds each split differently.
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        found = run_all_ranks(plan, tensors, device, seed=seed)
        expected = evaluate(plan.graph, tensors, plan.mode == "train", seed=seed, device=device)
    return Verification(
        compare(plan, found.tensors, expected, found.disagreements), plan.program.world_size, str(device)
    )


def compare(
    plan: Plan, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], disagreements: Mapping[str, float]
) -> tuple[Comparison, ...]:
    tolerance = max((TOLERANCES.get(value.dtype, 0.0) for value in plan.program.values), default=0.0)
    scales = {name: _root_mean_square(tensor) for name, tensor in expected.items()}
    noise = NOISE_SHARE * max((scale for name, scale in scales.items() if name.startswith("grad.")), default=0.0)
    comparisons = []
    for name, wanted in expected.items():
        scale = max(scales[name], noise if name.startswith("grad.") else 0.0)
        allowed = tolerance if wanted.is_floating_point() or tolerance > TOLERANCES["float32"] else 0.0
        # Atomic additions on a GPU let copies differ in their last bits.
        agree = disagreements.get(name, 0.0) <= (allowed * scale if wanted.is_cuda else 0.0)
        comparisons.append(Comparison(name, _error(found[name], wanted, scale), allowed, agree))
    return tuple(comparisons)


def _root_mean_square(tensor: Tensor) -> float:
    finite = tensor.nan_to_num(0.0, 0.0, 0.0) if tensor.is_floating_point() else tensor.double()
    return float(torch.linalg.vector_norm(finite, dtype=torch.float64)) / math.sqrt(max(tensor.numel(), 1))


def _error(found: Tensor, wanted: Tensor, scale: float) -> float:
    """Infinities must match, and a NaN proves nothing, so it fails even where the reference has one."""
    if not wanted.is_floating_point():
        return float((found != wanted).sum()) / max(wanted.numel(), 1)
    difference = (found.to(torch.promote_types(found.dtype, torch.float32)) - wanted).masked_fill_(found == wanted, 0)
    if not difference.isfinite().all():
        return math.inf
    distance = _root_mean_square(difference)
    return distance / scale if scale else distance


def _free_host_bytes() -> int:
    return min(int(psutil.virtual_memory().available), host_memory_bytes())


def check_room(plan: Plan, device: torch.device) -> None:
    typed, memory = infer_types(plan.graph), plan.estimate.memory
    sources = sum(source.type.bytes for source in plan.graph.sources)
    results = [node.rule.result.bytes for node in typed.nodes.values() if not node.rule.is_view] or [0]
    reference = 3 * sources + (sum(results) if plan.mode == "train" else 0) + 4 * max(results)
    ranks = plan.program.world_size * (plan.estimate.peak_memory_bytes - memory.optimizer_bytes)
    needed = sources + max(reference, ranks + sources)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _free_host_bytes()
    if needed > free:
        raise DoesNotFitError(
            f"Verifying runs all {plan.program.world_size} ranks and the unsharded model on one device. That needs "
            f"about {format_bytes(needed)}, and {device} has {format_bytes(free)} free. Verify a plan for the same "
            "model with fewer layers, a smaller batch or fewer devices."
        )
