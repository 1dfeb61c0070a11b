"""The options of every op in one configuration."""

from collections.abc import Mapping
from functools import lru_cache

from planner.layouts.layout import Layout
from planner.request import Recipe
from planner.rules import OUTPUT, Rule
from planner.search.choices import Choices
from planner.search.context import Context
from planner.search.options import Options, Roles, pinned_options, searched_options
from planner.search.roles import AxisKind, Traits, allowed_roles
from planner.search.space import Configuration
from planner.strategy import REPEAT, Strategy, following, place

MAX_FOLLOWED_PINS = 4


@lru_cache(maxsize=16_384)
def _allowed(
    rule: Rule, traits: Traits, kinds: tuple[AxisKind, ...], sequence_parallel: bool | None
) -> tuple[Roles, ...]:
    return tuple(allowed_roles(rule, traits, kind, sequence_parallel) for kind in kinds)


def enumerate_options(
    context: Context, configuration: Configuration, recipe: Recipe, rules: Mapping[str, Rule]
) -> dict[str, Options]:
    analysis, axes = context.analysis, configuration.axes
    pinned = _pinned(context, rules)
    followed = _followed(context, configuration, rules, pinned)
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
    found = {name: (pins.ops[name],) for name in rules if name in pins.ops}
    for name in pins.tensors.keys() & rules.keys() - found.keys():
        inputs, rule = analysis.graph.nodes[name].inputs, rules[name]
        if (
            rule.family == "pointwise"
            and len(inputs) == 1
            and inputs[0] in pins.tensors
            and len(analysis.copies[name]) == 1
        ):
            ends = ((0, pins.tensors[inputs[0]]), (OUTPUT, pins.tensors[name]))
            strategies = (
                following(rule, *end) or Strategy(end[1].mesh, (REPEAT,) * len(end[1].mesh.shape)) for end in ends
            )
            found[name] = tuple(dict.fromkeys(strategies))  # type: ignore[assignment]
    return found  # type: ignore[return-value]


def _followed(
    context: Context,
    configuration: Configuration,
    rules: Mapping[str, Rule],
    pinned: Mapping[str, tuple[Strategy, ...]],
) -> dict[str, tuple[Strategy, ...]]:
    """Spreads the pinned layouts that the mesh cannot express to the ops around them, and on from there."""
    analysis, mesh = context.analysis, configuration.axes.mesh
    found: dict[str, tuple[Strategy, ...]] = {}
    pending: list[tuple[str, Layout]] = [
        (name, layout) for name, layout in context.pins.tensors.items() if name in analysis.flow_of
    ]

    def offer(name: str, strategy: Strategy) -> None:
        tensors = (*analysis.graph.nodes[name].inputs, name)
        pending.extend(zip(tensors, place(rules[name], strategy).outer, strict=True))

    for name, strategies in pinned.items():
        offer(name, strategies[0])
    seen = set()
    for name, layout in pending:
        layout = layout.values_only().canonical()
        if (analysis.flow_of[name], layout) in seen or not Choices.pinned([layout], mesh, is_read=False).foreign:
            continue
        seen.add((analysis.flow_of[name], layout))
        flow = context.flow(name)
        for op, operand in [*flow.readers, *([(flow.producer, OUTPUT)] if flow.producer else [])]:
            known = found.get(op, ())
            strategy = (
                None if op in pinned or len(known) >= MAX_FOLLOWED_PINS else following(rules[op], operand, layout)
            )
            if strategy and strategy not in known:
                variants = (strategy, strategy.with_shared_repeats()) if any(analysis.wanted[op]) else (strategy,)
                found[op] = tuple(dict.fromkeys((*known, *variants)))
                offer(op, strategy)
    return found
