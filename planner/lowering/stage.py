"""Lowers one pipeline stage. The forward pass records what it does, and the backward pass is that record in reverse."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from planner.decisions import Decisions
from planner.graph.analysis import Analysis
from planner.graph.typed import Node
from planner.layouts.layout import Layout
from planner.layouts.routes import route
from planner.lowering.overlap import Errand
from planner.lowering.tables import Tables
from planner.lowering.weights import Weight
from planner.pricing.kernels import kept_bytes
from planner.pricing.steps import tile_of
from planner.program import Combine, Compute, Gradient, Step, When
from planner.rules import OUTPUT, Rule
from planner.strategy import place
from planner.tensors import TensorType


@dataclass(eq=False, slots=True)
class Copy:
    """A tensor in one layout."""

    name: str
    layout: Layout
    value: int
    is_pinned: bool = False
    remake: Callable[[], int] | None = None
    """Gives the value anew in the backward pass, if it is not kept."""
    needs: tuple["Copy", ...] = ()
    """What `remake` reads."""
    gradient: int | None = None
    children: dict[Layout, "Copy"] = field(default_factory=dict)

    def twin_in(self, layout: Layout) -> "Copy | None":
        """This copy or a child, if every device has there what `layout` gives it. Only their gradients may differ."""
        values = layout.values_only().canonical()
        relatives = (self, *self.children.values())
        return next((copy for copy in relatives if copy.layout.values_only().canonical() == values), None)


class StageLowering:
    def __init__(
        self,
        analysis: Analysis,
        decisions: Decisions,
        tables: Tables,
        source: Callable[["StageLowering", str, Layout], Copy],
    ) -> None:
        """`source` gives an input, parameter or buffer, as near as it can to a wanted layout."""
        self.analysis, self.decisions, self.tables, self._source = analysis, decisions, tables, source
        self.forward: list[Step | Errand] = []
        self.backward: list[Step | Errand] = []
        self.made: dict[str, Copy] = {}
        """Each tensor as its op gave it, or as it came from the previous stage."""
        self._record: list[tuple[Copy, Callable[[int], None]]] = []
        self._parents: list[Copy] = []

    def when(self, name: str) -> When:
        return "first" if self.decisions.micro_batches > 1 and self.analysis.runs_once(name) else "every"

    def use_weight(self, name: str, weight: Weight) -> Copy:
        copy = Copy(name, weight.holding.used, weight.fetch(self.forward), weight.is_pinned)
        if weight.holding.zero == 3:
            copy.remake = partial(weight.fetch, self.backward)
        self.on_gradient(copy, partial(weight.reduce, self.backward))
        return copy

    def on_gradient(self, copy: Copy, action: Callable[[int], None]) -> None:
        """Runs in the backward pass, once all of the copy's readers have given their gradients."""
        if copy.name in self.analysis.differentiated:
            self._record.append((copy, action))

    def delivered(self, name: str, wanted: Layout) -> Copy:
        """The tensor as its readers find it: in its pinned layout, or the one that they share."""
        copy = self.made.get(name) or self._source(self, name, wanted)
        for stop, layout in enumerate(self.decisions.stops.get(name, ())):
            copy = self.moved(copy, layout, stop == 0 and name in self.decisions.pinned_tensors)
        return copy

    def moved(self, copy: Copy, layout: Layout, is_pinned: bool = False) -> Copy:
        """The tensor in another layout. Readers that want the same one share the move, and that of the gradient."""
        if (layout is copy.layout or layout == copy.layout) and (copy.is_pinned or not is_pinned):
            return copy
        return copy.children.get(layout) or self._child(copy, layout, is_pinned)

    def _child(self, copy: Copy, layout: Layout, is_pinned: bool) -> Copy:
        fewest_bytes = copy.is_pinned and is_pinned

        def move_again() -> int:
            return self._move(self.backward, copy.value, copy.layout, layout, "every", fewest_bytes)

        def pass_back(gradient: int) -> None:
            gradient = self._move(self.backward, gradient, layout.dual(), copy.layout.dual(), "every", fewest_bytes)
            self.add_gradient(copy, gradient)

        if twin := copy.twin_in(layout):
            child = Copy(copy.name, layout, twin.value, is_pinned or (twin is copy and copy.is_pinned), needs=(twin,))
            if twin.remake:
                child.remake = lambda: twin.value
        else:
            value = self._move(self.forward, copy.value, copy.layout, layout, self.when(copy.name), fewest_bytes)
            child = Copy(copy.name, layout, value, is_pinned)
            if copy.remake or copy.name in self.decisions.regathered:
                child.needs, child.remake = (copy,), move_again
        copy.children[layout] = child
        self._parents.append(copy)
        self.on_gradient(child, pass_back)
        return child

    def _move(
        self, items: list[Step | Errand], value: int, source: Layout, target: Layout, when: When, fewest: bool
    ) -> int:
        steps: list[Step] = []
        value = self.tables.move(steps, value, source, target, when, fewest_bytes=fewest)
        items += steps
        return value

    def compute(self, node: Node, rule: Rule) -> None:
        analysis, decisions, tables, name = self.analysis, self.decisions, self.tables, node.name
        placement, wanted = place(rule, decisions.strategies[name]), analysis.wanted[name]
        is_pinned = name in decisions.pinned
        inputs = [
            self._read(*operand, is_pinned)
            for operand in zip(node.inputs, placement.outer, placement.inner, wanted, strict=False)
        ]
        kernel, written = tables.kernel(rule, placement), placement.inner[OUTPUT]

        def run(items: list[Step | Errand], with_tape: bool) -> Compute:
            tape = None
            if with_tape and any(wanted) and rule.kept:
                size = int(kept_bytes(rule, tile_of(rule, placement.inner), analysis.training))
                tape = tables.value(f"{name}.tape", TensorType((size,), "uint8"), Layout.replicated(written.mesh, 1))
            output = tables.value(name, rule.result, tables.kernels[kernel].writes)
            step = Compute(name, kernel, tuple([copy.value for copy in inputs]), output, tape, self.when(name))
            items.append(step)
            return step

        runs = [run(self.forward, name not in decisions.dropped_tapes)]
        result = Copy(name, written, runs[0].output, is_pinned, needs=tuple(inputs))

        def run_again() -> int:
            if len(runs) == 1:
                runs.append(run(self.backward, name in decisions.dropped_tapes))
            return runs[1].output

        if self._is_remade(name, rule, inputs):
            result.remake = run_again

        def differentiate(upstream: int) -> None:
            if name in decisions.dropped_tapes:
                self._recall(*inputs)
                run_again()
            operands, read = (*inputs, result), analysis.saved_operands(node)
            self._recall(*(operands[operand] for operand in read))
            saved = tuple(
                operands[operand].value if operand in read else None for operand in (*range(len(inputs)), OUTPUT)
            )
            gradients = tuple(
                tables.value(f"grad.{copy.name}", tensor, layout.dual()) if is_wanted else None
                for copy, tensor, layout, is_wanted in zip(inputs, rule.operands, placement.inner, wanted, strict=False)
            )
            tape = runs[-1 if name in decisions.dropped_tapes else 0].tape
            self.backward.append(Gradient(name, kernel, saved, tape, upstream, gradients))
            for copy, gradient in zip(inputs, gradients, strict=True):
                if gradient is not None:
                    self.add_gradient(copy, gradient)

        self.on_gradient(result, differentiate)
        self.made[name] = self.moved(result, placement.outer[OUTPUT], is_pinned)

    def _read(self, name: str, outer: Layout, inner: Layout, has_gradient: bool, is_pinned: bool) -> Copy:
        if not has_gradient:
            outer, inner = outer.values_only(), inner.values_only()
        copy = self.delivered(name, outer)
        if inner is not outer and inner != outer:
            # A device that already holds its halo need not ask its neighbours for it.
            hops = route(self.tables.values[copy.value].type, copy.layout, inner, self.tables.links)
            holds_halo = all(hop.kind == "local" for hop in hops)
            takes_gradient = not has_gradient or set(inner.cut_axes) <= {*copy.layout.cut_axes, *copy.layout.shared}
            if not (holds_halo and takes_gradient):
                copy = self.moved(copy, outer, is_pinned)
        return self.moved(copy, inner, is_pinned)

    def _is_remade(self, name: str, rule: Rule, inputs: list[Copy]) -> bool:
        analysis = self.analysis
        if analysis.roots[name] != name:
            return inputs[0].remake is not None
        is_kept = name in analysis.saved or name in analysis.anchors or name in self.decisions.kept
        return name in self.decisions.dropped or not is_kept

    def _recall(self, *copies: Copy) -> None:
        """Makes again whatever of these the forward pass did not keep."""
        pending = list(reversed(copies))
        while pending:
            copy = pending[-1]
            missing = [needed for needed in copy.needs if needed.remake] if copy.remake else []
            if missing:
                pending += reversed(missing)
                continue
            if copy.remake:
                copy.value, copy.remake = copy.remake(), None
            pending.pop()

    def add_gradient(self, copy: Copy, gradient: int) -> None:
        if copy.gradient is not None:
            total = self.tables.like(gradient)
            self.backward.append(Combine((copy.gradient, gradient), total))
            gradient = total
        copy.gradient = gradient

    def seed(self, loss: Copy) -> None:
        """The gradient of the loss by itself is one."""
        dual = loss.layout.dual()
        everywhere = Layout(dual.mesh, dual.cuts)
        ones = self.tables.value(f"grad.{loss.name}", self.tables.values[loss.value].type, everywhere)
        self.backward.append(Combine((), ones))
        self.add_gradient(loss, self._move(self.backward, ones, everywhere, dual, "every", False))

    def differentiate(self) -> None:
        while self._record:
            copy, action = self._record.pop()
            if copy.gradient is not None:
                action(copy.gradient)

    def release(self) -> None:
        """Breaks the cycles among the copies. Finding them would take the collector half as long as the lowering."""
        self.made.clear()
        while self._parents:
            self._parents.pop().children.clear()
