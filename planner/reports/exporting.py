"""A plan's layouts as the strategies of another system, with an account of what that system cannot express."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, get_args

from planner.errors import InvalidInputError, StrategyError, suggestion
from planner.graph.typed import Node, infer_types
from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.pins.counts import layouts_from_counts
from planner.pins.ops import strategy_from_layouts
from planner.plan import Plan
from planner.reports.names import listed
from planner.reports.notations import Target, obstacle, same_slices, written
from planner.reports.reading import Reading
from planner.rules import OUTPUT, Rule, rule_for
from planner.strategy import REPEAT, Strategy, following, place
from planner.tensors import Shape, TensorType

_UNTOLD = "Left out, as the layouts of the inputs do not tell how the op is split"


@dataclass(frozen=True)
class Loss:
    """Something in the plan that the strategies do not say."""

    reason: str
    names: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.reason}: {listed(self.names)}" if self.names else f"{self.reason}."


@dataclass(frozen=True)
class Export:
    target: Target
    strategies: dict[str, Any]
    """By name, as a request's `strategies` takes them."""
    recipe: dict[str, int]
    """What a request needs beside the strategies to get the plan's pipeline."""
    losses: Sequence[Loss]

    def to_json(self) -> str:
        """The strategies, one to a line."""
        lines = (f"  {json.dumps(name)}: {json.dumps(pin)}" for name, pin in self.strategies.items())
        return "{\n" + ",\n".join(lines) + "\n}"


def export(plan: Plan, to: Target) -> Export:
    """DTensor gets parameters and buffers. The others get ops and inputs too."""
    if to not in get_args(Target):
        hint = suggestion(str(to), get_args(Target)) or f" Choose from {', '.join(get_args(Target))}."
        raise InvalidInputError(f"There is no export target {to!r:.50}.{hint}")
    exporter = _Exporter(Reading(plan), to)
    exporter.write_tensors()
    if to != "dtensor":
        exporter.write_ops()
    losses = [Loss(reason, names) for reason, names in exporter.losses.items()]
    return Export(to, exporter.strategies, _recipe(plan), [*losses, *_beyond_layouts(plan, to)])


class _Exporter:
    def __init__(self, reading: Reading, target: Target) -> None:
        self.reading, self.plan, self.target = reading, reading.plan, target
        self.graph = infer_types(reading.plan.graph)
        self.mesh = Mesh(reading.plan.parallelism.mesh)
        self.strategies: dict[str, Any] = {}
        self.losses: dict[str, list[str]] = {}
        self._written = cache(lambda layout, shape: written(layout, shape, target, self.mesh))
        self._left_out: set[str] = set()

    def _lose(self, name: str, reason: str) -> None:
        self.losses.setdefault(reason, []).append(name)

    def write_tensors(self) -> None:
        for name, held in self.plan.tensors.items():
            if held.kind == "input" and self.target in ("dtensor", "mindspore"):
                continue
            shape, stored = self.graph.types[name].shape, self.reading.program.layouts[held.layout.layout]
            is_view = held.kind != "input" and held.shape != shape
            layout = _unviewed(stored, held.shape, shape) if is_view else stored
            if layout is None:
                self._lose(
                    name, f"Left out, as it is cut in the view {held.layout.text}, which is no slice of its own shape"
                )
                # A pin on the reshape would make the planner hold the parameter in its own shape.
                self._left_out.update(reader for reader, _ in self.graph.readers[name])
            elif (pin := self._written(layout, shape)) is None:
                zero = f" (ZeRO-{held.zero} storage)" if held.zero else ""
                self._lose(name, f"Left out{zero}, as {obstacle(layout, self.target)}")
            else:
                self.strategies[name] = {"output": pin} if self.target == "mindspore" else pin
                if is_view:
                    self._lose(
                        name, f"Given in its own shape, though the plan holds the same slices as {held.layout.text}"
                    )

    def write_ops(self) -> None:
        known: dict[tuple[Rule, int], tuple[Any, str | None]] = {}
        for name, node in self.graph.nodes.items():
            if name in self.plan.ops and name not in self._left_out:
                key = (node.rule, self.reading.forward[name].kernel)
                pin, reason = known[key] = known.get(key) or self._op_pin(node)
                if pin is not None:
                    self.strategies[name] = pin
                if reason:
                    self._lose(name, reason)
        for name in self.plan.ops:
            if name not in self.graph.nodes:
                self._lose(name, "Left out, as the planner added them to the graph")

    def _op_pin(self, node: Node) -> tuple[Any, str | None]:
        layouts, devices = self._op_layouts(node), self.reading.program.devices
        *inputs, result = layouts
        pin: list[Any]
        try:
            if self.target == "mindspore":
                pin = [list(layout.counts) for layout in inputs]
                read_back = layouts_from_counts(node, pin, devices)
            else:
                pin = [
                    self._written(each, tensor.shape) for each, tensor in zip(inputs, node.rule.operands, strict=True)
                ]
                read_back = inputs
                if None in pin:
                    return None, f"Left out, as for an input {obstacle(inputs[pin.index(None)], self.target)}"
            strategy = strategy_from_layouts(node, read_back, devices)
        except StrategyError:
            return None, _UNTOLD
        outer, _, _, dispatch_axes = place(node.rule, strategy)
        if self.reading.program.kernels[self.reading.forward[node.name].kernel].dispatch_axes and not dispatch_axes:
            return None, _UNTOLD
        differing = [planned for planned, back in zip(layouts, outer, strict=True) if not same_slices(planned, back)]
        if not differing:
            return pin, None
        if outer[OUTPUT].counts != result.counts:
            return None, "Left out, as the plan cuts a dim of the result that no input has"
        # MindSpore does leave a result partial, so only its tiles can be the obstacle.
        causes = [replace(each, partial=()) if each is result else each for each in differing]
        worst = max(causes, key=lambda each: bool(each.partial))
        return pin, f"Only the cut counts hold, as {obstacle(worst, self.target)}"

    def _op_layouts(self, node: Node) -> tuple[Layout, ...]:
        """For the op as the graph has it, which the planner may have rewritten."""
        op, ran, layouts = self.plan.ops[node.name], self.reading.graph.nodes[node.name], self.reading.program.layouts
        result = layouts[op.output.layout]
        if ran.rule.op == node.rule.op and len(ran.inputs) >= len(node.inputs):
            return (*(layouts[each.layout] for each in op.inputs[: len(node.inputs)]), result)
        repeated = Strategy(result.mesh, (REPEAT,) * len(result.mesh.shape))
        return (*place(node.rule, following(node.rule, OUTPUT, result) or repeated).outer[:OUTPUT], result)


