"""Lists what one pass of a stage does in one micro-batch: its steps, the waits for overlapped moves, and the frees."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.lifetimes import Lifetimes
from planner.program import Compute, Gradient, Move, Program, SendRecv, Step, reads, writes
from spmd_runtime.execution.steps import Resolver, Run


class Instruction(NamedTuple):
    label: str
    run: Run
    freed: list[int]


def label_of(program: Program, step: Step) -> str:
    match step:
        case Compute():
            return step.op
        case Gradient():
            return f"{step.op} (backward)"
        case SendRecv():
            return f"{step.role} {step.message}"
        case _:
            return f"{step.kind if isinstance(step, Move) else step.step} {program.values[writes(step)[0]].tensor}"


def listing(
    resolver: Resolver, stage: int, lifetimes: Lifetimes, backward: bool, first: bool, last: bool
) -> list[Instruction]:
    program, passes = resolver.program, resolver.program.stages[stage]
    steps = passes.backward if backward else passes.forward
    freed: Sequence[tuple[int, ...]] = lifetimes.freed[len(passes.forward) if backward else 0 :]
    instructions = [Instruction("start", lambda: None, [])]
    waits: dict[int, Instruction] = {}
    """By the results of the moves that are under way."""

    def wait_for(values: Sequence[int]) -> None:
        for value in values:
            if wait := waits.get(value):
                instructions.append(wait)
                for result in [result for result, other in waits.items() if other is wait]:
                    del waits[result]

    for step, dead in zip(steps, freed, strict=False):
        if step.when == "every" or (first if step.when == "first" else last):
            wait_for(reads(step))
            label = label_of(program, step)
            if isinstance(step, Move) and step.kind != "local":
                start, finish = resolver.start_and_finish(step)
                instructions.append(Instruction(label, start, []))
                waits |= dict.fromkeys(writes(step), Instruction(f"wait for {label}", finish, []))
                wait_for(() if step.overlap else writes(step))
            else:
                instructions.append(Instruction(label, resolver.resolve(step), []))
        for value in dead:
            if last or value not in lifetimes.lasting:
                waits.get(value, instructions[-1]).freed.append(value)
    wait_for(list(waits))
    return instructions
