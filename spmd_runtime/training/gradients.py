"""What needs all ranks' gradients at once: their norm, and float16's loss scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from planner.errors import InvalidInputError
from planner.plan import Plan
from spmd_runtime.executor import Results
from spmd_runtime.training.group import wire_device

_GROWTH_STEPS = 1000
_LARGEST_SCALE = 2.0**24


def global_norm(tiles: Sequence[Tensor], norm_type: float, device: torch.device) -> Tensor:
    """Of the tiles of all ranks together, which must hold each element once. Every rank gets the very same number."""
    if not norm_type > 0:
        raise InvalidInputError(f"norm_type is {norm_type}. It must be above 0.")
    norms = [torch.zeros((), device=device)]
    for dtype in dict.fromkeys(tile.dtype for tile in tiles):
        alike = [tile for tile in tiles if tile.dtype == dtype and tile.numel()]
        norms += torch._foreach_norm(alike, norm_type, torch.promote_types(dtype, torch.float32)) if alike else []
    local = torch.stack(norms).to(wire_device(device), torch.float64)
    if math.isinf(norm_type):
        # A backend's maximum may drop a NaN.
        dist.all_reduce(total := local.max().nan_to_num(math.inf, math.inf), dist.ReduceOp.MAX)
        return total.to(device, torch.float32)
    dist.all_reduce(total := local.pow(norm_type).sum())
    return total.pow(1 / norm_type).to(device, torch.float32)


@dataclass
class LossScale:
    """Keeps float16 gradients from vanishing. A step that overflows is not skipped, but rerun at half the scale."""

    scale: float = 2.0**15
    good_steps: int = 0

    @classmethod
    def for_plan(cls, plan: Plan) -> "LossScale | None":
        program = plan.program
        if plan.mode != "train" or all(value.dtype != "float16" for value in program.values):
            return None
        return cls()

    def run(self, step: Callable[[float], Results], device: torch.device) -> Results:
        while True:
            results = step(self.scale)
            gradients = list(results.gradients.values())
            overflowed = not global_norm(gradients, math.inf, device).isfinite()
            # No scale cures a forward that overflows.
            if not overflowed or self.scale <= 1 or results.loss is None or not results.loss.isfinite():
                break
            self.scale, self.good_steps = self.scale / 2, 0
            del results, gradients
        if gradients:
            torch._foreach_mul_(gradients, 1 / self.scale)
        self.good_steps += 1
        if self.good_steps % _GROWTH_STEPS == 0:
            self.scale = min(2 * self.scale, _LARGEST_SCALE)
        return results
