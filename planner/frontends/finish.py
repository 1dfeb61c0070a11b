"""From naively built values to the graph that the search wants."""

from collections.abc import Mapping, Sequence

from planner.errors import CaptureError
from planner.frontends.builder import Builder, Value, ancestry, readers_of
from planner.frontends.naming import hoist_shared, name_values
from planner.frontends.rewrites import RECOGNISE, SIMPLIFY, fused
from planner.graph.schema import MAX_OPS, Buffer, Graph, Input, Op, Parameter


def finish(
    sources: Sequence[Value],
    outputs: Mapping[str, Value],
    updates: Mapping[str, Value] | None = None,
    name: str | None = None,
    modules: Sequence[str] = (),
) -> Graph:
    """Simplifies, recognises coarse ops, orders and names.

    `updates` gives the new values of buffers by name. `modules` lists scopes that enclose others, of which no op takes
    the bare name; every other scope names its main op.
    """
    updates = updates or {}
    results = [*outputs.values(), *updates.values()]
    results = _rebuild(results, Builder(SIMPLIFY))
    results = _rebuild(results, Builder(RECOGNISE))
    results = _rebuild(results, Builder(SIMPLIFY), fused.split_projections(results))
    results = _rebuild(results, Builder({}), fused.split_parameters(results))

    names = {value: value.source.name for value in sources if value.source}
    for position, output in enumerate(outputs):
        # An output must not take the name of a module's op, which pins may refer to.
        in_module = results[position].scope and output != "loss"
        if in_module or names.get(results[position], output) != output:
            results[position] = Builder().op("identity", results[position])
        if results[position] not in names:
            names[results[position]] = f"{output}.output" if output in names.values() else output
    values = hoist_shared([value for value in ancestry(results) if not value.source])
    if len(values) > MAX_OPS:
        raise CaptureError(f"The model has {len(values)} ops; the limit is {MAX_OPS}.")
    name_values(values, names, frozenset(modules))

    updated = {buffer: names[value] for buffer, value in zip(updates, results[len(outputs) :], strict=True)}
    declared = [value.source for value in sources]
    return Graph(
        name=name,
        inputs=tuple(source for source in declared if isinstance(source, Input)),
        parameters=tuple(source for source in declared if isinstance(source, Parameter)),
        buffers=tuple(
            source.model_copy(update={"update": updated.get(source.name)})
            for source in declared
            if isinstance(source, Buffer)
        ),
        ops=tuple(
            Op(name=names[value], op=value.op, inputs=tuple(names[x] for x in value.inputs), attrs=dict(value.attrs))
            for value in values
        ),
        outputs=tuple(names[value] for value in results[: len(outputs)]),
    )


def _rebuild(results: Sequence[Value], builder: Builder, override: fused.Override | None = None) -> list[Value]:
    """Builds every op again through the builder's rewrites, dropping those that no result needs."""
    rebuilt: dict[Value, Value] = {}
    kept = set(results)
    for value, readers in readers_of(ancestry(results)).items():
        builder.scope = value.scope
        new = value if value.source else override and override(builder, value, rebuilt)
        rebuilt[value] = new = new or builder.op(value.op, *(rebuilt[x] for x in value.inputs), **value.attrs)
        new.shared |= len(readers) + (value in kept) > 1
    return [rebuilt[value] for value in results]
