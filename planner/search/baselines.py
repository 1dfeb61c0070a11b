"""Standard recipes, searched and priced like any plan. What a recipe leaves open is chosen as well as it can be."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from planner.pins.resolve import Pins
from planner.plan import Baseline
from planner.request import Recipe
from planner.search.attempt import Effort, Outcome
from planner.search.context import Context
from planner.search.driver import Driver
from planner.search.leanest import leanest
from planner.search.space import Space, build_space, megatron_space

GAP = 0.01
SHARE_OF_WORK = 0.15


class Priced(NamedTuple):
    name: str
    outcome: Outcome
    recipe: Recipe

    @property
    def listed(self) -> Baseline:
        priced = self.outcome.priced
        return Baseline(
            name=self.name,
            step_time_s=self.outcome.step_time_s,
            peak_memory_bytes=priced.peak.total_bytes,
            fits=priced.fits,
            recipe=self.recipe,
        )


def _spaces(context: Context) -> Iterator[tuple[str, Space]]:
    cluster, workload = context.links.cluster, context.workload
    devices = cluster.device_count
    yield "DDP", build_space(workload, Recipe(dp=devices, zero=0), None)
    yield "ZeRO-1", build_space(workload, Recipe(dp=devices, zero=1), None)
    yield "FSDP", build_space(workload, Recipe(fsdp=devices), None)
    yield "hybrid FSDP", build_space(workload, Recipe(dp=cluster.nodes, fsdp=cluster.devices_per_node), None)
    yield "Megatron 3-D", megatron_space(workload, Recipe(zero=1))


def price_baselines(context: Context, effort: Effort) -> list[Priced]:
    """The simplest first, as far as the time limit allows. One that cannot fit is given at its leanest."""
    context = replace(context, pins=Pins()) if context.pins else context
    found: list[Priced] = []
    known: dict[object, Outcome | None] = {}
    for name, space in _spaces(context):
        if effort.is_late:
            effort.interrupted = True
            break
        if (key := tuple(space.configurations)) not in known:
            fitting = Driver(context, space, effort, gap=GAP, share=SHARE_OF_WORK).run().best
            known[key] = fitting or leanest(context, space, effort, 1)
        if outcome := known[key]:
            found.append(Priced(name, outcome, _recipe_of(context, space.recipe, outcome)))
    return found


def _recipe_of(context: Context, recipe: Recipe, outcome: Outcome) -> Recipe:
    axes, ranks, virtual, count = outcome.configuration
    batch = context.analysis.batching.dims.batch.size
    found: dict[str, int] = {"micro_batch": batch // (count * axes.replicas)} if batch and count > 1 else {}
    if not recipe.has_degrees:
        found |= {"dp": axes.replicas, "tp": axes.mesh.size // axes.replicas, "pp": ranks, "virtual_stages": virtual}
    return recipe.model_copy(update=found)
