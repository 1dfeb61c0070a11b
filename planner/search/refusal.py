"""Says why nothing fits: the least memory needed, what takes it, and the nearest change that would help."""

import math
from collections.abc import Iterator
from dataclasses import replace

from cost_models import MAX_DEVICES, Cluster
from planner.errors import DoesNotFitError, StrategyError
from planner.layouts.links import links_of
from planner.pins.resolve import Pins
from planner.request import Recipe, Request
from planner.search.attempt import Effort, Outcome
from planner.search.context import Context
from planner.search.driver import least_state_bytes
from planner.search.leanest import leanest
from planner.search.pipeline import Workload
from planner.search.space import build_space
from planner.units import format_bytes

MAX_DOUBLINGS_TRIED = 3
MAX_PINS_NAMED = 3


def does_not_fit(request: Request, context: Context, least: Outcome, effort: Effort) -> DoesNotFitError:
    cluster, peak = request.cluster, least.priced.peak
    parts = sorted(peak.breakdown, key=lambda part: -part[1])
    taken = ", ".join(f"{name.removesuffix('_bytes')} {format_bytes(size)}" for name, size in parts if size)
    lines = [
        f"No plan fits. The leanest needs {format_bytes(peak.total_bytes)} on a device, which is "
        f"{format_bytes(peak.total_bytes - cluster.usable_bytes)} too much: the limit is "
        f"{format_bytes(cluster.memory_bytes)}, less a reserve of {format_bytes(cluster.reserve_bytes)}.",
        f"At its peak{f', in {peak.op}' if peak.op else ''}: {taken}.",
    ]
    if (obstacle := context.analysis.batching.obstacle) and context.analysis.batching.dims.batch:
        lines.append(f"Micro-batches are ruled out, as {obstacle}.")
    lines += _changes(request, context, least, effort)
    lines.append(f"It would fit with memory_gib {_needed_gib(cluster, peak.total_bytes):.3g}.")
    return DoesNotFitError("\n".join(lines))


def _needed_gib(cluster: Cluster, peak_bytes: int) -> float:
    """Rounded up to three digits. The reserve grows with the memory."""
    size = peak_bytes / 2**30
    while (short := peak_bytes - cluster.model_copy(update={"memory_gib": size}).usable_bytes) > 0:
        size += short / 2**30 + size * 1e-4
    unit = 10.0 ** (math.floor(math.log10(size)) - 2)
    return math.ceil(size / unit) * unit


def _fits(context: Context, recipe: Recipe, mesh: tuple[int, ...] | None, effort: Effort) -> bool:
    if effort.is_late or least_state_bytes(context) > context.links.cluster.usable_bytes:
        return False
    try:
        outcome = leanest(context, build_space(context.workload, recipe, mesh), effort, 2)
    except StrategyError:
        return False
    return outcome is not None and outcome.priced.fits


def _changes(request: Request, context: Context, least: Outcome, effort: Effort) -> Iterator[str]:
    """The first of ever larger changes that makes a plan fit."""
    analysis, cluster = replace(context.analysis, pins=Pins()), request.cluster
    free = Context(Workload(analysis, context.links), Pins())
    if context.pins and _fits(free, request.recipe, request.mesh, effort):
        yield f"The pins are the cause: a plan fits without them. The costliest: {_costliest_pins(context, least)}."
        return
    given = " and ".join(
        name for name, is_given in (("recipe", request.recipe != Recipe()), ("mesh", request.mesh)) if is_given
    )
    if given and _fits(free, Recipe(), None, effort):
        yield f"The {given} is the cause: a plan fits without it{' and the pins' if context.pins else ''}."
        return
    nodes = 2 * cluster.nodes
    while least_state_bytes(context) * cluster.nodes > nodes * max(cluster.usable_bytes, 1):
        nodes *= 2
    for count in (nodes << doublings for doublings in range(MAX_DOUBLINGS_TRIED)):
        if count * cluster.devices_per_node > min(MAX_DEVICES, 1 << 16):
            break
        larger = Context(Workload(analysis, links_of(cluster.model_copy(update={"nodes": count}))), Pins())
        if _fits(larger, Recipe(), None, effort):
            yield f"It would fit on {count} nodes{', without pins, recipe or mesh' if given or context.pins else ''}."
            return


def _costliest_pins(context: Context, least: Outcome) -> str:
    """By the bytes of a tile that each pin causes."""
    graph, priced, pins = context.analysis.graph, least.priced, context.pins
    tiles: dict[str, int] = {}
    for value, size in zip(priced.program.values, priced.prices.value_bytes, strict=True):
        tiles[value.tensor] = max(tiles.get(value.tensor, 0), size)
    sizes = {
        name: layout.largest_elements(graph.types[name].shape) * graph.types[name].item_bytes
        for name, layout in pins.tensors.items()
        if name in tiles
    }
    sizes |= {
        name: max(tiles.get(each, 0) for each in (name, *graph.nodes[name].inputs))
        for name in pins.ops
        if name in graph.nodes
    }
    worst = sorted(sizes.items(), key=lambda pair: -pair[1])[:MAX_PINS_NAMED]
    return ", ".join(f"{name} ({format_bytes(size)} a device)" for name, size in worst)
