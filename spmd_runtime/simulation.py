"""Runs every rank of a plan in this process, from whole tensors to whole tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from planner.consistency import require_plan
from planner.errors import InvalidInputError
from planner.graph.typed import infer_types
from planner.layouts.exchange import spans_of
from planner.plan import Plan
from planner.program import Port, Program
from spmd_runtime.communication.communicator import Communicator
from spmd_runtime.communication.in_process import InProcess
from spmd_runtime.executor import Executor
from spmd_runtime.given import checked_tensors
from spmd_runtime.reference import trainable
from spmd_runtime.tiles import DTYPES, cut


class Simulation(NamedTuple):
    tensors: dict[str, Tensor]
    disagreements: dict[str, float]
    """For each tensor whose copies differ between ranks, the largest difference."""


def simulate(
    plan: Plan,
    tensors: Mapping[str, Any],
    device: torch.device | str | None = None,
    *,
    seed: int = 0,
    step: int = 0,
) -> dict[str, Tensor]:
    """Each output by name, `grad.<name>` for what needs a gradient, and `update.<name>` for each buffer that changes.

    `tensors` has PyTorch tensors or NumPy arrays for the inputs, parameters and buffers. The run is on `device`, or
    else where the tensors are. Random ops draw the same numbers under every plan.
    """
    return run_all_ranks(plan, tensors, device, seed=seed, step=step).tensors


def chosen_device(device: torch.device | str | None, tensors: object = None) -> torch.device:
    if device is None:
        given = tensors.values() if isinstance(tensors, Mapping) else ()
        return next((each.device for each in given if isinstance(each, Tensor) and each.is_cuda), torch.device("cpu"))
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InvalidInputError(f"The device {str(device)!r} is unknown. Give cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InvalidInputError(f"There is no {device}: PyTorch sees {torch.cuda.device_count()} GPUs. Use cpu.")
    return torch.device(device)


def run_all_ranks(
    plan: Plan,
    tensors: Mapping[str, Any],
    device: torch.device | str | None = None,
    *,
    seed: int = 0,
    step: int = 0,
    exact_random: bool = True,
    communicator: Communicator | None = None,
) -> Simulation:
    require_plan(plan)
    program, device = plan.program, chosen_device(device, tensors)
    given = checked_tensors(plan.graph, tensors, device)
    communicator = communicator or InProcess(program.world_size)
    executor = Executor(plan, communicator, device, seed=seed, exact_random=exact_random, checked=True)
    results = executor.run(executor.shard(given), executor.feed(given), step=step)
    typed, simulation = infer_types(plan.graph), Simulation({}, {})

    def add(key: str, name: str, port: Port, value: int, tiles: Mapping[int, list[Tensor] | None]) -> None:
        whole, difference = _assembled(program, port, value, {rank: each for rank, each in tiles.items() if each})
        whole = whole.reshape(typed.types[name].shape).to(DTYPES[typed.types[name].dtype])
        simulation.tensors[key] = whole + simulation.tensors[key] if key in simulation.tensors else whole
        if difference:
            simulation.disagreements[key] = difference

    def taken(kind: str, name: str) -> dict[int, list[Tensor] | None]:
        held = {rank: getattr(found, kind) for rank, found in results.items()}
        return {rank: [tiles.pop(name)] for rank, tiles in held.items() if name in tiles}

    for name, port in dict(zip(plan.graph.outputs, program.outputs, strict=True)).items():
        add(name, name, port, port.value, {rank: found.outputs.get(port) for rank, found in results.items()})
    for port in program.buffers:
        if port.update is not None:
            add(f"update.{port.name}", port.name, port, port.update, taken("updates", port.name))
    for port in program.parameters:
        if port.gradient is not None:
            add(f"grad.{port.name}", port.name, port, port.gradient, taken("gradients", port.name))
    for port in program.inputs:
        if port.gradient is not None:
            tiles = {rank: found.input_gradients.get(port) for rank, found in results.items()}
            add(f"grad.{port.name}", port.name, port, port.gradient, tiles)
    for source in trainable(plan.graph) if plan.mode == "train" else ():
        if f"grad.{source.name}" not in simulation.tensors:
            simulation.tensors[f"grad.{source.name}"] = torch.zeros_like(given[source.name])
    return simulation


def _assembled(program: Program, port: Port, value: int, tiles: Mapping[int, list[Tensor]]) -> tuple[Tensor, float]:
    """The whole tensor, and the largest difference between two copies of a tile."""
    shape, layout, difference = program.values[value].shape, program.layout_of(value), 0.0
    place = layout.mesh.index((*layout.cut_axes, *layout.partial))
    wholes = [tile.new_zeros(shape) for tile in next(iter(tiles.values()))]
    firsts: dict[int, list[Tensor]] = {}
    for rank, parts in tiles.items():
        device = rank % program.devices
        first = firsts.setdefault(int(place[device]), parts)
        for whole, tile, original in zip(wholes, parts, first, strict=True):
            if first is parts:
                cut(whole, spans_of(layout, shape, device)).add_(tile)
            elif not torch.equal(tile, original):
                gaps = (tile.double() - original.double()).abs().nan_to_num(torch.inf)
                same = (tile == original) | (tile.isnan() & original.isnan())
                difference = max(difference, float(gaps.masked_fill(same, 0).max()))
    return wholes[0] if len(wholes) == 1 else torch.cat(wholes, port.batch_dim or 0), difference
