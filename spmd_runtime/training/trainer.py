"""One rank's part of a model, and the calls of a training loop. Every rank makes the same calls in the same order."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from planner.errors import InvalidInputError, suggestion
from planner.plan import Plan
from spmd_runtime.communication.distributed import Distributed
from spmd_runtime.executor import Executor, Results
from spmd_runtime.training import checkpoints
from spmd_runtime.training.batches import Batches
from spmd_runtime.training.checkpoints import Stateful
from spmd_runtime.training.export import describe, state_items, write_weights
from spmd_runtime.training.gradients import LossScale, global_norm
from spmd_runtime.training.group import failing_together, from_all, from_first
from spmd_runtime.training.optimizers import Factory, build_optimizer, named_groups
from spmd_runtime.training.padding import padded
from spmd_runtime.training.placements import Placement
from spmd_runtime.training.watch import watch_for
from spmd_runtime.training.weights import model_tensors

StrPath = str | os.PathLike[str]
_COMPARED_EVERY = 100
"""The ranks compare their batches in the first call of each kind, and then this rarely."""

logger = logging.getLogger(__name__)


class Trainer:
    """Made by `parallelize`. It holds the weights from then on; the model that they came from is left as it was."""

    def __init__(
        self,
        plan: Plan,
        placed: Mapping[str, Placement],
        tiles: Mapping[str, Tensor],
        device: torch.device,
        seed: int,
        model: nn.Module | None = None,
    ) -> None:
        self.plan, self.device, self.seed = plan, device, seed
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.steps = 0
        """How often `step` has run. It seeds dropout, and a checkpoint restores it."""
        originals = model_tensors(model) if model is not None else {}
        self.placed, self.tiles = placed, dict(tiles)
        self._trained = [
            name for name in placed if placed[name].is_trained and (not originals or originals[name].requires_grad)
        ]
        self._parameters = {
            source.name: nn.Parameter(tiles[source.name], source.name in self._trained)
            for source in plan.graph.parameters
            if source.name in tiles
        }
        self.tiles |= self._parameters
        self._names = WeakTensorKeyDictionary(
            {tensor: name for name, tensor in (*originals.items(), *self.tiles.items())}
        )
        self._description = describe(placed, model)
        self._batches, self._calls = Batches(plan, device), dict[str, int]()
        self._loss_scale = LossScale.for_plan(plan)
        self._parameters_were_taken = False
        self._together = watch_for(device).guard
        self.executor = Executor(plan, Distributed(), device, seed=seed)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's tiles. One may be a float32 master copy, or cut from another view than the model's."""
        self._parameters_were_taken = True
        return iter(self._parameters.items())

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def optimizer(self, factory: Factory, params: Iterable[Any] | None = None, **options: Any) -> Optimizer:
        """`factory(this rank's tiles, **options)`, or a refusal if sharding would change what it computes.

        `params` is what torch's optimizers take, groups included, with the model's parameters, names or globs in it.
        """
        self._require_training("optimizer")
        groups = named_groups(params, self.placed, self._names.get)
        groups = [group | {"params": [name for name in group["params"] if name in self._trained]} for group in groups]
        is_pipelined = self.plan.program.pipeline_ranks > 1
        return build_optimizer(factory, groups, options, self.placed, dict(self.named_parameters()), is_pipelined)

    def step(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """Forward and backward on the global batch. Gives the global loss. Gradients add up, as in `backward`."""
        with self._together():
            return self._train(self._batch("step", args, kwargs))

    def step_share(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """As `step`, from only this rank's share of the batch: the samples that `samples` lists."""
        with self._together():
            return self._train(self._batch("step_share", args, kwargs))

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Tensor:
        """The global loss, without dropout and without gradients."""
        self._require_training("evaluate")
        with self._together():
            loss = self._forward(self._batch("evaluate", args, kwargs)).loss
        assert loss is not None
        return loss

    def infer(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Each output by name, whole on every rank, without dropout."""
        with self._together():
            return self.executor.outputs({self.rank: self._forward(self._batch("infer", args, kwargs))})

    def pad(self, /, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """A short batch or sequence, filled up so that loss and gradients stay the same, or else a refusal."""
        return padded(self._batches.graph, self._batches.named(args, kwargs))

    @property
    def data_ranks(self) -> int:
        """Into how many shares the batch is cut: a DistributedSampler's `num_replicas`."""
        return self._batches.share_count

    @property
    def data_rank(self) -> int:
        """Which share is this rank's. Ranks that work on the same samples have the same number."""
        return self._batches.share_of(self.rank)

    @property
    def samples(self) -> list[int]:
        """The places in the global batch of this rank's share."""
        return list(self._batches.samples_of(self.rank))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """As torch's, with the norm of the whole model's gradient, which it gives."""
        gradients = self._gradients()
        with self._together():
            owned = [gradient for name, gradient in gradients.items() if self.rank in self.placed[name].owners]
            norm = global_norm(owned, float(norm_type), self.device)
        self.scale_gradients((max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def scale_gradients(self, factor: float | Tensor) -> None:
        """After k steps without `zero_grad`, a factor of 1/k makes the sum of their gradients a mean."""
        if gradients := list(self._gradients().values()):
            torch._foreach_mul_(gradients, factor)

    def whole(self, name: str, *, gradient: bool = False) -> Tensor:
        """One parameter or buffer, or its gradient, on every rank's CPU, in the model's shape."""
        placement = next((each for each in self.placed.values() if name in each.names), None)
        if placement is None:
            raise InvalidInputError(f"The model has no tensor {name!r}.{suggestion(name, self.placed)}")
        tile = self.tiles.get(placement.source.name)
        if gradient and tile is not None:
            tile = torch.zeros_like(tile) if tile.grad is None else tile.grad
        with self._together():
            return placement.gather(tile, self.device)

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model on every rank's CPU, for its `load_state_dict`. For a large model, use `export`."""
        return dict(state_items(self._description, self.whole))

    def export(self, path: StrPath, *, as_file: bool = False) -> None:
        """Writes whole weights, one at a time, to a `.safetensors` file or a folder that `from_pretrained` reads."""
        items = state_items(self._description, self.whole)
        with self._together(), failing_together():
            try:
                if self.rank == 0:
                    write_weights(Path(path), self._description, items, as_file)
            finally:
                for _ in items:
                    pass

    def save(self, folder: StrPath, *parts: Stateful, extra: Any = None, keep: int | None = None) -> Path:
        """Adds a checkpoint to the folder: weights, random state, and optimizers, schedulers and the like as `parts`.

        `extra` is plain data that `load` gives back. With `keep`, only that many of the newest checkpoints remain.
        """
        if keep is not None and keep < 1:
            raise InvalidInputError(f"keep is {keep}. Keep at least 1 checkpoint, or leave it out to keep all.")
        on_gpu = torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None
        with self._together():
            notes = {
                **self._description,
                "plan_id": self.plan.id,
                "seed": self.seed,
                "steps": self.steps,
                "extra": extra,
                "generators": from_all((torch.get_rng_state(), on_gpu)),
                "loss_scale": self._loss_scale and asdict(self._loss_scale),
            }
            return checkpoints.save(Path(folder), self.placed, self.tiles, parts, notes, keep)

    def load(self, path: StrPath, *parts: Stateful, missing_ok: bool = False) -> Any:
        """Resumes from a checkpoint, or the newest in a folder, saved under any plan. Gives its `extra`."""
        with self._together():
            if not (found := from_first(checkpoints.latest(Path(path)))):
                if missing_ok:
                    return None
                raise InvalidInputError(f"{path} holds no checkpoint. To start afresh then, pass missing_ok=True.")
            with failing_together():
                notes = checkpoints.load(found, self.placed, self.tiles, parts)
        self.steps = notes["steps"]
        if notes["seed"] != self.seed:
            self.seed = notes["seed"]
            self.executor = Executor(self.plan, Distributed(), self.device, seed=self.seed)
        if self._loss_scale and notes["loss_scale"]:
            self._loss_scale = LossScale(**notes["loss_scale"])
        on_cpu, on_gpu = notes["generators"][self.rank % len(notes["generators"])]
        torch.set_rng_state(on_cpu)
        if on_gpu is not None and self.device.type == "cuda":
            torch.cuda.set_rng_state(on_gpu, self.device)
        return notes["extra"]

    def run(self, batch: Mapping[str, Tensor], executor: Executor | None = None, **options: Any) -> Results:
        """The executor's raw results for a checked batch. Nothing is changed."""
        executor = executor or self.executor
        state = {self.rank: {name: tile.detach() for name, tile in self.tiles.items()}}

        def once(loss_scale: float) -> Results:
            return executor.run(state, executor.feed(batch), step=self.steps, loss_scale=loss_scale, **options)[
                self.rank
            ]

        scaled = self._loss_scale if options.get("backward", True) else None
        return scaled.run(once, self.device) if scaled else once(1.0)

    def _batch(self, kind: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        batch, as_share = self._batches.named(args, kwargs), kind == "step_share"
        count = self._calls[kind] = self._calls.get(kind, 0) + 1
        if self.world_size > 1 and count % _COMPARED_EVERY == 1:
            self._batches.check_agreement(batch, as_share)
        return self._batches.checked(self._batches.from_share(batch) if as_share else batch)

    @torch.no_grad()
    def _train(self, batch: Mapping[str, Tensor]) -> Tensor:
        self._require_training("step")
        results = self.run(batch)
        self.steps += 1
        if self.steps == 2 and self.rank == 0 and not self._parameters_were_taken:
            logger.warning("Nothing updates the weights. Use `trainer.optimizer(...)`, not `model.parameters()`.")
        for name, gradient in results.gradients.items():
            if (parameter := self._parameters[name]).requires_grad:
                parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        for name, value in results.updates.items():
            self.tiles[name].copy_(value)
        assert results.loss is not None
        return results.loss

    def _forward(self, batch: Mapping[str, Tensor]) -> Results:
        updated = [source.name for source in self.plan.graph.buffers if source.update]
        if updated and self.plan.mode == "train":
            raise InvalidInputError(
                f"The plan updates {updated[0]}, so the model was captured in training mode, in which BatchNorm "
                "uses the batch's own statistics. Capture `model.eval()`, plan that with mode='infer', and call "
                "`parallelize(model, that_plan, weights=trainer).infer(...)`."
            )
        results = self.run(batch, backward=False, dropout=False)
        for name, value in results.updates.items():
            self.tiles[name].copy_(value)
        return results

    def _gradients(self) -> dict[str, Tensor]:
        return {name: parameter.grad for name, parameter in self._parameters.items() if parameter.grad is not None}

    def _require_training(self, call: str) -> None:
        if self.plan.mode != "train":
            raise InvalidInputError(f"`{call}` needs a training plan. Use `infer`, or plan with mode='train'.")
