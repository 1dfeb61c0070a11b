"""Prices a plan's program on another cluster, without searching again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import cost_models
from cost_models import Cluster
from planner.consistency import check_consistent
from planner.errors import InvalidInputError
from planner.plan import Plan, Search
from planner.pricing.estimate import PricedProgram
from planner.reports.figures import NOT_SEARCHED
from planner.schema import validate

ClusterLike = Cluster | Mapping[str, Any] | str


def cluster_from(given: ClusterLike, like: Cluster) -> Cluster:
    """A device alone, as in `h200`, keeps the nodes of `like`."""
    shape = {"nodes": like.nodes, "devices_per_node": like.devices_per_node}
    if isinstance(given, Cluster):
        return given
    if not isinstance(given, str):
        return validate(Cluster, given if given.keys() & shape.keys() else {**given, **shape})
    try:
        return Cluster.parse(given) if ":" in given else Cluster.parse(given).model_copy(update=shape)
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def reprice(plan: Plan, cluster: ClusterLike | None = None) -> Plan:
    """The same program on another cluster of as many devices, by today's cost model. It may not fit there."""
    check_consistent(plan)
    target = cluster_from(plan.cluster if cluster is None else cluster, plan.cluster)
    if target.device_count != plan.program.world_size:
        raise InvalidInputError(
            f"The plan is for {plan.program.world_size} devices, but {target.name} has {target.device_count}. "
            "Re-pricing keeps the program; for another number of devices, plan again or use `shardwright sweep`."
        )
    # As it comes back from a file, with every field set, so that the id is the same there.
    target = Cluster.model_validate(target.resolved().model_dump())
    if target == plan.cluster and plan.cost_model_version == cost_models.VERSION:
        return plan
    priced = PricedProgram(plan.program, target, plan.training)
    estimate, seconds = priced.estimate, priced.op_seconds()
    search = Search(
        status="feasible",
        gap=1 / estimate.mfu - 1 if estimate.mfu else 0.0,
        space=NOT_SEARCHED,
        objective_s=estimate.step_time_s,
        lower_bound_s=estimate.step_time_s * estimate.mfu,
        time_limit_reached=False,
        problems_solved=0,
    )
    # Baselines and runs belong to the old cluster.
    changed = plan.model_copy(
        update={
            "cost_model_version": cost_models.VERSION,
            "cluster": target,
            "estimate": estimate,
            "search": search,
            "baselines": (),
            "measurements": plan.measurements if target == plan.cluster else (),
            "ops": {name: replace(op, time_s=seconds[name]) for name, op in plan.ops.items()},
            "collectives": priced.collectives(),
        }
    )
    return changed.model_copy(update={"id": changed.content_id()})
