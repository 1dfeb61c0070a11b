"""Matches a step's arguments to the plan's inputs, whole or as each rank's own share."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from planner.errors import InvalidInputError, suggestion
from planner.frontends.pytorch.calling import map_tensors
from planner.graph.dims import Dims
from planner.graph.typed import TypedGraph, infer_types
from planner.plan import Plan
from planner.program import Port
from spmd_runtime.given import checked_tensor
from spmd_runtime.tiles import DTYPES
from spmd_runtime.training.group import from_all, wire_device
from spmd_runtime.training.weights import fingerprint


class Batches:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, self._program, self._device = plan, plan.program, device
        self._inputs = {source.name: source for source in plan.graph.inputs}

    @cached_property
    def graph(self) -> TypedGraph:
        return infer_types(self._plan.graph)

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Positional tensors fill the inputs in order. Containers are opened, and one dict may hold the whole batch."""
        if len(args) == 1 and isinstance(only := args[0], Mapping) and not only.keys().isdisjoint(self._inputs):
            args, kwargs = (), {**only, **kwargs}
        found: dict[str, Tensor] = {}
        for name, item in kwargs.items():
            found |= _tensors_in(name, item)
        free = [name for name in self._inputs if name not in found]
        for position, item in enumerate(args):
            tensors = _tensors_in(f"argument {position}", item)
            if len(tensors) > len(free):
                raise InvalidInputError(f"Too many tensors: the plan's inputs are {', '.join(self._inputs)}.")
            # The keys of a dict may come in any order.
            root = free[0].partition(".")[0] if free else ""
            by_path = {root + name.removeprefix(f"argument {position}"): tensor for name, tensor in tensors.items()}
            found |= by_path if by_path.keys() <= set(free) else dict(zip(free, tensors.values(), strict=False))
            free = [name for name in free if name not in found]
        if unknown := [name for name in found if name not in self._inputs]:
            raise InvalidInputError(
                f"The plan has no input {unknown[0]!r}, only {', '.join(self._inputs)}.{suggestion(unknown[0], free)} "
                "Leave it out, or capture the model with it and plan again."
            )
        if free:
            raise InvalidInputError(f"The input {free[0]} is missing. The plan takes {', '.join(self._inputs)}.")
        return {name: found[name] for name in self._inputs}

    def checked(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        for name, tensor in tensors.items():
            planned = self._inputs[name].shape
            if tensor.shape != planned:
                is_short = tensor.ndim == len(planned) and all(map(int.__le__, tensor.shape, planned))
                raise InvalidInputError(
                    f"{name} has the shape {list(tensor.shape)}, but the plan is for {list(planned)}. Plan again for "
                    "this shape" + ", or fill the batch up with `trainer.pad`." * is_short + "." * (not is_short)
                )
        return {name: checked_tensor(self._inputs[name], tensor, name) for name, tensor in tensors.items()}

    def check_agreement(self, tensors: Mapping[str, Tensor], as_shares: bool) -> None:
        """Ranks that split one sample's work between them would otherwise compute nonsense, and no error."""
        share = self.share_of(dist.get_rank()) if as_shares else 0
        everyone = from_all((share, [fingerprint(tensor) for tensor in tensors.values()]))
        first: dict[tuple[str, int], tuple[int, int | None]] = {}
        for rank, (share, prints) in enumerate(everyone):
            for name, found in zip(tensors, prints, strict=True):
                other, expected = first.setdefault(
                    (name, share * (as_shares and name in self._batch_dims)), (rank, found)
                )
                if found != expected:
                    rule = (
                        "Ranks with the same `trainer.data_rank` must pass the same share."
                        if as_shares
                        else "Every rank must pass the same global batch; for a share each, use `trainer.step_share`."
                    )
                    raise InvalidInputError(f"Ranks {other} and {rank} were given different values of {name}. {rule}")

    @property
    def share_count(self) -> int:
        return len(self._shares)

    def share_of(self, rank: int) -> int:
        return self._share_of_device[rank % self._program.devices]

    def samples_of(self, rank: int) -> tuple[int, ...]:
        return self._shares[self.share_of(rank)]

    def from_share(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors of the global shape in which at least the samples that this rank reads are filled in."""
        rank = dist.get_rank()
        samples, result = torch.tensor(self.samples_of(rank), dtype=torch.int64), dict(tensors)
        for name, dim in self._batch_dims.items():
            source = self._inputs[name]
            shape = (*source.shape[:dim], len(samples), *source.shape[dim + 1 :])
            if tensors[name].shape != shape:
                raise InvalidInputError(
                    f"{name} has the shape {list(tensors[name].shape)}, but this rank's share is {list(shape)}."
                )
            share = checked_tensor(source.model_copy(update={"shape": shape}), tensors[name], name)
            if name not in self._exchanged:
                # Pages that nothing writes take no memory.
                whole = torch.empty(source.shape, dtype=DTYPES[source.dtype], device=share.device)
                result[name] = whole.index_copy_(dim, samples.to(share.device), share)
                continue
            result[name] = torch.zeros(source.shape, dtype=DTYPES[source.dtype], device=wire_device(self._device))
            if rank == self._share_of_device.index(self.share_of(rank)):
                result[name].index_copy_(dim, samples.to(result[name].device), share.to(result[name].device))
            dist.all_reduce(result[name].view(-1).view(torch.uint8))
        return result

    @cached_property
    def _batch_dims(self) -> dict[str, int]:
        dims = Dims(self.graph).batch.of
        if not (found := {name: dims[name] for name in self._inputs if name in dims}):
            raise InvalidInputError("The plan's inputs have no batch dim, so there are no shares. Use `trainer.step`.")
        return found

    @cached_property
    def _samples_by_device(self) -> list[tuple[int, ...]]:
        """As the largest input that goes by micro-batch is cut. What a rank reads beyond that is exchanged."""
        ports = [port for port in self._program.inputs if port.name in self._batch_dims]
        leading = max(ports, key=lambda port: (port.batch_dim is not None, self._inputs[port.name].type.bytes))
        return [self._samples_read(leading, device) for device in range(self._program.devices)]

    @cached_property
    def _shares(self) -> list[tuple[int, ...]]:
        distinct = sorted(set(self._samples_by_device))
        everything = tuple(sorted({sample for share in distinct for sample in share}))
        return distinct if sum(map(len, distinct)) == len(everything) else [everything]

    @cached_property
    def _share_of_device(self) -> list[int]:
        numbers = {share: number for number, share in enumerate(self._shares)}
        return [numbers.get(samples, 0) for samples in self._samples_by_device]

    @cached_property
    def _exchanged(self) -> set[str]:
        """The inputs of which some rank reads more than its share, as of labels that are counted once per step."""
        return {
            port.name
            for port in self._program.inputs
            if port.name in self._batch_dims
            for device in range(self._program.devices)
            if not set(self._samples_read(port, device)) <= set(self.samples_of(device))
        }

    def _samples_read(self, port: Port, device: int) -> tuple[int, ...]:
        dim, shape = self._batch_dims[port.name], self._program.values[port.value].shape
        start, stop = self._program.layout_of(port.value).box(shape, device)[dim]
        parts = 1 if port.batch_dim is None else self._program.micro_batches
        return tuple(part * shape[dim] + sample for part in range(parts) for sample in range(start, stop))


def _tensors_in(name: str, item: Any) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    map_tensors(found.setdefault, name, torch.from_numpy(item.copy()) if isinstance(item, np.ndarray) else item)
    if not found and item is not None:
        raise InvalidInputError(
            f"{name} is {item!r:.40}, not a tensor. Other arguments were fixed at capture, so leave it out."
        )
    return found
