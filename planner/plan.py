"""The plan: one self-contained JSON document that can be run, explained, re-priced and compared."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from cost_models import Cluster
from planner.files import write_atomically
from planner.graph.schema import Graph
from planner.program import Program
from planner.request import Recipe, Training
from planner.schema import Schema

FORMAT_VERSION = 1
PLANNER_VERSION = "1"
"""Raised whenever the same request may give another plan, so that a service does not serve an old answer."""

Phase = Literal["forward", "backward", "update"]
CollectiveKind = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "exchange", "halo", "send_recv"]


@dataclass(frozen=True, slots=True)
class Notations:
    """A layout in each notation that can express it. `paddle`, `dtensor` and `hlo` can be given back as pins."""

    layout: int
    """Its place in `program.layouts`."""
    text: str
    cuts: tuple[int, ...]
    hlo: str | None
    paddle: dict[str, Any] | None
    dtensor: dict[str, Any] | None


@dataclass(frozen=True, slots=True)
class OpPlan:
    op: str
    strategy: tuple[tuple[int, ...], ...]
    """Cut counts per input."""
    repeat: int
    """Devices that compute the same thing."""
    stage: int
    inputs: tuple[Notations, ...]
    output: Notations
    local_shape: tuple[int, ...]
    """Of the largest tile of the result, for one micro-batch."""
    time_s: float
    """Its kernels on one device in one training step: forward, backward and recomputation."""
    recomputed: bool
    block: int | None
    """Which of the graph's repeated blocks it is in."""
    template: str
    """The first op that repeats as this one, or its own name."""


@dataclass(frozen=True, slots=True)
class TensorPlan:
    """How an input, parameter or buffer is held."""

    kind: Literal["input", "parameter", "buffer"]
    shape: tuple[int, ...]
    """The shape that the layout cuts: a micro-batch of an input, and perhaps another view of a parameter."""
    layout: Notations
    stages: tuple[int, ...]
    zero: int
    """The ZeRO level: 1 spreads the optimizer state, 2 also the gradient, and 3 also the weight."""
    zero_degree: int
    regathered: bool
    """The gathered weight is freed after the forward, and gathered again for the backward."""


@dataclass(frozen=True, slots=True)
class Collective:
    kind: CollectiveKind
    phase: Phase
    tensor: str
    """For a bucket, the first of `tensors`."""
    tensors: tuple[str, ...]
    group_size: int
    max_recv_bytes: int
    """The most that any device receives in one run of it."""
    stage: int
    runs: int
    """Per training step."""
    time_s: float
    """Of one run."""
    overlapped: bool


class TimeBreakdown(Schema):
    """Seconds on the busiest pipeline rank. They add up to the step time."""

    compute_s: float
    recompute_s: float
    communication_s: float = Field(description="What computation does not hide.")
    pipeline_bubble_s: float
    optimizer_s: float


class MemoryBreakdown(Schema):
    """Bytes on the fullest device at its peak. They add up to the peak."""

    parameters_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    transient_bytes: int


class Estimate(Schema):
    step_time_s: float
    peak_memory_bytes: int = Field(description="Tensors on the fullest device, without the reserve.")
    time: TimeBreakdown
    memory: MemoryBreakdown
    reserve_bytes: int
    fits: bool
    repeated_compute_s: float = Field(description="The part of compute that splitting the repeated ops would save.")
    hidden_communication_s: float
    model_flops: float = Field(description="Matmul and attention work of one step, without any repetition.")
    mfu: float


class Parallelism(Schema):
    """What the search decided, in the field's words."""

    summary: str
    mesh: tuple[int, ...]
    """Of one pipeline rank."""
    axes: tuple[str, ...] = Field(description="What each mesh axis mostly does: dp, fsdp, tp, cp, ep or repeat.")
    pipeline_ranks: int
    virtual_stages: int
    micro_batches: int
    sequence_parallel: bool
    blocks: int
    recomputed_blocks: int
    batch: int | None
    seq: int | None


class Search(Schema):
    status: Literal["optimal", "feasible"] = Field(description="`optimal` is a gap of at most 1%.")
    gap: float
    space: str = Field(description="What the lower bound covers.")
    objective_s: float
    lower_bound_s: float
    time_limit_reached: bool
    problems_solved: int


class Baseline(Schema):
    name: str
    step_time_s: float
    peak_memory_bytes: int
    fits: bool
    recipe: Recipe


class Measurement(Schema):
    """A real run of the plan."""

    device: str
    backend: str
    steps: int
    step_time_s: float
    peak_memory_bytes: int | None


class Plan(Schema):
    format_version: int
    id: str
    cost_model_version: str
    mode: Literal["train", "infer"]
    parallelism: Parallelism
    estimate: Estimate
    search: Search
    baselines: tuple[Baseline, ...]
    warnings: tuple[str, ...]
    measurements: tuple[Measurement, ...] = ()
    cluster: Cluster
    training: Training
    ops: dict[str, OpPlan]
    tensors: dict[str, TensorPlan]
    collectives: tuple[Collective, ...]
    fusion_groups: tuple[tuple[str, ...], ...] = Field(description="Ops that can run as one kernel, in program order.")
    graph: Graph
    program: Program

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json() + b"\n")

    def content_id(self) -> str:
        """The hash that `id` must equal. It skips what a file does not say, so a new optional field keeps old ids."""
        to_json = self.__pydantic_serializer__.to_json
        program = to_json(self, include={"program", "graph", "mode", "cost_model_version"}, exclude_defaults=True)
        settings = to_json(self, include={"cluster", "training"}, exclude_unset=True)
        return hashlib.sha256(program + settings).hexdigest()[:32]

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [("id", self.id), ("summary", self.parallelism.summary), ("step_time_s", self.estimate.step_time_s)]
