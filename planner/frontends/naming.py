"""Orders and names ops so that equal layers read the same, which is what lets the search fold them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache

from planner.frontends.builder import Value, readers_of

_IMPORTANCE = {"contraction": 3, "window": 3, "opaque": 2, "index": 2, "reduction": 2, "pointwise": 1}


@lru_cache(maxsize=65_536)
def _layers(scope: str) -> dict[str, str]:
    """The stacks that hold a scope, outermost first, each with the scope's index: `a.3.b` gives {"a": "3"}."""
    parts = scope.split(".")
    return {".".join(parts[:depth]): part for depth, part in enumerate(parts) if part.isdigit()}


def hoist_shared(values: Sequence[Value]) -> list[Value]:
    """Moves what several layers read, such as a mask, out of the layer that first needed it to before their stack."""
    position = {value: index for index, value in enumerate(values)}
    sources = {operand for value in values for operand in value.inputs if operand.source}
    starts: dict[str, int] = {}
    for index, value in enumerate(values):
        for stack in _layers(value.scope):
            starts.setdefault(stack, index)
    for value, readers in readers_of([*sources, *values]).items():
        if len(readers) < 2:
            continue
        for stack in _layers(value.scope):
            if len({_layers(reader.scope).get(stack) for reader in readers} - {None}) > 1:
                for moved in _light_ancestry(value, position, starts[stack]):
                    position[moved], moved.scope = starts[stack] - 1, stack.rpartition(".")[0]
                break
    return sorted(values, key=lambda value: (position[value], value.serial))


def _light_ancestry(value: Value, position: dict[Value, int], start: int) -> set[Value]:
    """What must move to `start` with a value, or nothing if that would take a layer's real work along."""
    found, waiting = set(), [value]
    while waiting:
        value = waiting.pop()
        if value not in found and position.get(value, -1) >= start:
            if value.family in ("contraction", "window"):
                return set()
            found.add(value)
            waiting += value.inputs
    return found


def name_values(values: Sequence[Value], names: dict[Value, str], enclosing: frozenset[str]) -> None:
    """Fills `names`. A module's main op takes the module's path, and other ops add their kind to it."""
    by_scope = defaultdict(list)
    for value in values:
        if value not in names:
            by_scope[value.scope].append(value)
    taken = set(names.values())
    for scope, members in by_scope.items():
        if scope and scope not in enclosing and scope not in taken:
            names[max(members, key=lambda value: _IMPORTANCE.get(value.family, 0) * (value.op != "cast"))] = scope
            taken.add(scope)
    counts: Counter[str] = Counter()
    for value in values:
        kind = value["name"].split("::")[-1].split(".")[0] if value.op in ("aten", "custom") else value.op
        stem = f"{value.scope}.{kind}".lstrip(".")
        while value not in names:
            name = f"{stem}_{counts[stem]}" if counts[stem] else stem
            counts[stem] += 1
            if name not in taken:
                names[value] = name
                taken.add(name)
