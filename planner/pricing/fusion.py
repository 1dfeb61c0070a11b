"""Fusion groups: pointwise ops that run back to back, with the reduction that ends them."""

from collections import Counter
from typing import NamedTuple

from planner.program import Compute, Gradient, Program


class FusionGroup(NamedTuple):
    steps: tuple[Compute, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The results that the forward pass reads outside the group."""


def fusion_groups(program: Program) -> list[FusionGroup]:
    rules = [kernel.rule for kernel in program.kernels]
    readers = Counter(value for step in program.steps() if not isinstance(step, Gradient) for value in step.reads)
    readers.update(port.value for port in program.outputs)
    runs: list[list[Compute]] = []
    for stage in program.stages:
        made: set[int] = set()
        for step in stage.forward:
            if not isinstance(step, Compute):
                made = set() if made.intersection(step.reads) else made
                continue
            rule = rules[step.kernel]
            fusible = not rule.random and not program.kernels[step.kernel].stat_axes
            if (
                fusible
                and rule.family in ("pointwise", "reduction")
                and made.intersection(step.inputs)
                and step.when == runs[-1][0].when
            ):
                runs[-1].append(step)
                made = made | {step.output} if rule.family == "pointwise" else set()
            elif fusible and rule.family == "pointwise" and not rule.is_view:
                runs.append([step])
                made = {step.output}
            else:
                made = set()
    groups = []
    for steps in runs:
        if sum(not rules[step.kernel].is_view for step in steps) > 1:
            inside = Counter(value for step in steps for value in step.inputs)
            results = [step.output for step in steps]
            outputs = tuple(value for value in results if readers[value] > inside[value] or value == results[-1])
            groups.append(FusionGroup(tuple(steps), tuple(sorted(inside.keys() - set(results))), outputs))
    return groups
