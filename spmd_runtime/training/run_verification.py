"""Compares one step on the real ranks with the unsharded graph on rank 0."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor

from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.executor import Executor
from spmd_runtime.reference import evaluate
from spmd_runtime.training.group import failing_together, from_all, from_first
from spmd_runtime.training.run_tensors import RunTensors
from spmd_runtime.training.trainer import Trainer
from spmd_runtime.training.weights import tile_from_whole
from spmd_runtime.verification import Verification, check_room, compare


def verify_ranks(trainer: Trainer, batch: Mapping[str, Tensor], given: RunTensors) -> Verification:
    """Outputs, the parameters' gradients and buffer updates, and whether the ranks' copies of each agree."""
    plan, device, rank = trainer.plan, trainer.device, trainer.rank
    with failing_together():
        if rank == 0:
            check_room(plan, device)
    executor = Executor(plan, Distributed(), device, seed=trainer.seed, exact_random=True, checked=True)
    results = trainer.run(batch, executor)
    found, differences = executor.outputs({rank: results}), {}
    for name, placement in trainer.placed.items():
        if not (placement.is_trained or (placement.is_used and getattr(placement.source, "update", None))):
            continue
        kind, tiles = ("grad", results.gradients) if placement.is_trained else ("update", results.updates)
        tile = tiles.pop(name, None)
        whole = placement.gather(tile, device)
        if tile is not None and tile.numel():
            difference = (tile.double() - tile_from_whole(placement, whole, rank, device)).nan_to_num(0.0)
            differences[f"{kind}.{name}"] = float(difference.abs().max())
        if rank == 0:
            found[f"{kind}.{name}"] = whole.to(device)
    everyone = from_all(differences)
    disagreements = {key: max(each.get(key, 0.0) for each in everyone) for key in found}
    verification = None
    with failing_together():
        if rank == 0:
            tensors = {source.name: given.whole(source.name) for source in plan.graph.sources}
            expected = evaluate(plan.graph, tensors, plan.mode == "train", seed=trainer.seed, device=device)
            comparisons = compare(plan, found, {key: expected[key] for key in found}, disagreements)
            verification = Verification(comparisons, trainer.world_size, str(device))
    return cast(Verification, from_first(verification))
