"""The plan with the least memory, for when nothing is known to fit."""

from planner.search.attempt import Attempt, Effort, Outcome
from planner.search.context import Context
from planner.search.driver import GAP
from planner.search.space import Configuration, Space


def leanest(context: Context, space: Space, effort: Effort, tries: int) -> Outcome | None:
    """Tries the configurations that give a device the fewest samples at once. It stops at the first that fits."""

    def crowding(configuration: Configuration) -> tuple[float, ...]:
        axes, ranks, virtual, count = configuration
        in_flight = min(ranks, count) / ranks
        # Without ZeRO-3 the weights shrink only with the model's own axes.
        unspread = axes.replicas if axes.zero is not None and axes.zero < 3 else 1
        return unspread, in_flight / (count * axes.mesh.size), virtual, ranks

    best = None
    for configuration in sorted(space.configurations, key=crowding)[:tries]:
        outcome = Attempt(context, configuration, space.recipe, effort, GAP).leanest()
        if outcome and (best is None or outcome.priced.peak.total_bytes < best.priced.peak.total_bytes):
            best = outcome
        if best and (best.priced.fits or effort.is_late):
            break
    return best
