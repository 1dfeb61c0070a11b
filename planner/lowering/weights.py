"""The steps that fetch a stored weight for use, and that reduce its gradient to the stored layout."""

from dataclasses import dataclass, replace

from planner.decisions import Holding
from planner.layouts.layout import Layout
from planner.lowering.overlap import Errand
from planner.lowering.tables import Tables
from planner.program import Accumulate, Combine, Move, Step, When
from planner.request import Training
from planner.tensors import TensorType


@dataclass
class Weight:
    """A parameter or buffer, shared by the stages that use it."""

    tables: Tables
    training: Training
    micro_batches: int
    tensor: TensorType
    holding: Holding
    is_pinned: bool
    stored: int
    stages: list[int]
    gradient: int | None = None
    update: int | None = None

    def fetch(self, items: list[Step | Errand]) -> int:
        stored, used, zero = self.holding
        once = zero < 3 and (self.micro_batches > 1 or not self.is_pinned)
        when: When = "first" if once else "every"
        value, steps = self.stored, list[Step]()
        if self.tables.values[value].dtype != self.tensor.dtype:
            steps.append(Combine((value,), value := self.tables.like(value, self.tensor.dtype), when))
        value = self._move(steps, value, stored, used, when)
        self._place(items, steps, self.tensor.dtype, is_fetch=True)
        return value

    def reduce(self, items: list[Step | Errand], value: int) -> None:
        tables, (stored, used, zero) = self.tables, self.holding
        master = tables.values[self.stored].dtype
        if self.gradient is None:
            self.gradient = tables.like(self.stored, name=tables.values[value].tensor)
        # Micro-batches add up in `waypoint`, and the rest of the way is gone once.
        waypoint, steps = stored, list[Step]()
        if self.micro_batches > 1:
            unsummed = tuple(axis for axis in used.shared if axis in stored.copy_axes)
            waypoint = (
                used.dual() if zero < 2 else replace(stored, partial=unsummed) if stored.mesh == used.mesh else stored
            )
        travels = waypoint.values_only() != used.dual().values_only()
        if travels and self.training.gradient_reduction == "float32" and master != self.tensor.dtype:
            steps.append(Combine((value,), value := tables.like(value, master)))
        value = self._move(steps, value, used.dual(), waypoint, "every")
        if waypoint.values_only().canonical() == stored.canonical():
            steps.append(Accumulate(value, self.gradient))
        else:
            total = tables.like(value, master)
            # A total must not wait in a bucket, where it would hold on to its term.
            (steps if travels else items).append(Accumulate(value, total))
            steps.append(Accumulate(self._move(steps, total, waypoint, stored, "last"), self.gradient, "last"))
        self._place(items, steps, self.tensor.dtype if travels else master, is_fetch=False)

    def _move(self, steps: list[Step], value: int, source: Layout, target: Layout, when: When) -> int:
        return self.tables.move(
            steps, value, source, target, when, fewest_bytes=self.is_pinned, overlap=self.training.overlap
        )

    def _place(self, items: list[Step | Errand], steps: list[Step], dtype: str, is_fetch: bool) -> None:
        if any(isinstance(step, Move) and step.kind != "local" for step in steps):
            size = self.holding.used.largest_elements(self.tensor.shape) * TensorType((), dtype).item_bytes
            items.append(Errand(steps, size, (self.tensor.dtype, self.tables.values[self.stored].dtype), is_fetch))
        else:
            items += steps
