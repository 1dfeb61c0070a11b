"""From a model and a plan to this rank's trainer."""

import atexit
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from planner.errors import InvalidInputError
from planner.loading import load_plan
from planner.plan import Plan
from spmd_runtime.training.group import failing_together, from_all, from_first, joined, launched_ranks
from spmd_runtime.training.initialisation import Initialiser
from spmd_runtime.training.placements import placements
from spmd_runtime.training.trainer import StrPath, Trainer
from spmd_runtime.training.watch import watch_for
from spmd_runtime.training.weights import check_model, model_tiles, tile_from_whole

_until_exit = ExitStack()
atexit.register(_until_exit.close)


def parallelize(
    model: nn.Module,
    plan: Plan | StrPath,
    *,
    weights: StrPath | Trainer | None = None,
    fresh: Sequence[str] = (),
    init: Initialiser | None = None,
    seed: int | None = None,
    device: torch.device | str | None = None,
) -> Trainer:
    """Call it on every rank. It adopts the default process group, or makes the one that torchrun describes.

    `weights` is a safetensors file, a Hugging Face folder or another trainer; without it, the model's own values count.
    `fresh` has the names or globs of tensors that are not to come from the files. What is on the meta device and in no
    file is initialised by its modules' `reset_parameters`, and then by `init`, which gets each module as in `apply`.
    `seed` is for that and for dropout; by default it is rank 0's `torch.initial_seed()`.
    """
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"parallelize needs a torch.nn.Module and then a plan, not {type(model).__name__}.")
    if isinstance(plan, str | Path):
        plan = load_plan(plan)
    if not isinstance(plan, Plan):
        raise InvalidInputError(f"parallelize needs a Plan or its file, not {type(plan).__name__}.")
    check_rank_count(plan)
    device = _until_exit.enter_context(joined(device=None if device is None else torch.device(device)))
    with watch_for(device).guard():
        check_same_plan(plan)
        placed = placements(plan)
        with failing_together():
            check_model(model, placed)
        seed = from_first(torch.initial_seed() if seed is None else seed)
        if isinstance(weights, Trainer):
            check_model(model, weights.placed)
            wholes = ((name, weights.whole(name)) for name in placed)
            tiles = {
                name: tile_from_whole(placed[name], whole, weights.rank, device)
                for name, whole in wholes
                if placed[name].device_of(weights.rank) is not None
            }
        else:
            patterns = [fresh] if isinstance(fresh, str) else fresh
            tiles = model_tiles(model, placed, device, None if weights is None else Path(weights), patterns, init, seed)
        return Trainer(plan, placed, tiles, device, seed, model)


def check_rank_count(plan: Plan) -> None:
    if (planned := plan.program.world_size) != launched_ranks():
        raise InvalidInputError(
            f"The plan is for {planned} devices, but the job has {launched_ranks()}. Start that many ranks, as with "
            f"`torchrun --nproc-per-node {planned}` on one node, or plan again for this job."
        )


def check_same_plan(plan: Plan) -> None:
    ids = from_all(plan.id)
    for rank, other in enumerate(ids):
        if other != ids[0]:
            raise InvalidInputError(
                f"Rank {rank} holds the plan {other}, and rank 0 the plan {ids[0]}. "
                "Plan once, and give every rank that file."
            )
