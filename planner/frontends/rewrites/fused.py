"""Takes fused projections apart. In a [q | k | v] dim the heads are not outermost, so no cut of it follows heads."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from planner.frontends.builder import Builder, Value, ancestry, beneath, readers_of
from planner.graph.schema import Parameter

Override = Callable[[Builder, Value, Mapping[Value, Value]], Value | None]
_MAX_PARTS = 9
_MAX_DEPTH = 8


class _Part(NamedTuple):
    """One of `total` equal parts of the last dim of `whole`, seen through `views`, each with its own cut dim."""

    whole: Value
    position: int
    total: int
    views: tuple[tuple[Value, int], ...]


def _equal_part(value: Value) -> tuple[int, int] | None:
    """Which of how many equal parts a slice takes."""
    if value.op != "slice" or value["step"] != 1 or not value.size:
        return None
    length, total = value.shape[value["axis"]], value.input.shape[value["axis"]]
    even = total % length == 0 and value["start"] % length == 0 and total // length <= _MAX_PARTS
    return (value["start"] // length, total // length) if even else None


def _part(value: Value) -> _Part | None:
    if not (found := _equal_part(value)):
        return None
    x, axis = value.input, value["axis"]
    views: list[tuple[Value, int]] = []
    while x.op in ("reshape", "transpose"):
        views.insert(0, (x, axis))
        if x.op == "transpose":
            axis = x["perm"][axis]
        else:
            starts = {math.prod(x.input.shape[:dim]): dim for dim in range(x.input.rank)}
            axis = starts.get(math.prod(x.shape[:axis]))
            if axis is None or x.input.shape[axis] % found[1]:
                return None
        x = x.input
    return _Part(x, *found, tuple(views)) if axis == x.rank - 1 else None


def _is_weight(value: Value) -> bool:
    return isinstance(beneath(value, "cast", "detach", "slice").source, Parameter)


def _is_projection(value: Value, readers: Mapping[Value, list[Value]], depth: int = _MAX_DEPTH) -> bool:
    """Whether the value is a product with a weight, perhaps with a bias, a scale or a low-rank adapter's product."""
    if value.op == "matmul":
        return value.inputs[1].rank == 2 and _is_weight(value.inputs[1])
    computed = [x for x in value.inputs if not (_is_weight(x) and x.shape == value.shape[-1:])]
    return (
        depth > 0
        and value.op in ("add", "mul", "cast")
        and bool(computed)
        and all(
            x.shape == value.shape and len(readers[x]) == 1 and _is_projection(x, readers, depth - 1) for x in computed
        )
    )


def split_projections(results: Sequence[Value]) -> Override:
    """Slices the weight in place of the product, where the product is only ever read in equal parts."""
    readers = readers_of(ancestry(results))
    parts = {value: part for value in readers if (part := _part(value))}

    def only_in_parts(value: Value, count: int) -> bool:
        return value not in results and all(
            parts[reader].total == count
            if reader in parts
            else reader.op in ("reshape", "transpose") and only_in_parts(reader, count)
            for reader in readers[value]
        )

    def override(builder: Builder, value: Value, rebuilt: Mapping[Value, Value]) -> Value | None:
        part = parts.get(value)
        if not part or not _is_projection(part.whole, readers) or not only_in_parts(part.whole, part.total):
            return None
        width = part.whole.shape[-1] // part.total

        def cut_weight(x: Value, axis: int) -> Value:
            if x.op in ("cast", "detach"):
                return builder.like(x, cut_weight(x.input, axis))
            return builder.slice(x, axis, part.position * width, (part.position + 1) * width)

        def cut(x: Value) -> Value:
            with builder.inside(x.scope or builder.scope):
                if _is_weight(x):
                    return cut_weight(rebuilt[x], 0)
                if x.op == "matmul":
                    weight = cut_weight(rebuilt[x.inputs[1]], 0 if x["transpose_b"] else 1)
                    return builder.like(x, rebuilt[x.input], weight)
                return builder.like(x, *map(cut, x.inputs))

        result = cut(part.whole)
        for view, axis in part.views:
            shape = [size // part.total if dim == axis else size for dim, size in enumerate(view.shape)]
            result = builder.reshape(result, shape) if view.op == "reshape" else builder.like(view, result)
        return result

    return override


def split_parameters(results: Sequence[Value]) -> Override:
    """Gives the parts of a parameter a dim of their own, so that the planner can hold it cut by heads."""
    divided = set()
    for value, readers in readers_of(ancestry(results)).items():
        if isinstance(value.source, Parameter) and len(readers) > 1:
            cuts = {(found := _equal_part(reader)) and (reader["axis"], found[1]) for reader in readers}
            divided |= set(readers) if len(cuts) == 1 and None not in cuts else set()

    def override(builder: Builder, value: Value, rebuilt: Mapping[Value, Value]) -> Value | None:
        if value.op == "add" and value.inputs[-1] in divided and value.rank > 1 == value.inputs[-1].rank:
            # A bias broadcasts just as well with its part's dim still on.
            bias = rebuilt[value.inputs[-1]].input
            return builder.like(value, rebuilt[value.input], bias) if len(value.inputs) == 2 else None
        if value not in divided or not (found := _equal_part(value)):
            return None
        (position, count), axis = found, value["axis"]
        stacked = builder.reshape(value.input, (*value.shape[:axis], count, *value.shape[axis:]))
        return builder.reshape(builder.slice(stacked, axis, position, position + 1), value.shape)

    return override