def _unviewed(layout: Layout, view: Shape, shape: Shape) -> Layout | None:
    """The layout of a parameter that is held reshaped, if each tile is also a slice of its own shape."""
    if not layout.cut_axes:
        return Layout.replicated(layout.mesh, len(shape))
    rule = rule_for("reshape", (TensorType(shape, "float32"),), {"shape": list(view)})
    strategy = following(rule, OUTPUT, layout)
    if strategy is None or not same_slices((inner := place(rule, strategy).inner)[OUTPUT], layout):
        return None
    return inner[0]


def _recipe(plan: Plan) -> dict[str, int]:
    program, parallelism = plan.program, plan.parallelism
    if program.pipeline_ranks == 1:
        return {}
    degrees = {"dp": 1, "cp": 1, "tp": 1}
    for use, size in zip(parallelism.axes, parallelism.mesh, strict=True):
        degrees["dp" if use in ("dp", "fsdp", "ep") else "cp" if use == "cp" else "tp"] *= size
    recipe = {key: degree for key, degree in degrees.items() if degree > 1}
    return {**recipe, "pp": program.pipeline_ranks, "virtual_stages": parallelism.virtual_stages}


def _beyond_layouts(plan: Plan, target: Target) -> Iterator[Loss]:
    program = plan.program
    if program.pipeline_ranks > 1:
        yield Loss(
            f"The pipeline is not expressed: the layouts are for the {program.devices} devices of one of "
            f"{program.pipeline_ranks} pipeline ranks. As pins they need the recipe {json.dumps(_recipe(plan))}"
        )
        for rank in range(program.pipeline_ranks):
            stages = range(rank, len(program.stages), program.pipeline_ranks)
            names = [
                name
                for name, held in plan.tensors.items()
                if held.kind != "input" and any(stage in stages for stage in held.stages)
            ]
            yield Loss(
                f"Pipeline rank {rank}, from global rank {rank * program.devices}, holds", names or ["no weights"]
            )
    if program.micro_batches > 1:
        yield Loss(f"The {program.micro_batches} micro-batches are not expressed")
    for level in (1, 2, 3):
        if names := [name for name, held in plan.tensors.items() if held.zero == level]:
            yield Loss(
                f"ZeRO-{level} is not expressed beyond the stored layout, which is that of the optimizer's copy", names
            )
    if names := [name for name, op in plan.ops.items() if op.recomputed]:
        yield Loss("Recomputation is not expressed", names)
    if target == "dtensor":
        yield Loss("Placements are for parameters and buffers; how ops split their activations is not expressed")
        return
    balanced = {
        number
        for number, kernel in enumerate(program.kernels)
        if any(cut.mirrored for cut in program.layouts[kernel.writes].cuts)
    }
    if names := [name for name, step in Reading(plan).forward.items() if step.kernel in balanced]:
        yield Loss("Balancing causal attention by an early and a late chunk of queries is not expressed", names)
