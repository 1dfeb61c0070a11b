"""Which rank holds which part of each parameter and buffer."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from planner.errors import InvalidInputError
from planner.graph.schema import Buffer, Parameter
from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.plan import Plan
from spmd_runtime.tiles import DTYPES, slices
from spmd_runtime.training.group import wire_device
from spmd_runtime.training.regions import Box, Region, regions


@dataclass(frozen=True)
class Placement:
    source: Parameter | Buffer
    view_shape: tuple[int, ...]
    """The shape that the layout cuts."""
    dtype: torch.dtype
    """Of the tiles, which may be float32 master copies."""
    layout: Layout
    first_ranks: tuple[int, ...]
    """The rank of device 0 on each pipeline rank that holds it."""
    is_used: bool = True
    is_trained: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.source.name, *self.source.aliases)

    @property
    def is_whole(self) -> bool:
        """Whether its holders have it just as the model does."""
        return self.view_shape == self.source.shape and math.prod(self.layout.counts) == 1

    def device_of(self, rank: int) -> int | None:
        """The rank's place in the layout's mesh, if it holds a tile."""
        device = rank % self.layout.mesh.size
        return device if rank - device in self.first_ranks else None

    def box(self, rank: int) -> Box:
        return self.layout.box(self.view_shape, rank % self.layout.mesh.size)

    def tile_shape(self, rank: int) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.box(rank))

    def regions(self, rank: int) -> list[Region]:
        return regions(self.source.shape, self.view_shape, self.box(rank))

    def is_later_term(self, rank: int) -> bool:
        """Of the terms of a partial sum, the first is the whole value and the others are zero."""
        return bool(self.layout.mesh.index(self.layout.partial)[rank % self.layout.mesh.size])

    @cached_property
    def owners(self) -> tuple[int, ...]:
        """One rank for each distinct tile. Together they hold every element once."""
        devices = self.layout.mesh.groups(self.layout.cut_axes)[0]
        return tuple(self.first_ranks[0] + int(device) for device in devices)

    def gather(self, tile: Tensor | None, device: torch.device) -> Tensor:
        """The whole tensor on every rank's CPU, from tiles shaped like this one's. All ranks must call it."""
        whole = torch.empty(self.view_shape, dtype=self.dtype, device="cpu")
        for owner in self.owners:
            part = torch.empty(self.tile_shape(owner), dtype=self.dtype, device=wire_device(device))
            if owner == dist.get_rank():
                assert tile is not None
                part.copy_(tile.detach())
            if part.numel():
                dist.broadcast(part.view(-1).view(torch.uint8), owner)
                whole[slices(self.box(owner))] = part
        return whole.view(self.source.shape)


def placements(plan: Plan) -> dict[str, Placement]:
    """In the graph's order. Rank 0 keeps what the program never reads, so that saved weights are complete."""
    program = plan.program
    ports = {port.name: port for port in (*program.parameters, *program.buffers)}
    sources: tuple[Parameter | Buffer, ...] = (*plan.graph.parameters, *plan.graph.buffers)
    found = {}
    for source in sources:
        if port := ports.get(source.name):
            value, layout = program.values[port.value], program.layout_of(port.value)
            if layout.partial and plan.mode == "train":
                raise InvalidInputError(
                    f"{source.name} is pinned as a partial sum, and an optimizer cannot update its terms one by one. "
                    "`shardwright verify` runs this plan; to train, remove that pin."
                )
            first_ranks = tuple(sorted({stage % program.pipeline_ranks * program.devices for stage in port.stages}))
            found[source.name] = Placement(
                source, value.shape, DTYPES[value.dtype], layout, first_ranks, is_trained=port.gradient is not None
            )
        else:
            alone = Layout.replicated(Mesh((1,)), len(source.shape))
            found[source.name] = Placement(source, source.shape, DTYPES[source.dtype], alone, (0,), is_used=False)
    return found
