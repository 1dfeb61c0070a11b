"""Follows the batch, the sequence and the hidden dim through a graph."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from planner.errors import InvalidInputError
from planner.graph.schema import Input
from planner.graph.typed import Node, TypedGraph
from planner.rules import OUTPUT, Rule

Place = tuple[str, int]
"""A tensor and one of its dims."""


@dataclass(frozen=True)
class Dim:
    """Dims that the rules tie together."""

    graph: TypedGraph
    places: frozenset[Place]

    def __bool__(self) -> bool:
        return bool(self.places)

    @cached_property
    def of(self) -> Mapping[str, int]:
        """For each tensor that has it, which dim it is."""
        return dict(sorted(self.places, reverse=True))

    def factors(self, node: Node) -> set[str]:
        names = (*node.inputs, node.name)
        found = (
            factor
            for name, dims in zip(names, node.rule.dims, strict=True)
            for dim, factor in enumerate(dims)
            if (name, dim) in self.places
        )
        return {factor for factor in found if factor}

    @cached_property
    def size(self) -> int | None:
        """Its size in the inputs."""
        sizes = [source.shape[self.of[name]] for name, source in self.graph.sources.items() if name in self.of]
        return sizes[0] if sizes else None

    @cached_property
    def granules(self) -> int:
        """Into how many equal parts it can be cut everywhere."""
        return math.gcd(*{self.graph.types[name].shape[dim] for name, dim in self.places}) or 1


class Dims:
    def __init__(self, graph: TypedGraph) -> None:
        self.graph = graph
        self._class: dict[Place, list[Place]] = {}
        links: dict[Rule, list[list[tuple[int, int]]]] = {}
        for node in graph.nodes.values():
            if node.rule not in links:
                links[node.rule] = _tied_dims(node.rule)
            names = (*node.inputs, node.name)
            for tied in links[node.rule]:
                self._join([(names[operand], dim) for operand, dim in tied])
        # Two ports of one input have the same dims.
        for name, source in graph.sources.items():
            for dim in range(len(source.shape)) if source.name != name else ():
                self._join([(name, dim), (source.name, dim)])

    def _join(self, places: list[Place]) -> None:
        largest = self._class.setdefault(places[0], [places[0]])
        for place in places[1:]:
            other = self._class.get(place) or [place]
            if other is not largest:
                largest, other = (largest, other) if len(largest) >= len(other) else (other, largest)
                largest += other
                self._class.update(dict.fromkeys((*other, place), largest))

    def _dim(self, seeds: Iterable[Place]) -> Dim:
        classes = {id(members): members for seed in seeds for members in [self._class.get(seed) or [seed]]}
        places = (place for members in classes.values() for place in members if place[0] in self.graph.types)
        return Dim(self.graph, frozenset(places))

    @cached_property
    def _inputs(self) -> dict[str, Input]:
        return {name: source for name, source in self.graph.sources.items() if isinstance(source, Input)}

    def _declared(self, key: str) -> list[Place]:
        seeds = []
        for name, source in self._inputs.items():
            if isinstance(dim := getattr(source, key), int):
                if not -len(source.shape) <= dim < len(source.shape):
                    raise InvalidInputError(f"{name}: {key} is {dim}, but the input has {len(source.shape)} dims.")
                seeds.append((name, dim % len(source.shape)))
        return seeds

    @cached_property
    def batch(self) -> Dim:
        """As declared, or else dim 0 of the first input that has samples there, which no parameter has."""
        declared = self._declared("batch_dim")
        guesses = [[(name, 0)] for name, source in self._inputs.items() if source.shape and source.batch_dim == "auto"]
        for seeds in [declared] if declared else guesses:
            dim = self._dim(seeds)
            holders = (name for name in self.graph.sources if name in dim.of)
            if len(dim.of) == len(dim.places) and all(
                name in self._inputs and self._inputs[name].batch_dim is not None for name in holders
            ):
                return dim
        return self._dim([])

    @cached_property
    def seq(self) -> Dim:
        """As declared, and that of attention's queries; or else dim 1 of an input, if no parameter has it."""
        queries = ((node.name, 2) for node in self.graph.nodes.values() if node.rule.scores)
        if seeds := [*self._declared("seq_dim"), *queries]:
            return self._dim(seeds)
        # Token ids are [batch, sequence], and features have a dim more.
        inputs = (
            name
            for name, each in self._inputs.items()
            if len(each.shape) > 1 + each.type.is_float and each.seq_dim == "auto"
        )
        guesses = (self._dim([(name, 1)]) for name in inputs if self.batch.of.get(name) == 0)
        weights = self.graph.sources.keys() - self._inputs.keys()
        return next((dim for dim in guesses if weights.isdisjoint(dim.of)), self._dim([]))

    @cached_property
    def hidden(self) -> Dim:
        """What layer norms normalise."""
        norms = (node for node in self.graph.nodes.values() if node.rule.op in ("layer_norm", "rms_norm"))
        wide = (node for node in norms if node.rule.result.rank <= 3)
        return self._dim((node.name, node.rule.attrs["axis"][-1]) for node in wide)


def _tied_dims(rule: Rule) -> list[list[tuple[int, int]]]:
    tied: dict[str, list[tuple[int, int]]] = {}
    for operand in (*range(len(rule.operands)), OUTPUT):
        for dim, factor in enumerate(rule.dims[operand]):
            if factor is not None:
                tied.setdefault(factor, []).append((operand, dim))
    return [places for places in tied.values() if len(places) > 1]
