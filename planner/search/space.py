"""The configurations that a search covers. Within each, the solver chooses every op's strategy and all the rest."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from planner.errors import StrategyError
from planner.graph.analysis import Analysis
from planner.graph.folding import SMALL_GRAPH_OPS
from planner.layouts.mesh import Mesh, common_refinement
from planner.request import Recipe
from planner.search.pipeline import Workload
from planner.search.roles import AxisKind

MAX_MIDDLE_AXIS = 32
"""The free axis between the data axis and the innermost one is larger only where the batch cannot fill the rest."""
MAX_OPS_ON_THREE_FREE_AXES = 12
MAX_VIRTUAL_STAGES = 16
MAX_MICRO_BATCHES = 4096


class Axes(NamedTuple):
    """A mesh, and what each of its axes may do."""

    mesh: Mesh
    kinds: tuple[AxisKind, ...]
    zero_axes: tuple[int, ...] | None = None
    """The axes over which a recipe spreads parameters."""
    zero: int | None = None

    @property
    def replicas(self) -> int:
        return self.mesh.count(axis for axis, kind in enumerate(self.kinds) if kind in ("data", "expert"))


class Configuration(NamedTuple):
    axes: Axes
    pipeline_ranks: int = 1
    virtual_stages: int = 1
    micro_batches: int = 1


@dataclass(frozen=True)
class Space:
    configurations: list[Configuration]
    recipe: Recipe
    description: str


@lru_cache(maxsize=1024)
def divisors(number: int) -> list[int]:
    small = [each for each in range(1, min(math.isqrt(number), 1 << 14) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def _axes(*sized: tuple[int, AxisKind]) -> Axes:
    kept = [(size, kind) for size, kind in sized if size > 1]
    return Axes(Mesh(tuple(size for size, _ in kept)), tuple(kind for _, kind in kept))


def recipe_axes(recipe: Recipe) -> Axes:
    """Outermost first: dp, fsdp, cp, tp. Experts take the inner part of the first two."""
    dp, fsdp, cp, tp, ep = (degree or 1 for degree in (recipe.dp, recipe.fsdp, recipe.cp, recipe.tp, recipe.ep))
    inner = math.gcd(ep, fsdp)
    sized: list[tuple[int, AxisKind]] = [(dp * inner // ep, "data"), (ep // inner, "expert"), (fsdp // inner, "data")]
    sized += [(inner, "expert"), (cp, "context"), (tp, "tensor")]
    places = [place for place, (size, _) in enumerate(sized) if size > 1]
    # ZeRO spreads over cp and fsdp, and over dp only if there is no fsdp.
    spread = tuple(axis for axis, place in enumerate(places) if (2 if fsdp > 1 else 0) <= place <= 4)
    return _axes(*sized)._replace(zero_axes=spread, zero=3 if recipe.zero is None and fsdp > 1 else recipe.zero)


def build_space(workload: Workload, recipe: Recipe, mesh: tuple[int, ...] | None) -> Space:
    analysis, cluster = workload.analysis, workload.links.cluster
    devices = cluster.device_count
    if recipe.has_degrees:
        _check_recipe(workload, recipe)
        return _space(workload, recipe, [(recipe.pp or 1, recipe_axes(recipe))], "the recipe's mesh")
    if mesh:
        axes = _axes(*((size, "free") for size in mesh))
        if len(axes.kinds) > 3 or recipe.micro_batch:
            axes = axes._replace(kinds=("data", *axes.kinds[1:]))
        words = ", with the batch on its first axis" if "data" in axes.kinds else ""
        return _space(workload, recipe, [(1, axes)], f"the mesh {list(mesh)}{words}")
    if recipe.micro_batch or recipe.sequence_parallel is not None:
        return megatron_space(workload, recipe)
    if analysis.pins:
        found = [(1, axes) for axes in _meshes_for_pins(analysis, devices, cluster.devices_per_node)]
        shapes = ", ".join(str(list(axes.mesh.shape)) for _, axes in found)
        return _space(workload, recipe, found, f"the meshes {shapes} and those of the pins")
    can_pipeline = len(analysis.graph.nodes) > SMALL_GRAPH_OPS or recipe.virtual_stages
    depths = [ranks for ranks in divisors(devices) if ranks <= len(workload.cuts)] if can_pipeline else [1]
    found = [
        (ranks, axes)
        for ranks in depths
        for axes in _searched_meshes(analysis, devices // ranks, cluster.devices_per_node)
    ]
    return _space(
        workload, recipe, found, "meshes of up to three axes" + (" and a pipeline axis" if len(depths) > 1 else "")
    )


def megatron_space(workload: Workload, recipe: Recipe) -> Space:
    """Every dp x tp x pp with tensor parallelism inside a node, and the batch on the data axis."""
    cluster, granules = workload.links.cluster, workload.analysis.batching.dims.batch.granules
    degrees = [
        (pp, cluster.device_count // (pp * tp), tp)
        for pp in (divisors(cluster.device_count) if not workload.analysis.pins else [1])
        for tp in divisors(math.gcd(cluster.device_count // pp, cluster.devices_per_node))
        if pp <= len(workload.cuts)
    ]
    degrees = [each for each in degrees if granules % each[1] == 0] or degrees
    found = [(pp, recipe_axes(Recipe(dp=dp, tp=tp, zero=recipe.zero))) for pp, dp, tp in degrees]
    return _space(workload, recipe, found, "dp x tp x pp meshes")


def _check_recipe(workload: Workload, recipe: Recipe) -> None:
    analysis, stages = workload.analysis, (recipe.pp or 1) * (recipe.virtual_stages or 1)
    if stages > 1 and analysis.graph.updates:
        raise StrategyError(f"recipe: a pipeline needs micro-batches, but {analysis.batching.obstacle}.")
    if stages > len(workload.cuts):
        raise StrategyError(
            f"recipe: {stages} stages are too many, as the graph can be cut into only {len(workload.cuts)}."
        )
    if (recipe.cp or 1) > 1 and not analysis.batching.dims.seq:
        raise StrategyError("recipe: cp needs a sequence dim. Name it with an input's `seq_dim`.")
    if (recipe.ep or 1) > 1 and not any(node.rule.dispatch for node in analysis.graph.nodes.values()):
        raise StrategyError("recipe: ep needs a mixture-of-experts op, and the graph has none.")


def _searched_meshes(analysis: Analysis, devices: int, devices_per_node: int) -> list[Axes]:
    """A data axis and two free ones, or three free ones for a small graph, except meshes that a finer one covers."""
    granules = analysis.batching.dims.batch.granules
    outer: AxisKind = "free" if len(analysis.copies) <= MAX_OPS_ON_THREE_FREE_AXES else "data"
    shapes = []
    for inner in divisors(devices):
        middles = [
            each for each in divisors(devices // inner) if outer == "free" or granules % (devices // inner // each) == 0
        ]
        if inner <= max(devices_per_node, 2):
            shapes += [
                (devices // inner // each, each, inner) for each in middles if each <= max(MAX_MIDDLE_AXIS, middles[0])
            ]
    found = list(
        dict.fromkeys(_axes((data, outer), (middle, "free"), (inner, "free")) for data, middle, inner in shapes)
    )
    return [axes for axes in found if not any(_covers(other, axes) for other in found if other != axes)]


def _covers(fine: Axes, coarse: Axes) -> bool:
    return coarse.replicas % fine.replicas == 0 and fine.mesh.refining(coarse.mesh) is not None


def _meshes_for_pins(analysis: Analysis, devices: int, devices_per_node: int) -> list[Axes]:
    """Meshes that can express the pins, or else the cluster's own. Ops may also follow a pin on any mesh."""
    meshes = [layout.mesh for layout in analysis.pins.tensors.values() if layout.cut_axes or layout.partial]
    meshes += [strategy.mesh for strategy in analysis.pins.ops.values() if strategy.repeat < devices]
    common = common_refinement([Mesh((devices,)), *meshes])
    if common is None or len(common.shape) > (3 if len(analysis.graph.nodes) > SMALL_GRAPH_OPS else 2):
        return [_axes((devices // devices_per_node, "free"), (devices_per_node, "free"))]
    candidates = [_axes(*((size, "free") for size in common.shape))]
    if len(common.shape) < 2:
        inner = [size for size in divisors(devices) if 1 < size < devices and size <= devices_per_node]
        candidates = [_axes((devices // size, "free"), (size, "free")) for size in inner] or candidates
    return candidates


def _space(workload: Workload, recipe: Recipe, meshes: list[tuple[int, Axes]], description: str) -> Space:
    found = [
        Configuration(axes if axes.zero_axes is not None else axes._replace(zero=recipe.zero), ranks, virtual, count)
        for ranks, axes in meshes
        for virtual in _virtual_stages(workload, recipe, ranks)
        for count in _micro_batches(workload.analysis, recipe, axes)
        if virtual == 1 or count % ranks == 0
        if recipe.has_degrees or count >= ranks
    ]
    if not found:
        raise StrategyError(_why_empty(workload.analysis, recipe, meshes[0][1]))
    return Space(found, recipe, description)


def _virtual_stages(workload: Workload, recipe: Recipe, ranks: int) -> list[int]:
    most = len(workload.cuts) // ranks if ranks > 1 else 1
    if recipe.virtual_stages:
        return [recipe.virtual_stages] if recipe.virtual_stages <= most else []
    return [
        count for count in range(1, min(most, MAX_VIRTUAL_STAGES) + 1) if count <= 4 or count % 2 == 0 or count == most
    ]


def _micro_batches(analysis: Analysis, recipe: Recipe, axes: Axes) -> Iterator[int]:
    batch = analysis.batching.dims.batch
    # A pinned cut of the batch must still be one in a micro-batch.
    pinned = [layout.counts[batch.of[name]] for name, layout in analysis.pins.tensors.items() if name in batch.of]
    for name, strategy in analysis.pins.ops.items():
        if name in analysis.graph.nodes:
            pinned.append(strategy.mesh.count(strategy.axes_splitting(batch.factors(analysis.graph.nodes[name]))))
    ways = math.lcm(axes.replicas, *pinned)
    counts = [1] if analysis.batching.obstacle or batch.granules % ways else divisors(batch.granules // ways)
    for count in counts:
        if count <= MAX_MICRO_BATCHES and (
            not recipe.micro_batch or count * axes.replicas * recipe.micro_batch == batch.size
        ):
            yield count


def _why_empty(analysis: Analysis, recipe: Recipe, axes: Axes) -> str:
    batch, obstacle = analysis.batching.dims.batch.size, analysis.batching.obstacle
    if recipe.micro_batch and not any(_micro_batches(analysis, recipe, axes)):
        reason = obstacle or f"a batch of {batch} is not a multiple of that on {axes.replicas} data-parallel replicas"
        return f"recipe: micro_batch {recipe.micro_batch} is not possible, as {reason}."
    return (
        f"recipe: virtual_stages {recipe.virtual_stages} needs pp above 1, enough blocks, and a number of "
        "micro-batches that is a multiple of pp."
    )
