"""When each value can be freed. The memory estimate and the runtime both follow this."""

from dataclasses import dataclass

from planner.program import Program, Stage


@dataclass(frozen=True)
class Lifetimes:
    lasting: frozenset[int]
    """Values that all of a stage's micro-batches share: ports without a batch dim, totals, and what `first` steps
    make for the others."""
    freed: tuple[tuple[int, ...], ...]
    """For each step, forward then backward, the values that nothing reads after it.

    A value among them is absent where its step did not run. A lasting one goes only in the last micro-batch, and one
    that an overlapped move reads goes when the move ends. Parameters, buffers and what leaves through a port are never
    listed.
    """


def lifetimes(program: Program) -> list[Lifetimes]:
    """One entry per stage."""
    state = (*program.parameters, *program.buffers)
    ports = (*program.inputs, *state, *program.outputs)
    kept = {port.value for port in (*state, *program.outputs)}
    kept |= {value for port in ports for value in (port.gradient, port.update) if value is not None}
    kept |= (shared := {port.value for port in (*program.inputs, *state) if port.batch_dim is None})
    return [_of_stage(stage, kept, shared) for stage in program.stages]


def _of_stage(stage: Stage, kept: set[int], shared: set[int]) -> Lifetimes:
    steps = (*stage.forward, *stage.backward)
    lasting, made_once, read_again = set(shared), set[int](), set[int]()
    last_use: dict[int, int] = {}
    for position, step in enumerate(steps):
        read, written = step.reads, step.writes
        for value in read + written:
            last_use[value] = position
        if step.when == "first":
            made_once.update(written)
        else:
            read_again.update(read)
        if step.step == "accumulate":
            lasting.add(step.total)
    # What only leads from one `first` step to another, such as a weight's cast before its gather, need not last.
    lasting = (lasting - made_once) | (made_once & (read_again | kept))
    freed: list[tuple[int, ...]] = [()] * len(steps)
    for value, position in last_use.items():
        if value not in kept:
            freed[position] += (value,)
    return Lifetimes(frozenset(lasting), tuple(freed))
