"""Puts a set of decisions in the field's words."""

from collections import Counter

from planner.decisions import Decisions
from planner.graph.analysis import Analysis
from planner.plan import Parallelism
from planner.strategy import Role

_ORDER = ("dp", "fsdp", "ep", "cp", "spatial", "tp", "repeat")


def _use(analysis: Analysis, name: str, role: Role) -> str:
    node, dims = analysis.graph.nodes[name], analysis.batching.dims
    if not role.split:
        return "repeat"
    if len(role.split) > 1:
        return "ep"
    if role.split[0] in dims.batch.factors(node):
        return "dp"
    if node.rule.family == "window" and any(
        window and node.rule.dims[0][dim] == role.split[0] != "O" for (_, dim), window in node.rule.windows.items()
    ):
        return "spatial"
    return "cp" if role.split[0] in dims.seq.factors(node) else "tp"


def describe(
    analysis: Analysis, decisions: Decisions, op_seconds: dict[str, float], recomputed: set[str]
) -> Parallelism:
    graph, dims = analysis.graph, analysis.batching.dims
    heavy = [name for name in analysis.copies if graph.nodes[name].rule.products] or list(analysis.copies)
    seconds = {name: op_seconds.get(name, 0.0) * len(analysis.copies[name]) + 1e-12 for name in heavy}
    # Pins may put most of the work on another mesh than the search's.
    meshes: Counter = Counter()  # type: ignore[type-arg]
    for name in heavy:
        meshes[decisions.strategies[name].mesh] += seconds[name]
    mesh = meshes.most_common(1)[0][0] if meshes else decisions.mesh
    levels: Counter[tuple[int, frozenset[int]]] = Counter()
    for name, (stored, used, zero) in decisions.holdings.items():
        is_zero = stored.mesh == used.mesh == mesh and name not in decisions.pinned_tensors
        spread = frozenset(stored.cut_axes) - frozenset(used.cut_axes) if is_zero else frozenset()
        levels[zero if spread else 0, spread] += graph.types[name].bytes
    zero, spread = levels.most_common(1)[0][0] if levels else (0, frozenset())
    axes = []
    for axis in range(len(mesh.shape)):
        uses: Counter[str] = Counter()
        for name in heavy:
            if (strategy := decisions.strategies[name]).mesh == mesh:
                uses[_use(analysis, name, strategy.roles[axis])] += seconds[name]  # type: ignore[assignment]
        use = "ep" if "ep" in uses else uses.most_common(1)[0][0] if uses else "repeat"
        axes.append("fsdp" if use == "dp" and zero == 3 and axis in spread else use)
    norms = [name for name in analysis.copies if graph.nodes[name].rule.stat & dims.hidden.factors(graph.nodes[name])]
    on_tensor_axes = [
        _use(analysis, name, role) for name in norms if decisions.strategies[name].mesh == mesh
        for role, use in zip(decisions.strategies[name].roles, axes, strict=True) if use == "tp"
    ]  # fmt: skip
    sequence_parallel = 2 * sum(use in ("cp", "dp") for use in on_tensor_axes) > len(on_tensor_axes)
    block = analysis.folding.block
    blocks, recomputed_blocks = len(set(block.values())), len({block[name] for name in recomputed if name in block})
    virtual = len(decisions.stage_starts) // decisions.pipeline_ranks
    degrees = {use: mesh.count(axis for axis, each in enumerate(axes) if each == use) for use in _ORDER}
    names = [f"{use.upper() if len(use) <= 4 else use} {degree}" for use, degree in degrees.items() if degree > 1]
    names += [f"PP {decisions.pipeline_ranks}"] * (decisions.pipeline_ranks > 1)
    is_heavy = any(graph.nodes[name].rule.products for name in recomputed)
    notes = {
        f"ZeRO-{zero}": zero and "fsdp" not in axes,
        "sequence parallel": sequence_parallel,
        f"{virtual} interleaved stages a rank": virtual > 1,
        f"{decisions.micro_batches} micro-batches": decisions.micro_batches > 1,
        f"{'' if is_heavy else 'selective '}recomputation in {recomputed_blocks} of {blocks} blocks": recomputed_blocks,
        f"{len(recomputed)} ops recomputed": recomputed and not recomputed_blocks,
    }
    return Parallelism(
        summary=", ".join([" x ".join(names) or "one device", *(note for note, holds in notes.items() if holds)]),
        mesh=mesh.shape,
        axes=tuple(axes),
        pipeline_ranks=decisions.pipeline_ranks,
        virtual_stages=virtual,
        micro_batches=decisions.micro_batches,
        sequence_parallel=sequence_parallel,
        blocks=blocks,
        recomputed_blocks=recomputed_blocks,
        batch=dims.batch.size,
        seq=dims.seq.size,
    )
