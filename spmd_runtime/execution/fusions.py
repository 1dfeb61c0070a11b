"""Runs neighbouring steps as one kernel: a product with its bias, and a weight's gradient with its accumulation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from planner.program import Accumulate, Combine, Compute, Gradient, Step
from spmd_runtime.execution.steps import Resolver, Run
from spmd_runtime.kernels import passes_for
from spmd_runtime.kernels.matmul import accumulating, is_by_weight, with_bias

_LOOK_AHEAD = 3


class Entry(NamedTuple):
    """One step, or several with what runs them together."""

    steps: tuple[Step, ...]
    freed: tuple[int, ...]
    run: Run | None = None


def fuse_products(resolver: Resolver, entries: Sequence[Entry], first: bool) -> list[Entry]:
    fused: list[Entry | None] = list(entries)
    for at, entry in enumerate(entries):
        step = entry.steps[0]
        if entry.run or not isinstance(step, Compute | Gradient) or not all(map(is_by_weight, resolver.sites(step))):
            continue
        for later, follower in enumerate(entries[at + 1 : at + 1 + _LOOK_AHEAD], at + 1):
            if follower.run:
                break
            if isinstance(step, Compute):
                run = _biased(resolver, step, follower.steps[0]) if step.output in follower.freed else None
            else:
                run = _accumulated(resolver, step, follower.steps[0]) if not first else None
            if run:
                # The bias may be made in between, and so may a reader of the product's other gradient.
                place, other = (later, at) if isinstance(step, Compute) else (at, later)
                fused[place], fused[other] = Entry((step, *follower.steps), entry.freed + follower.freed, run), None
            if run or not _may_pass(step, follower):
                break
    return [entry for entry in fused if entry]


def _may_pass(step: Compute | Gradient, between: Entry) -> bool:
    (other,) = between.steps
    if isinstance(step, Gradient):
        return isinstance(other, Combine) and step.gradients[1] not in other.inputs
    return isinstance(other, Combine) and step.output not in other.inputs and not set(step.inputs) & set(between.freed)


def _biased(resolver: Resolver, product: Compute, add: Step) -> Run | None:
    if not isinstance(add, Compute) or len(add.inputs) != 2 or add.inputs.count(product.output) != 1:
        return None
    position, values = 1 - add.inputs.index(product.output), resolver.program.values
    bias, (a, b), output = add.inputs[position], product.inputs, add.output
    fits = all(
        site.rule.op == "add" and site.shape(position) == site.shape(1 - position)[-1:] for site in resolver.sites(add)
    )
    if not (fits and values[bias].dtype == values[product.output].dtype and values[bias].type.is_float):
        return None
    work = list(zip(resolver.slots, map(with_bias, resolver.sites(product)), strict=True))

    def run() -> None:
        for slots, forward in work:
            slots[output] = forward(slots[a], slots[b], slots[bias])

    return run


def _accumulated(resolver: Resolver, step: Gradient, accumulate: Step) -> Run | None:
    """For a micro-batch after the first, when the total exists."""
    if not (
        isinstance(accumulate, Accumulate) and accumulate.when == "every" and accumulate.input == step.gradients[1]
    ):
        return None
    sites, (of_a, _), total = resolver.sites(step), step.gradients, accumulate.total
    if accumulate.input not in resolver.disposable or resolver.dtype(total) != resolver.dtype(accumulate.input):
        return None
    others = [passes_for(replace(site, wanted=(site.wanted[0], False))).backward for site in sites]
    work = list(zip(resolver.slots, map(accumulating, sites), others, strict=True))

    def run() -> None:
        for slots, add, backward in work:
            assert backward
            saved = [None if value is None else slots[value] for value in step.saved]
            add(slots[total], slots[step.upstream], saved[0])
            if of_a is not None:
                slots[of_a] = backward(slots[step.upstream], saved, None)[0]

    return run
