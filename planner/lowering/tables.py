"""The numbered layouts, values and kernels of a program under construction."""

from typing import cast

from planner.graph.schema import to_json_numbers
from planner.layouts.layout import Layout
from planner.layouts.links import Links
from planner.layouts.routes import route
from planner.program import Kernel, Move, MoveKind, Part, Step, Value, When
from planner.rules import OUTPUT, Rule
from planner.strategy import Placement
from planner.tensors import DType, TensorType


class Tables:
    def __init__(self, links: Links) -> None:
        self.links = links
        self.layouts: dict[Layout, int] = {}
        self.values: list[Value] = []
        self.kernels: list[Kernel] = []
        self._kernel_ids: dict[tuple[Rule, Placement], int] = {}
        self._routes: dict[tuple[object, ...], list[tuple[MoveKind, int, int, tuple[int, ...]]]] = {}

    def layout(self, layout: Layout) -> int:
        return self.layouts.setdefault(layout.values_only(), len(self.layouts))

    def value(self, name: str, tensor: TensorType, layout: Layout | int) -> int:
        number = layout if isinstance(layout, int) else self.layout(layout)
        self.values.append(Value(name, tensor.shape, cast(DType, tensor.dtype), number))
        return len(self.values) - 1

    def like(self, value: int, dtype: str | None = None, name: str | None = None) -> int:
        old = self.values[value]
        return self.value(name or old.tensor, TensorType(old.shape, dtype or old.dtype), old.layout)

    def kernel(self, rule: Rule, placement: Placement) -> int:
        number = self._kernel_ids.setdefault((rule, placement), len(self.kernels))
        if number == len(self.kernels):
            reads = tuple(map(self.layout, placement.inner[:OUTPUT]))
            operands = tuple((operand.shape, cast(DType, operand.dtype)) for operand in rule.operands)
            attrs, writes = to_json_numbers(dict(rule.attrs)), self.layout(placement.inner[OUTPUT])
            stat_axes, dispatch_axes = placement.stat_axes, placement.dispatch_axes
            self.kernels.append(Kernel(rule.op, attrs, operands, reads, writes, stat_axes, dispatch_axes))
        return number

    def move(
        self,
        steps: list[Step],
        value: int,
        source: Layout,
        target: Layout,
        when: When = "every",
        *,
        fewest_bytes: bool = False,
        overlap: bool = False,
    ) -> int:
        """Appends the steps of a reshard, and returns the value that they give."""
        name, tensor = self.values[value].tensor, self.values[value].type
        key = (tensor, source, target, fewest_bytes)
        if (hops := self._routes.get(key)) is None:
            found = route(tensor, source, target, self.links, fewest_bytes)
            hops = self._routes[key] = [
                (hop.kind, self.layout(hop.source), self.layout(hop.target), hop.axes) for hop in found
            ]
        for kind, before, after, axes in hops:
            part = Part(value, self.value(name, tensor, after), before, after)
            steps.append(Move(kind, (part,), axes, overlap and kind != "local", when))
            value = part.output
        return value
