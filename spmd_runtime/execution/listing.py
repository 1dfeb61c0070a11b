"""Lists what one pass of a stage does in one micro-batch: its steps, the waits for overlapped moves, and the frees."""

from collections.abc import Sequence
from typing import NamedTuple

from planner.lifetimes import Lifetimes
from planner.program import Compute, Gradient, Move, Program, SendRecv, Step
from spmd_runtime.execution.compiling import Compiler
from spmd_runtime.execution.fusions import Entry, fuse_products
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
            return f"{step.kind if isinstance(step, Move) else step.step} {program.values[step.writes[0]].tensor}"


def _entries(
    program: Program, stage: int, lifetimes: Lifetimes, backward: bool, first: bool, last: bool
) -> list[Entry]:
    passes, entries = program.stages[stage], list[Entry]()
    steps, frees = (
        (passes.backward, lifetimes.freed[len(passes.forward) :]) if backward else (passes.forward, lifetimes.freed)
    )
    for step, dead in zip(steps, frees, strict=False):
        freed = tuple(value for value in dead if last or value not in lifetimes.lasting)
        if step.when == "every" or (first if step.when == "first" else last):
            entries.append(Entry((step,), freed))
        elif entries:
            entries[-1] = entries[-1]._replace(freed=entries[-1].freed + freed)
    return entries


def listing(
    resolver: Resolver, compiler: Compiler, stage: int, lifetimes: Lifetimes, backward: bool, first: bool, last: bool
) -> list[Instruction]:
    entries = compiler.fuse(_entries(resolver.program, stage, lifetimes, backward, first, last))
    instructions: list[Instruction] = []
    waits: dict[int, Instruction] = {}
    """By the results of the moves that are under way."""

    def wait_for(values: Sequence[int]) -> None:
        for value in values:
            if wait := waits.get(value):
                instructions.append(wait)
                for result in [result for result, other in waits.items() if other is wait]:
                    del waits[result]

    for steps, freed, run in fuse_products(resolver, entries, first):
        wait_for([value for step in steps for value in step.reads])
        step, label = steps[0], " + ".join(label_of(resolver.program, step) for step in steps)
        if isinstance(step, Move) and step.kind != "local":
            start, finish = resolver.start_and_finish(step)
            instructions.append(Instruction(label, start, []))
            waits |= dict.fromkeys(step.writes, Instruction(f"wait for {label}", finish, []))
            wait_for(() if step.overlap else step.writes)
        else:
            instructions.append(Instruction(label, run or resolver.resolve(step), []))
        for value in freed:
            waits.get(value, instructions[-1]).freed.append(value)
    wait_for(list(waits))
    return instructions
