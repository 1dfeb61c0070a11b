"""Writes an outcome of the search down as a plan."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Literal

import cost_models
from planner.decisions import Decisions
from planner.graph.analysis import Analysis
from planner.graph.schema import Graph, Parameter
from planner.layouts.layout import Layout
from planner.pins.hlo import print_hlo
from planner.pins.placements import print_mapping, print_placements
from planner.plan import FORMAT_VERSION, Baseline, Notations, OpPlan, Plan, Search, TensorPlan
from planner.pricing.estimate import PricedProgram
from planner.pricing.fusion import fusion_groups
from planner.program import Compute, Program
from planner.rules import OUTPUT, Rule
from planner.stack import Stack
from planner.strategy import Strategy, place
from planner.summary import describe

MAX_OPS_NAMED = 5


def layout_text(layout: Layout, shape: tuple[int, ...]) -> str:
    """Such as `[16/8@0, 8192, 4096/8@1] partial@2`: each dim's size, its tiles and the mesh axes that cut it."""

    def axes(numbers: tuple[int, ...]) -> str:
        return "@" + ",".join(map(str, numbers))

    dims = (
        f"{size}/{count}{axes(cut.axes)}" if count > 1 else str(size)
        for size, count, cut in zip(shape, layout.counts, layout.cuts, strict=True)
    )
    return f"[{', '.join(dims)}]" + (f" partial{axes(layout.partial)}" if layout.partial else "")


def assemble(
    graph: Graph,
    analysis: Analysis,
    decisions: Decisions,
    priced: PricedProgram,
    search: Search,
    baselines: Sequence[Baseline],
) -> Plan:
    layouts = {layout: number for number, layout in enumerate(priced.program.layouts)}

    @cache
    def notations(layout: Layout, shape: tuple[int, ...]) -> Notations:
        layout = layout.values_only()
        printed = print_hlo(layout, shape), print_mapping(layout), print_placements(layout, shape)
        return Notations(layouts.setdefault(layout, len(layouts)), layout_text(layout, shape), layout.counts, *printed)

    @cache
    def sides(
        rule: Rule, strategy: Strategy
    ) -> tuple[tuple[tuple[int, ...], ...], tuple[Notations, ...], tuple[int, ...]]:
        placement = place(rule, strategy)
        outer = tuple(
            notations(layout, tensor.shape)
            for layout, tensor in zip(placement.outer, (*rule.operands, rule.result), strict=True)
        )
        return (
            tuple(each.cuts for each in outer[:OUTPUT]),
            outer,
            placement.inner[OUTPUT].largest_shape(rule.result.shape),
        )

    program, seconds, folding = priced.program, priced.op_seconds(), analysis.folding
    recomputed = {
        step.op
        for stage in program.stages
        for step in stage.backward
        if isinstance(step, Compute) and not priced.prices.rules[step.kernel].is_view
    }
    input_counts = {op.name: len(op.inputs) for op in graph.ops}
    ops: dict[str, OpPlan] = {}
    for number, stage in enumerate(program.stages):
        for step in stage.forward:
            if isinstance(step, Compute) and (name := step.op) not in ops:
                rule, strategy = priced.prices.rules[step.kernel], decisions.strategies[name]
                counts, outer, local_shape = sides(rule, strategy)
                # The divisor that the planner gives a mean loss is not one of the user's inputs.
                shown = slice(min(len(counts), input_counts.get(name, len(counts))))
                ops[name] = OpPlan(
                    op=rule.op,
                    strategy=counts[shown],
                    repeat=strategy.repeat,
                    stage=number,
                    inputs=outer[:OUTPUT],
                    output=outer[OUTPUT],
                    local_shape=local_shape,
                    time_s=seconds[name],
                    recomputed=name in recomputed,
                    block=folding.block.get(name),
                    template=folding.template[name],
                )
    tensors = {}
    # An input is listed as its own first port has it, not as the copy that counts over the whole batch.
    inputs = sorted(program.inputs, key=lambda port: program.values[port.value].tensor != port.name)[::-1]
    for port in (*inputs, *program.parameters, *program.buffers):
        layout, shape = program.layout_of(port.value), program.values[port.value].shape
        stored, used, zero = decisions.holdings.get(port.name) or (layout, layout, 0)
        degree = stored.mesh.count(stored.cut_axes) // used.mesh.count(used.cut_axes)
        # A pin says how a weight is held, which is no choice of ZeRO.
        degree = 1 if port.name in decisions.pinned_tensors else degree
        kind: Literal["input", "parameter", "buffer"] = "input"
        if port.name in decisions.holdings:
            kind = "parameter" if isinstance(analysis.graph.sources[port.name], Parameter) else "buffer"
        regathered = degree > 1 and zero == 3 and port.name in analysis.saved
        tensors[port.name] = TensorPlan(
            kind, shape, notations(layout, shape), port.stages, zero if degree > 1 else 0, max(degree, 1), regathered
        )
    cluster, training = priced.cluster.resolved(), analysis.training
    plan = Plan.model_construct(
        format_version=FORMAT_VERSION,
        id="",
        cost_model_version=cost_models.VERSION,
        mode="train" if analysis.is_training else "infer",
        parallelism=describe(analysis, decisions, seconds, recomputed),
        estimate=priced.estimate,
        search=search,
        baselines=tuple(baselines),
        warnings=tuple(_warnings(analysis, program)),
        measurements=(),
        # As they come back from a file, with every field set, so that the id is the same there.
        cluster=cluster.model_validate(cluster.model_dump()),
        training=training.model_validate(training.model_dump()),
        ops=ops,
        tensors={source.name: tensors[source.name] for source in graph.sources if source.name in tensors},
        collectives=priced.collectives(),
        fusion_groups=tuple(tuple(step.op for step in group.steps) for group in fusion_groups(program)),
        graph=graph,
        program=replace(program, layouts=tuple(layouts)),
    )
    return plan.model_copy(update={"id": plan.content_id()})


def _warnings(analysis: Analysis, program: Program) -> list[str]:
    without_rule: dict[str, list[str]] = {}
    for name, _, rule in analysis.graph.nodes.values():
        if rule.family == "opaque" and not rule.splittable and program.devices > 1:
            without_rule.setdefault(str(rule.attrs.get("name", rule.op)), []).append(name)
    warnings = [
        f"{op} has no rule, so it runs repeated on every device: {', '.join(names[:MAX_OPS_NAMED])}"
        + (f" and {len(names) - MAX_OPS_NAMED} more." if len(names) > MAX_OPS_NAMED else ".")
        for op, names in without_rule.items()
    ]
    if analysis.training.stack != Stack():
        warnings.append(
            "The estimate is for the software that `training.stack` describes. Shardwright's own runtime takes another "
            "time, and may need more memory: plan without `stack` to run the plan here."
        )
    if analysis.is_training and not analysis.differentiated:
        warnings.append("The loss depends on nothing that requires a gradient, so the plan has no backward pass.")
    warnings += [
        f"The pin on {name} has no effect, as no output depends on it."
        for name in (*analysis.pins.ops, *analysis.pins.tensors)
        if name not in analysis.graph.types
    ]
    return warnings
