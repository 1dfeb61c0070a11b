"""Opens stored plans, and refuses damaged ones."""

import os
from pathlib import Path

from planner.collecting import collecting_rarely
from planner.errors import InvalidInputError
from planner.files import read_document
from planner.plan import FORMAT_VERSION, OpPlan, Plan
from planner.program import Compute, Kernel
from planner.schema import validate


@collecting_rarely()
def load_plan(path: str | os.PathLike[str]) -> Plan:
    document = read_document(Path(path), unique_keys=False)
    try:
        return plan_from_dict(document)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def plan_from_dict(document: object) -> Plan:
    if not isinstance(document, dict) or "format_version" not in document:
        raise InvalidInputError("this is not a plan: it has no `format_version`. Make one with `shardwright plan`.")
    if document["format_version"] != FORMAT_VERSION:
        raise InvalidInputError(
            f"the plan has format version {document['format_version']!r:.20}, and this release reads {FORMAT_VERSION}. "
            "Upgrade Shardwright."
        )
    plan = validate(Plan, document)
    if plan.id != plan.content_id() or not _describes_its_program(plan):
        raise InvalidInputError(
            "the plan does not match its id or its own program, so it was edited or damaged. Plan again."
        )
    return plan


def _describes_its_program(plan: Plan) -> bool:
    """Checks the references in the parts that the id does not cover."""
    program, stages = plan.program, range(len(plan.program.stages))
    ranks = {layout: len(each.cuts) for layout, each in enumerate(program.layouts)}
    kernels = {step.op: program.kernels[step.kernel] for step in program.steps() if isinstance(step, Compute)}
    shapes = {
        port.name: program.values[port.value].shape for port in (*program.inputs, *program.parameters, *program.buffers)
    }

    def is_consistent(op: OpPlan, kernel: Kernel) -> bool:
        expected = [ranks[layout] for layout in (*kernel.reads, kernel.writes)]
        has_layouts = [ranks.get(each.layout) for each in (*op.inputs, op.output)] == expected
        return has_layouts and op.op == kernel.op and op.stage in stages and op.template in plan.ops

    return (
        plan.ops.keys() == kernels.keys()
        and all(is_consistent(op, kernels[name]) for name, op in plan.ops.items())
        and plan.tensors.keys() == shapes.keys()
        and all(
            ranks.get(held.layout.layout) == len(held.shape) == len(shapes[name]) for name, held in plan.tensors.items()
        )
        and all(each.stage in stages for each in plan.collectives)
        and len(plan.parallelism.axes) == len(plan.parallelism.mesh)
    )
