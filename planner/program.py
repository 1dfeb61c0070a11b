"""The SPMD program inside a plan: every device of a pipeline rank runs the same steps on its own tiles.

Steps read and write numbered values, each written once per micro-batch. Nothing is implicit: gradients, second gathers
and recomputation are steps, so the estimate prices exactly what the runtime does.

With n devices in a layout's mesh, its device d on pipeline rank p is the global rank `p * n + d`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt

from planner.graph.schema import to_json_numbers
from planner.layouts.layout import Layout
from planner.rules import Rule, rule_for
from planner.tensors import DType, Shape, TensorType

Id = NonNegativeInt
When = Literal["every", "first", "last"]
"""The micro-batches in which a stage runs a step. What a `first` step writes lasts for all of them."""
MoveKind = Literal["local", "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "exchange", "halo"]


@dataclass(frozen=True, slots=True)
class Value:
    tensor: str
    """The graph's name for it, with `grad.` in front for a gradient."""
    shape: Shape
    """Global, for one micro-batch."""
    dtype: DType
    layout: Id

    @property
    def type(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True, slots=True)
class Kernel:
    """An op under one strategy. Equal ops share an entry. Its layouts are on one mesh."""

    op: str
    attrs: Annotated[dict[str, JsonValue], BeforeValidator(to_json_numbers)]
    operands: tuple[tuple[Shape, DType], ...]
    reads: tuple[Id, ...]
    """The layouts in which it gets its inputs, halos included."""
    writes: Id
    stat_axes: tuple[Id, ...] = ()
    """The kernel reduces its statistics along these axes."""
    dispatch_axes: tuple[Id, ...] = ()
    """The kernel sends tokens to their experts, and the results back, along these axes."""

    @property
    def rule(self) -> Rule:
        return rule_for(self.op, tuple(TensorType(*operand) for operand in self.operands), self.attrs)


@dataclass(frozen=True, slots=True)
class Compute:
    """Runs a kernel. A recomputation is a second `Compute` of the same op, and draws the same random numbers."""

    op: str
    kernel: Id
    inputs: tuple[Id, ...]
    output: Id
    tape: Id | None = None
    """Holds what the kernel keeps for its backward (`Rule.kept`), and never an operand."""
    when: When = "every"
    step: Literal["compute"] = "compute"

    @property
    def reads(self) -> tuple[int, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,) if self.tape is None else (self.output, self.tape)


@dataclass(frozen=True, slots=True)
class Gradient:
    """Runs a kernel's backward."""

    op: str
    kernel: Id
    saved: tuple[Id | None, ...]
    """The inputs and then the result, where `Rule.saves` lists them for a wanted gradient."""
    tape: Id | None
    """Present if the rule keeps anything."""
    upstream: Id
    gradients: tuple[Id | None, ...]
    """For each input, where it is wanted."""
    when: When = "every"
    step: Literal["gradient"] = "gradient"

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple([value for value in (*self.saved, self.tape, self.upstream) if value is not None])

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple([value for value in self.gradients if value is not None])


@dataclass(frozen=True, slots=True)
class Part:
    input: Id
    output: Id
    source: Id
    target: Id


@dataclass(frozen=True, slots=True)
class Move:
    """Changes layouts. Several parts, of one dtype and mesh, are a bucket that travels in one collective.

    Every kind gives the same values as `layouts.exchange.pieces`. `local` needs no other device, and the named
    collectives run in the groups along `axes` of the layouts' mesh, on tiles that may be uneven or empty.
    """

    kind: MoveKind
    parts: tuple[Part, ...]
    axes: tuple[Id, ...] = ()
    overlap: bool = False
    """It runs beside the following steps, until one reads its result."""
    when: When = "every"
    step: Literal["move"] = "move"

    @property
    def reads(self) -> tuple[int, ...]:
        return tuple([part.input for part in self.parts])

    @property
    def writes(self) -> tuple[int, ...]:
        return tuple([part.output for part in self.parts])


@dataclass(frozen=True, slots=True)
class Combine:
    """Sums values of one layout, in the output's dtype. With one input it is a cast, and with none, all ones."""

    inputs: tuple[Id, ...]
    output: Id
    when: When = "every"
    step: Literal["combine"] = "combine"

    @property
    def reads(self) -> tuple[int, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.output,)


@dataclass(frozen=True, slots=True)
class Accumulate:
    """Adds to a total that lasts for the whole training step, in the total's dtype. The first addition creates it."""

    input: Id
    total: Id
    when: When = "every"
    step: Literal["accumulate"] = "accumulate"

    @property
    def reads(self) -> tuple[int, ...]:
        return (self.input,)

    @property
    def writes(self) -> tuple[int, ...]:
        return (self.total,)


@dataclass(frozen=True, slots=True)
class SendRecv:
    """One end of a message between neighbouring stages. Each device talks to the one with its own id in the mesh."""

    message: str
    direction: Literal["forward", "backward"]
    role: Literal["send", "recv"]
    previous: Id
    """The pipeline rank of the earlier stage. It sends forward and receives backward."""
    next: Id
    values: tuple[Id, ...]
    when: When = "every"
    step: Literal["send_recv"] = "send_recv"

    @property
    def reads(self) -> tuple[int, ...]:
        return self.values if self.role == "send" else ()

    @property
    def writes(self) -> tuple[int, ...]:
        return self.values if self.role == "recv" else ()


Step = Annotated[Compute | Gradient | Move | Combine | Accumulate | SendRecv, Field(discriminator="step")]


@dataclass(frozen=True, slots=True)
class Stage:
    """Stage s runs on pipeline rank `s % pipeline_ranks`."""

    forward: tuple[Step, ...]
    backward: tuple[Step, ...] = ()


@dataclass(frozen=True, slots=True)
class Port:
    """A value that enters or leaves the program. Its layout is never partial unless a pin says so."""

    name: str
    """The tensor's name in the graph. One input may enter through several ports."""
    value: Id
    stages: tuple[Id, ...]
    """The stages that use it, or the one that gives it."""
    batch_dim: Id | None = None
    """The dim along which micro-batches cut it, in order. Without one, it is the same for all of them."""
    gradient: Id | None = None
    """In the value's layout and dtype. It is one micro-batch's with `batch_dim`, else a total. Where the port's stages
    lie on several pipeline ranks, as with tied weights, the runtime sums their totals at the end of the step."""
    update: Id | None = None
    """A buffer's value for the next training step, in the same layout, on the same stages."""


@dataclass(frozen=True, slots=True)
class Program:
    """A parameter's value is what the optimizer updates. It may be a float32 master copy, and it may have another shape
    than in the graph with the same elements in row-major order, as when fused projections are cut by heads."""

    devices: PositiveInt
    """Per pipeline rank."""
    pipeline_ranks: PositiveInt
    micro_batches: PositiveInt
    layouts: tuple[Layout, ...]
    values: tuple[Value, ...]
    kernels: tuple[Kernel, ...]
    stages: tuple[Stage, ...]
    inputs: tuple[Port, ...]
    parameters: tuple[Port, ...]
    buffers: tuple[Port, ...]
    outputs: tuple[Port, ...]
    """In the graph's order. One without `batch_dim` is complete after the last micro-batch's forward."""

    @property
    def world_size(self) -> int:
        return self.devices * self.pipeline_ranks

    def layout_of(self, value: int) -> Layout:
        return self.layouts[self.values[value].layout]

    def steps(self) -> Iterator[Step]:
        for stage in self.stages:
            yield from stage.forward
            yield from stage.backward
