"""Which tensors a step may overwrite. Views and gradients that pass through an op share memory with other values."""

from collections import Counter
from collections.abc import Callable, Iterable

from planner.program import Accumulate, Combine, Compute, Gradient, Move, Program, Step


def reader_counts(program: Program) -> Counter[int]:
    """Leaving through a port counts as being read."""
    counts = Counter(value for step in program.steps() for value in step.reads)
    counts.update(port.value for port in program.outputs)
    ports = (*program.inputs, *program.parameters, *program.buffers)
    counts.update(value for port in ports for value in (port.gradient, port.update) if value is not None)
    return counts


def disposable(program: Program, steps: Iterable[Step], is_fresh: Callable[[Compute | Gradient], bool]) -> set[int]:
    """Values whose memory nothing else shares, and that one step reads once."""
    readers, found, steps = reader_counts(program), set[int](), list(steps)
    read_when = {value: step.when for step in steps for value in step.reads}
    for step in steps:
        results = step.writes
        inherits = len(results) == 1 and bool(step.reads) and found.issuperset(step.reads)
        match step:
            case Compute():
                is_own = is_fresh(step) or inherits
            case Gradient():
                is_own = is_fresh(step) or (len(results) == 1 and step.upstream in found)
            case Move():
                is_own = step.kind != "local" or inherits
            case Combine():
                dtypes = {program.values[value].dtype for value in (*step.inputs, step.output)}
                is_own = len(step.inputs) != 1 or len(dtypes) > 1 or inherits
            case _:
                is_own = isinstance(step, Accumulate)
        # What outlasts a micro-batch may be read in the next one too.
        when = "last" if isinstance(step, Accumulate) else step.when
        if is_own:
            found.update(
                value
                for value in results
                if readers[value] == 1 and (program.micro_batches == 1 or read_when.get(value) == when)
            )
    return found
