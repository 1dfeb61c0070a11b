"""Runs the neighbouring steps of each fusion group, forward or backward, through `torch.compile`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from planner.program import Combine, Compute, Gradient, Step
from spmd_runtime.execution.fusions import Entry
from spmd_runtime.execution.steps import Resolver, Run


class Compiler:
    def __init__(self, resolver: Resolver, groups: Sequence[Sequence[str]]) -> None:
        self._resolver = resolver
        self._group_of = {op: number for number, group in enumerate(groups) for op in group}
        self._numbers: dict[object, int] = {}
        self._compiled: dict[object, Callable[..., Any]] = {}
        """Repeated layers, and devices with equal tiles, compile once."""

    def fuse(self, entries: Sequence[Entry]) -> list[Entry]:
        keys: list[int | None] = []
        made: set[int] = set()
        for (step,), _, _ in entries:
            # A sum of gradients belongs to the group that has just made one of its terms.
            continues = isinstance(step, Combine) and len(step.inputs) > 1 and made.intersection(step.inputs)
            keys.append(keys[-1] if continues else self._group(step))
            made = set(step.writes) if keys[-1] is not None else set()
        fused = []
        for key, members in groupby(zip(keys, entries, strict=True), key=lambda pair: pair[0]):
            together = [entry for _, entry in members]
            fused += together if key is None or len(together) == 1 else [self._joined(together)]
        return fused

    def _group(self, step: Step) -> int | None:
        # Cross-entropy checks its labels and bounds its own memory, neither of which survives tracing.
        if not isinstance(step, Compute | Gradient) or self._resolver.sites(step)[0].rule.op == "cross_entropy":
            return None
        return self._group_of.get(step.op)

    def _joined(self, entries: Sequence[Entry]) -> Entry:
        steps = tuple(entry.steps[0] for entry in entries)
        freed = tuple(value for entry in entries for value in entry.freed)
        made = [value for step in steps for value in step.writes]
        inputs = list(dict.fromkeys(value for step in steps for value in step.reads if value not in made))
        return Entry(steps, freed, self._run(steps, inputs, [value for value in made if value not in freed]))

    def _run(self, steps: Sequence[Step], inputs: list[int], outputs: list[int]) -> Run:
        resolver = self._resolver
        numbers = {value: at for at, value in enumerate([*inputs, *(value for step in steps for value in step.writes)])}
        wiring = tuple(
            (step.step, *map(numbers.get, step.reads), None, *map(numbers.get, step.writes)) for step in steps
        )
        work = []
        for place, slots in enumerate(resolver.slots):
            sites = [resolver.sites(step)[place] for step in steps if isinstance(step, Compute | Gradient)]
            kernels = tuple((site.rule, site.wanted, *map(site.shape, range(len(site.spans)))) for site in sites)
            # The number stands for the long key, which would be slow to hash in every step.
            number = self._numbers.setdefault((wiring, kernels, *map(numbers.get, outputs)), len(self._numbers))
            work.append((slots, number, self._function(steps, place, inputs, outputs)))

        def run() -> None:
            for slots, number, function in work:
                arguments = [slots[value] for value in inputs]
                # A trace is right only for the strides that it saw.
                key = number, *(each.stride() for each in arguments if isinstance(each, Tensor))
                if key not in self._compiled:
                    self._compiled[key] = _compile(function, arguments)
                for value, result in zip(outputs, self._compiled[key](*arguments), strict=True):
                    slots[value] = result

        return run

    def _function(self, steps: Sequence[Step], place: int, inputs: list[int], outputs: list[int]) -> Callable[..., Any]:
        def function(*arguments: Any) -> list[Any]:
            values: dict[int | None, Any] = {None: None, **dict(zip(inputs, arguments, strict=True))}
            for step in steps:
                values.update(
                    (value, result) for value, result in self._apply(step, place, values) if value is not None
                )
            return [values[value] for value in outputs]

        return function

    def _apply(self, step: Step, place: int, values: Mapping[int | None, Any]) -> list[tuple[int | None, Any]]:
        if isinstance(step, Combine):
            first, *others = (values[value].to(self._resolver.dtype(step.output)) for value in step.inputs)
            return [(step.output, sum(others, first))]
        assert isinstance(step, Compute | Gradient)
        passes = self._resolver.passes(step)[place]
        if isinstance(step, Compute):
            result = passes.forward(*(values[value] for value in step.inputs))
            is_taped = self._resolver.sites(step)[place].rule.kept
            return list(zip((step.output, step.tape), result, strict=True)) if is_taped else [(step.output, result)]
        assert passes.backward
        gradients = passes.backward(values[step.upstream], [values[value] for value in step.saved], values[step.tape])
        return list(zip(step.gradients, gradients, strict=True))


def _compile(function: Callable[..., Any], arguments: list[Any]) -> Callable[..., Any]:
    """Tracing first gives each group code of its own, clear of the limit on recompiling one function."""
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import, and most plans compile nothing.

    # The tracer would take one tensor that is passed twice for one argument, also in other layers.
    distinct = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
    compiled: Callable[..., Any] = torch.compile(make_fx(function)(*distinct), dynamic=False)
    return compiled
