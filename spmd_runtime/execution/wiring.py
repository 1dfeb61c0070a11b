"""Who talks to whom in a program."""

from collections.abc import Iterator
from functools import lru_cache

from planner.layouts.mesh import Mesh
from planner.program import Compute, Move, Program, SendRecv
from spmd_runtime.communication.communicator import Channel, Group
from spmd_runtime.communication.moves import device_groups


def kernel_axes(program: Program, kernel: int) -> tuple[Mesh, tuple[int, ...]]:
    entry = program.kernels[kernel]
    return program.layouts[entry.writes].mesh, entry.stat_axes or entry.dispatch_axes


def move_axes(program: Program, move: Move) -> tuple[Mesh, tuple[int, ...]]:
    return program.layouts[move.parts[0].source].mesh, move.axes


@lru_cache(maxsize=4096)
def group_by_device(mesh: Mesh, axes: tuple[int, ...]) -> dict[int, Group]:
    return {device: group for group in device_groups(mesh, axes) for device in group}


def holders(program: Program, stages: tuple[int, ...]) -> tuple[int, ...]:
    """The pipeline ranks of some stages."""
    return tuple(sorted({stage % program.pipeline_ranks for stage in stages}))


def column(program: Program, pipeline_ranks: tuple[int, ...], device: int) -> Group:
    """The ranks that are the same device of their pipeline ranks."""
    return tuple(pipeline_rank * program.devices + device for pipeline_rank in pipeline_ranks)


def all_groups(program: Program) -> Iterator[Group]:
    """Each set of axes adds at most one entry for every rank, so this grows no faster than the device count."""
    used: dict[tuple[int, Mesh, tuple[int, ...]], None] = {}
    for number, stage in enumerate(program.stages):
        steps, pipeline_rank = (*stage.forward, *stage.backward), number % program.pipeline_ranks
        used[pipeline_rank, Mesh((program.devices,)), (0,)] = None
        for step in steps:
            if isinstance(step, Move):
                used[pipeline_rank, *move_axes(program, step)] = None
            elif isinstance(step, Compute):
                used[pipeline_rank, *kernel_axes(program, step.kernel)] = None
    for pipeline_rank, mesh, axes in used:
        for group in device_groups(mesh, axes) if axes else ():
            yield tuple(pipeline_rank * program.devices + device for device in group)
    shared = (holders(program, port.stages) for port in program.parameters if port.gradient is not None)
    for pipeline_ranks in dict.fromkeys((tuple(range(program.pipeline_ranks)), *shared)):
        if len(pipeline_ranks) > 1:
            yield from (column(program, pipeline_ranks, device) for device in range(program.devices))


def channel_of(program: Program, step: SendRecv, device: int) -> Channel:
    earlier, later = column(program, (step.previous, step.next), device)
    return Channel(later, earlier, True) if step.direction == "backward" else Channel(earlier, later, False)


def all_channels(program: Program) -> list[Channel]:
    sends = (step for step in program.steps() if isinstance(step, SendRecv) and step.role == "send")
    distinct = {(step.previous, step.next, step.direction): step for step in sends}.values()
    return [channel_of(program, step, device) for step in distinct for device in range(program.devices)]
