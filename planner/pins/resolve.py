"""Matches a request's `strategies` with the graph's names."""

import fnmatch
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeGuard

from planner.errors import InvalidInputError, StrategyError, suggestion
from planner.graph.schema import Input
from planner.graph.typed import Node, TypedGraph
from planner.layouts.layout import Cut, Layout
from planner.pins import counts
from planner.pins.hlo import parse_hlo
from planner.pins.ops import strategy_from_layouts
from planner.pins.placements import parse_mesh_layout
from planner.strategy import Strategy

MAX_GLOB_MATCHES = 20_000_000
"""Globs times names."""


@dataclass(frozen=True)
class Pins:
    ops: Mapping[str, Strategy] = field(default_factory=dict)
    tensors: Mapping[str, Layout] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ops or self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.ops or name in self.tensors


class _Pin(NamedTuple):
    strategy: Strategy | None
    layout: Layout | None


def resolve_pins(graph: TypedGraph, strategies: Mapping[str, Any], devices: int) -> Pins:
    weights = (source for source in graph.sources.values() if not isinstance(source, Input))
    names = {alias: source.name for source in weights for alias in source.aliases}
    names |= {name: name for name in graph.types}
    if sum(key not in names for key in strategies) * len(names) > MAX_GLOB_MATCHES:
        raise StrategyError("strategies: there are too many globs for a graph of this size. Use fewer, or exact names.")
    exact = {names[key] for key in strategies if key in names}
    found: dict[tuple[str, int], tuple[str, Any]] = {}
    for key, pin in strategies.items():
        parsed: dict[object, _Pin] = {}
        for name in _matches(key, pin, names, graph):
            if key not in names and name in exact:
                continue
            node = graph.nodes.get(name)
            alike = node.rule if node else (type(graph.sources[name]), graph.types[name])
            if alike not in parsed:
                parsed[alike] = _parse(key, name, pin, graph, devices)
            for slot, value in enumerate(parsed[alike]):
                if value is not None and (earlier := found.setdefault((name, slot), (key, value)))[1] != value:
                    raise StrategyError(f"{name}: the pins {earlier[0]!r} and {key!r} disagree. Pin it by its name.")
    by_slot = [{name: value for (name, slot), (_, value) in found.items() if slot == wanted} for wanted in (0, 1)]
    return Pins(*by_slot)


def _matches(key: str, pin: Any, names: Mapping[str, str], graph: TypedGraph) -> list[str]:
    if key in names:
        return [names[key]]
    pattern = re.compile(fnmatch.translate(key))
    pins_ops = isinstance(pin, list) or (isinstance(pin, dict) and "inputs" in pin)
    matched = [name for alias, name in names.items() if pattern.match(alias) and (name in graph.nodes or not pins_ops)]
    if not matched:
        wider = f"*.{key}"
        lacks_prefix = not key.startswith("*") and fnmatch.filter(names, wider)
        hint = f" A pin must match the whole name. Did you mean {wider!r}?" if lacks_prefix else suggestion(key, names)
        raise StrategyError(f"The pin {key!r} matches no {'op' if pins_ops else 'tensor or op'}.{hint}")
    return matched


def _parse(key: str, name: str, pin: Any, graph: TypedGraph, devices: int) -> _Pin:
    try:
        if isinstance(pin, dict) and pin.keys() & {"inputs", "output"}:
            if unknown := pin.keys() - {"inputs", "output"}:
                raise StrategyError(f"unknown key {min(unknown)!r}.{suggestion(min(unknown), ['inputs', 'output'])}")
            inputs, output = pin.get("inputs"), pin.get("output")
        else:
            inputs, output = (pin, None) if isinstance(pin, list) else (None, pin)
        if inputs is None and output is None:
            raise StrategyError("the pin is empty.")
        node = graph.nodes.get(name)
        if node is None and inputs is not None:
            raise StrategyError('a list pins an op, but this is a tensor. Give one layout, or {"output": [2, 4]}.')
        strategy = _op_strategy(node, inputs, devices) if node and inputs is not None else None
        if output is None:
            return _Pin(strategy, None)
        if isinstance(output, list) and len(output) == 1 and _is_counts(output[0]):
            output = output[0]
        if node and _is_counts(output):
            return _Pin(strategy, counts.result_from_counts(node, strategy, output, devices).canonical())
        layout = parse_layout(name, output, graph.types[name].shape, devices).canonical()
        if layout.partial and node is None and not isinstance(graph.sources[name], Input):
            raise StrategyError(
                "a parameter or buffer cannot be held as a partial sum, since no optimizer could update it."
            )
        if layout.partial and graph.types[name].dtype == "bool":
            raise StrategyError("a bool tensor cannot be a partial sum.")
        return _Pin(strategy, layout)
    except InvalidInputError as error:
        raise StrategyError(f"{name}{'' if key == name else f' (pinned by {key!r})'}: {error}") from None


def _is_counts(entry: object) -> TypeGuard[list[int]]:
    return isinstance(entry, list) and all(type(count) is int for count in entry)


def _op_strategy(node: Node, inputs: object, devices: int) -> Strategy:
    if not isinstance(inputs, list) or len(inputs) != len(node.inputs) or (inputs and _is_counts(inputs)):
        raise StrategyError(
            f"the pin must be a list with one entry for each of the op's inputs ({', '.join(node.inputs[:8])}), "
            "such as [[2, 4], [4, 1]] for two matrices."
        )
    if all(map(_is_counts, inputs)):
        layouts = counts.layouts_from_counts(node, inputs, devices)
    else:
        entries = zip(node.inputs, inputs, node.rule.operands, strict=True)
        layouts = [parse_layout(name, entry, operand.shape, devices) for name, entry, operand in entries]
    return strategy_from_layouts(node, layouts, devices)


def parse_layout(name: str, pin: object, shape: tuple[int, ...], devices: int) -> Layout:
    """A single layout in any notation."""
    if isinstance(pin, str):
        return parse_hlo(pin, shape, devices)
    if isinstance(pin, dict):
        return parse_mesh_layout(pin, shape, devices)
    if not _is_counts(pin):
        raise StrategyError(f"the layout of {name} must be an HLO string, an object with a `mesh`, or cut counts.")
    counts.check_counts(name, pin, len(shape))
    return Layout(counts.counted_mesh(pin, devices), tuple(Cut((dim,)) for dim in range(len(shape))))
