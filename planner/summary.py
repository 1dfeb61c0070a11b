"""Puts a set of decisions in the field's words."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from planner.decisions import Decisions
from planner.graph.analysis import Analysis
from planner.layouts.mesh import Mesh
from planner.plan import Parallelism
from planner.strategy import Role

_ORDER = ("dp", "fsdp", "ep", "cp", "spatial", "tp", "repeat")
_BLOCKS_SHARE = 0.2
Key = TypeVar("Key")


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


def _heaviest(weights: Iterable[tuple[Key, float]], default: Key) -> Key:
    """The key whose weights add up to the most."""
    totals: defaultdict[Key, float] = defaultdict(float)
    for key, weight in weights:
        totals[key] += weight
    return max(totals, key=totals.__getitem__, default=default)


def _usual_zero(analysis: Analysis, decisions: Decisions, weights: list[str], mesh: Mesh) -> tuple[int, frozenset[int]]:
    """The ZeRO level that holds the most bytes, and the axes over which it spreads them."""
    levels = []
    for name in weights:
        stored, used, zero = decisions.holdings[name]
        is_zero = stored.mesh == used.mesh == mesh and name not in decisions.pinned_tensors
        spread = frozenset(stored.cut_axes) - frozenset(used.cut_axes) if is_zero else frozenset()
        levels.append(((zero if spread else 0, spread), analysis.graph.types[name].bytes))
    return _heaviest(levels, (0, frozenset()))


def _axis_use(analysis: Analysis, decisions: Decisions, seconds: dict[str, float], mesh: Mesh, axis: int) -> str:
    uses = [
        (_use(analysis, name, decisions.strategies[name].roles[axis]), time_s)
        for name, time_s in seconds.items()
        if decisions.strategies[name].mesh == mesh
    ]
    return "ep" if any(use == "ep" for use, _ in uses) else _heaviest(uses, "repeat")


def _is_sequence_parallel(analysis: Analysis, decisions: Decisions, mesh: Mesh, axes: list[str]) -> bool:
    """Whether most norms cut their tokens along the tensor-parallel axes."""
    uses = []
    for name in analysis.copies:
        node, strategy = analysis.graph.nodes[name], decisions.strategies[name]
        if node.rule.stat & analysis.batching.dims.hidden.factors(node) and strategy.mesh == mesh:
            uses += [_use(analysis, name, role) for role, use in zip(strategy.roles, axes, strict=True) if use == "tp"]
    return 2 * sum(use in ("cp", "dp") for use in uses) > len(uses)


def _has_tokens(analysis: Analysis) -> bool:
    """Whether the sequence is one of ids or embeddings, and not a side of an image or the frames of a sound."""
    graph, seq = analysis.graph, analysis.batching.dims.seq
    first = next((source for name, source in graph.sources.items() if name in seq.of), None)
    return bool(first and (not first.type.is_float or (first.type.rank <= 3 and seq.of[first.name] < 2)))


def _degrees_text(mesh: Mesh, axes: list[str], pipeline_ranks: int) -> str:
    """Such as `FSDP 8 x TP 4 x PP 2`."""
    degrees = {use: mesh.count(axis for axis, each in enumerate(axes) if each == use) for use in _ORDER}
    degrees["pp"] = pipeline_ranks
    names = [f"{use.upper() if len(use) <= 4 else use} {degree}" for use, degree in degrees.items() if degree > 1]
    return " x ".join(names) or "one device"


def describe(
    analysis: Analysis, decisions: Decisions, op_seconds: dict[str, float], recomputed: set[str]
) -> Parallelism:
    graph, dims, block = analysis.graph, analysis.batching.dims, analysis.folding.block
    heavy = [name for name in analysis.copies if graph.nodes[name].rule.products] or list(analysis.copies)
    seconds = {name: op_seconds.get(name, 0.0) * len(analysis.copies[name]) + 1e-12 for name in heavy}
    # A large vocabulary is often split in its own way, but a plan is known by what its blocks do.
    by_blocks = sum(seconds[name] for name in heavy if name in block) > _BLOCKS_SHARE * sum(seconds.values())
    seconds = {name: time_s for name, time_s in seconds.items() if name in block or not by_blocks}
    weights = [
        name for name in decisions.holdings if not by_blocks or any(op in block for op, _ in graph.readers[name])
    ]
    # Pins may put most of the work on another mesh than the search's.
    mesh = _heaviest(((decisions.strategies[name].mesh, seconds[name]) for name in seconds), decisions.mesh)
    zero, spread = _usual_zero(analysis, decisions, weights, mesh)
    uses = [_axis_use(analysis, decisions, seconds, mesh, axis) for axis in range(len(mesh.shape))]
    axes = ["fsdp" if use == "dp" and zero == 3 and axis in spread else use for axis, use in enumerate(uses)]
    sequence_parallel = _is_sequence_parallel(analysis, decisions, mesh, axes)
    blocks, recomputed_blocks = len(set(block.values())), len({block[name] for name in recomputed if name in block})
    virtual = len(decisions.stage_starts) // decisions.pipeline_ranks

    words = [_degrees_text(mesh, axes, decisions.pipeline_ranks)]
    if zero and "fsdp" not in axes:
        words.append(f"ZeRO-{zero}")
    if sequence_parallel:
        words.append("sequence parallel")
    if virtual > 1:
        words.append(f"{virtual} interleaved stages a rank")
    if decisions.micro_batches > 1:
        words.append(f"{decisions.micro_batches} micro-batches")
    if recomputed_blocks:
        is_heavy = any(graph.nodes[name].rule.products for name in recomputed)
        words.append(f"{'' if is_heavy else 'selective '}recomputation in {recomputed_blocks} of {blocks} blocks")
    elif recomputed:
        words.append(f"{len(recomputed)} ops recomputed")
    return Parallelism(
        summary=", ".join(words),
        mesh=mesh.shape,
        axes=tuple(axes),
        pipeline_ranks=decisions.pipeline_ranks,
        virtual_stages=virtual,
        micro_batches=decisions.micro_batches,
        sequence_parallel=sequence_parallel,
        blocks=blocks,
        recomputed_blocks=recomputed_blocks,
        batch=dims.batch.size,
        seq=dims.seq.size if _has_tokens(analysis) else None,
    )
