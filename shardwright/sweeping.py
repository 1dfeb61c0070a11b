"""Plans every point of a sweep, here or through a service."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from planner.errors import DoesNotFitError, SearchError, StrategyError
from planner.graph.schema import Graph
from planner.plan import Plan
from planner.progress import Progress, no_progress
from planner.reports.sweeps import Sweep, Variations, planned_point, refused_point, requests_of, sweep_of
from planner.request import Request, request_from
from planner.schema import validate

if TYPE_CHECKING:
    from shardwright.client import Client


def sweep(
    request: Request | Mapping[str, Any] | None = None,
    /,
    *,
    devices: Sequence[int] = (),
    device_types: Sequence[str] = (),
    batches: Sequence[int] = (),
    memory_gib: Sequence[float] = (),
    client: "Client | None" = None,
    progress: Progress = no_progress,
    **fields: Any,
) -> Sweep:
    """Plans the request for every combination. A setting that does not fit is a row, not an error."""
    varied = {"devices": devices, "device_types": device_types, "batches": batches, "memory_gib": memory_gib}
    requests, points = requests_of(request_from(request, fields), validate(Variations, varied)), []
    plan = client.plan if client else _LocalPlanner()
    for done, each in enumerate(requests):
        progress(f"Planning for {each.cluster.name}", done / len(requests))
        try:
            points.append(planned_point(each, plan(each)))
        except (DoesNotFitError, SearchError, StrategyError) as error:
            points.append(refused_point(each, str(error), isinstance(error, DoesNotFitError)))
    return sweep_of(points)


class _LocalPlanner:
    """Captures a model once for each batch."""

    def __init__(self) -> None:
        self._graphs: dict[int | None, Graph] = {}

    def __call__(self, request: Request) -> Plan:
        from planner.planning import graph_of, make_plan

        batch = request.model.batch if request.model else None
        if batch not in self._graphs:
            self._graphs[batch] = graph_of(request)
        return make_plan(request.model_copy(update={"graph": self._graphs[batch]}))
