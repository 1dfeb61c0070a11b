"""A plan's id vouches for its program, but not for the parts that describe it. This checks those."""

import math

from planner.errors import InvalidInputError
from planner.plan import OpPlan, Plan
from planner.program import Compute, Kernel

MAX_PASSES = 4_000_000
"""Stages times micro-batches."""


def require_plan(plan: object) -> None:
    if not isinstance(plan, Plan):
        raise InvalidInputError(f"This needs a Plan, not a {type(plan).__name__}. Use `plan` or `load_plan` first.")


def check_consistent(plan: Plan) -> None:
    require_plan(plan)
    program, stages = plan.program, range(len(plan.program.stages))
    ranks = {number: len(layout.cuts) for number, layout in enumerate(program.layouts)}
    forward = (step for stage in program.stages for step in stage.forward if isinstance(step, Compute))
    kernels = {step.op: program.kernels[step.kernel] for step in forward}
    ports = (*program.inputs, *program.parameters, *program.buffers)
    shapes = {port.name: program.values[port.value].shape for port in ports}

    def describes(op: OpPlan, kernel: Kernel) -> bool:
        expected = [ranks[layout] for layout in (*kernel.reads, kernel.writes)]
        has_layouts = [ranks.get(each.layout) for each in (*op.inputs, op.output)] == expected
        return has_layouts and op.op == kernel.op and op.stage in stages and op.template in plan.ops

    holds = {
        "`ops` does not describe the program's ops": plan.ops.keys() == kernels.keys()
        and all(describes(op, kernels[name]) for name, op in plan.ops.items()),
        "`tensors` does not describe the program's inputs and weights": plan.tensors.keys() == shapes.keys()
        and all(
            ranks.get(held.layout.layout) == len(held.shape) == len(shapes[name]) for name, held in plan.tensors.items()
        ),
        "a collective is in no stage": all(each.stage in stages for each in plan.collectives),
        "`parallelism` does not name each axis": len(plan.parallelism.axes) == len(plan.parallelism.mesh),
        "the program is for another number of devices": program.world_size == plan.cluster.device_count
        and math.prod(plan.parallelism.mesh) == program.devices
        and all(layout.mesh.size == program.devices for layout in program.layouts),
        "its stages do not divide among its ranks": stages and not len(stages) % program.pipeline_ranks,
        "its micro-batches cannot be interleaved": len(stages) <= program.pipeline_ranks
        or not program.micro_batches % program.pipeline_ranks,
        f"it has more than {MAX_PASSES:,} passes": len(stages) * program.micro_batches <= MAX_PASSES,
    }
    if faults := [fault for fault, is_sound in holds.items() if not is_sound]:
        raise InvalidInputError(f"The plan was edited or damaged: {faults[0]}. Plan again.")
