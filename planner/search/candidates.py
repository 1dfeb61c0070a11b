"""The options of every op in one configuration."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from planner.errors import StrategyError
from planner.graph.folding import SMALL_GRAPH_OPS
from planner.graph.typed import Node
from planner.layouts.layout import Layout
from planner.layouts.mesh import Mesh
from planner.pins.ops import strategy_from_layouts
from planner.request import Recipe
from planner.rules import OUTPUT, Rule
from planner.search.choices import Choices
from planner.search.context import Context
from planner.search.options import Options, Roles, pinned_options, searched_options
from planner.search.roles import AxisKind, Traits, allowed_roles, within_limit
from planner.search.space import Configuration
from planner.strategy import REPEAT, Strategy, following, place, roles_of

MAX_FOLLOWED_PINS = 4
"""For one op, so that many pins on different meshes do not multiply the work."""


@lru_cache(maxsize=16_384)
def _allowed(
    rule: Rule, traits: Traits, kinds: tuple[AxisKind, ...], sequence_parallel: bool | None
) -> tuple[Roles, ...]:
    return within_limit(rule, traits, [allowed_roles(rule, traits, kind, sequence_parallel) for kind in kinds])


def enumerate_options(
    context: Context, configuration: Configuration, recipe: Recipe, rules: Mapping[str, Rule]
) -> dict[str, Options]:
    analysis, axes = context.analysis, configuration.axes
    pinned = _pinned(context, rules)
    followed = _followed(context, axes.mesh, rules, pinned)
    shared = (context.links, analysis.training)
    options = {}
    for name, rule in rules.items():
        if name in pinned:
            options[name] = pinned_options(rule, analysis.wanted[name], axes.mesh, pinned[name], *shared)
        else:
            allowed = _allowed(rule, context.traits[name], axes.kinds, recipe.sequence_parallel)
            options[name] = searched_options(
                rule, analysis.wanted[name], axes.mesh, allowed, followed.get(name, ()), *shared
            )
    return options


def _pinned(context: Context, rules: Mapping[str, Rule]) -> dict[str, tuple[Strategy, ...]]:
    """Besides pinned ops, a pointwise op between two pinned tensors: it takes one side's layout, so that a single
    reshard with the fewest bytes joins them."""
    pins, analysis = context.pins, context.analysis
    found: dict[str, tuple[Strategy, ...]] = {}
    for name, rule in rules.items() if pins else ():
        inputs = analysis.graph.nodes[name].inputs
        if name in pins.ops:
            found[name] = (pins.ops[name],)
        elif (
            rule.family == "pointwise"
            and len(inputs) == len(analysis.copies[name]) == 1
            and all(tensor in pins.tensors for tensor in (*inputs, name))
        ):
            ends = ((0, pins.tensors[inputs[0]]), (OUTPUT, pins.tensors[name]))
            strategies = (following(rule, operand, layout) or _repeated(layout) for operand, layout in ends)
            found[name] = tuple(dict.fromkeys(strategies))
    return found


def _repeated(layout: Layout) -> Strategy:
    return Strategy(layout.mesh, (REPEAT,) * len(layout.mesh.shape))


def _followed(
    context: Context, mesh: Mesh, rules: Mapping[str, Rule], pinned: Mapping[str, tuple[Strategy, ...]]
) -> dict[str, tuple[Strategy, ...]]:
    """Spreads the pinned layouts that the mesh cannot express to the ops around them, and on from there."""
    analysis = context.analysis
    found: dict[str, list[Strategy]] = {}
    pending = [(name, layout) for name, layout in context.pins.tensors.items() if name in analysis.flow_of]
    nearest: dict[str, dict[int, Layout]] = {}

    def spread(op: str, strategy: Strategy) -> None:
        tensors = (*analysis.graph.nodes[op].inputs, op)
        pending.extend(zip(tensors, place(rules[op], strategy).outer, strict=True))

    def offer(op: str, strategy: Strategy | None) -> None:
        known = found.setdefault(op, [])
        if strategy and strategy not in known and len(known) < MAX_FOLLOWED_PINS:
            known.append(strategy)
            spread(op, strategy)

    for name, strategies in pinned.items():
        spread(name, strategies[0])
    seen = set()
    # The list grows as it is read, so layouts reach each op in the order of their distance from a pin.
    for name, layout in pending:
        layout = layout.values_only().canonical()
        if (analysis.flow_of[name], layout) in seen:
            continue
        seen.add((analysis.flow_of[name], layout))
        flow, is_foreign = context.flow(name), _is_foreign(layout, mesh)
        for op, operand in [*flow.readers, *([(flow.producer, OUTPUT)] if flow.producer else [])]:
            if op in pinned:
                continue
            inputs = nearest.setdefault(op, {})
            if operand != OUTPUT and operand not in inputs:
                inputs[operand] = layout
                if len(inputs) > 1 and any(_is_foreign(each, mesh) for each in inputs.values()):
                    offer(op, _following_all(analysis.graph.nodes[op]._replace(rule=rules[op]), inputs, mesh))
            if is_foreign:
                offer(op, following(rules[op], operand, layout))
    is_small = len(analysis.graph.nodes) <= SMALL_GRAPH_OPS
    return {op: _variants(rules[op], known, any(analysis.wanted[op]), is_small) for op, known in found.items()}


def _is_foreign(layout: Layout, mesh: Mesh) -> bool:
    return bool(Choices.pinned([layout], mesh, is_read=False).foreign)


def _following_all(node: Node, inputs: Mapping[int, Layout], mesh: Mesh) -> Strategy | None:
    """The strategy that takes several inputs as they are, if they agree."""
    layouts = [
        inputs.get(operand) or Layout.replicated(mesh, tensor.rank) for operand, tensor in enumerate(node.rule.operands)
    ]
    try:
        return replace(strategy_from_layouts(node, layouts, mesh.size), given=())
    except StrategyError:
        return None


def _variants(rule: Rule, strategies: list[Strategy], has_gradient: bool, is_small: bool) -> tuple[Strategy, ...]:
    """Devices that a followed layout leaves over may share the gradient or, in a small graph, the work."""
    found = list(strategies)
    for strategy in (each for each in strategies if each.repeat > 1):
        found += [strategy.with_shared_repeats()] * has_gradient
        for split in roles_of(rule, False) if is_small and rule.products else ():
            if len(split.split) == 1 and split not in strategy.roles:
                found.append(replace(strategy, roles=tuple(split if role.repeats else role for role in strategy.roles)))
    return tuple(dict.fromkeys(found))
