"""Explaining, comparing, exporting and sweeping plans, and the pages that a browser shows."""

import asyncio
import hashlib
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

import anyio
from anyio.lowlevel import RunVar
from fastapi import Query, Response
from fastapi.responses import HTMLResponse
from pydantic import Field, JsonValue
from pydantic_core import to_json

from api.admission import read_request
from api.bodies import new_router
from api.messages import ID_PATTERN, Body, Id, Job, Label, PlanResult
from api.problems import not_found
from api.routes.jobs import Wait, after_waiting, find_job
from api.routes.plans import Cursor, list_plans
from api.service import CurrentService, Service
from planner.errors import DoesNotFitError, InvalidInputError
from planner.loading import plan_from_dict
from planner.plan import Plan
from planner.reports.alternatives import Alternatives, alternatives
from planner.reports.comparison import MAX_PLANS, Comparison, compare
from planner.reports.explanation import Explanation, explain
from planner.reports.exporting import Export, export
from planner.reports.notations import Target
from planner.reports.pages.documents import report
from planner.reports.pages.rendering import content_security_policy, render
from planner.reports.repricing import reprice
from planner.reports.sweeps import (
    MAX_POINTS,
    Point,
    Sweep,
    Variations,
    planned_point,
    refused_point,
    requests_of,
    sweep_of,
)
from planner.request import Request

ROWS_ON_THE_PAGE = 50
Result = TypeVar("Result")
Format = Annotated[Literal["json", "text", "csv", "html"], Query()]
OtherCluster = Annotated[str | None, Query(max_length=200, description="Re-prices on a device or cluster, as in h200.")]
_NO_SNIFFING = {"X-Content-Type-Options": "nosniff"}
_TEXT = {"schema": {"type": "string"}}
_OTHER_FORMATS = {"content": dict.fromkeys(("text/plain", "text/csv", "text/html"), _TEXT)}
_turns = RunVar[anyio.CapacityLimiter]("reports")

router = new_router("reports")


class ComparisonRequest(Body):
    plans: list[Label | dict[str, Any]] = Field(min_length=2, max_length=MAX_PLANS, description="Ids, or whole plans.")
    labels: list[Label] | None = Field(None, max_length=MAX_PLANS)
    cluster: Label | dict[str, JsonValue] | None = Field(None, description="Re-prices all plans on it.")


class SweepRequest(Variations, Body):
    request: dict[str, Any] = Field(description="As for POST /v1/plans.")
    jobs: list[Id] | None = Field(None, max_length=MAX_POINTS, description="From a 202, to go on waiting for them.")


@dataclass
class PendingSweep:
    jobs: list[str]
    """Post the sweep again with these."""
    finished: int


@router.get("/", response_class=HTMLResponse)
def show_plans_and_jobs(service: CurrentService, cursor: Cursor = None) -> Response:
    """A page that lists the stored plans and the latest jobs."""
    plans, jobs = list_plans(service, ROWS_ON_THE_PAGE, cursor), service.jobs.latest(ROWS_ON_THE_PAGE)
    return _page(render("service.html", plans=plans, jobs=jobs))


@router.get("/v1/plans/{plan_id}/report", response_class=HTMLResponse)
async def get_report(service: CurrentService, plan_id: str, cluster: OtherCluster = None) -> Response:
    """The page that `shardwright explain --html` writes."""
    return await _in_turn(lambda: _page(report(_stored(service, plan_id, cluster=cluster))))


@router.get(
    "/v1/plans/{plan_id}/explanation",
    responses={200: {"model": Explanation | Alternatives, "content": {"text/plain": _TEXT}}},
)
async def get_explanation(
    service: CurrentService,
    plan_id: str,
    op: Annotated[str | None, Query(max_length=1000, description="Gives this op's alternatives instead.")] = None,
    cluster: OtherCluster = None,
    format: Literal["json", "text"] = "json",
) -> Response:
    """What a plan decided, and where its time and memory go."""

    def answer() -> Response:
        plan = _stored(service, plan_id, cluster=cluster)
        return _answer(explain(plan) if op is None else alternatives(plan, op), format)

    return await _in_turn(answer)


@router.get("/v1/plans/{plan_id}/export", responses={200: {"model": Export}})
async def get_export(service: CurrentService, plan_id: str, to: Target) -> Response:
    """A plan's layouts in another notation, and what that cannot express."""
    return await _in_turn(
        lambda: Response(to_json(export(_stored(service, plan_id), to)), media_type="application/json")
    )


@router.post("/v1/comparisons", responses={200: {"model": Comparison, **_OTHER_FORMATS}})
async def create_comparison(service: CurrentService, body: ComparisonRequest, format: Format = "json") -> Response:
    """Compares stored or inline plans, each with the first. Nothing is stored."""

    def plan_at(place: int, given: str | dict[str, Any]) -> Plan:
        try:
            return _stored(service, given) if isinstance(given, str) else plan_from_dict(given)
        except InvalidInputError as error:
            raise InvalidInputError(f"plans[{place}]: {error}") from None

    def answer() -> Response:
        plans = (plan_at(*each) for each in enumerate(body.plans))
        return _answer(compare(*plans, labels=body.labels, cluster=body.cluster), format)

    return await _in_turn(answer)


@router.post(
    "/v1/sweeps",
    responses={
        200: {"model": Sweep, **_OTHER_FORMATS},
        202: {"model": PendingSweep, "description": "Some plans are not ready."},
    },
)
async def create_sweep(
    service: CurrentService, body: SweepRequest, wait: Wait = 30, format: Format = "json"
) -> Response:
    """Queues a plan job for each setting, and answers with the table once all have finished."""
    requests = await _in_turn(lambda: requests_of(read_request(to_json(body.request)), body))
    if body.jobs is None:
        jobs = [await _submit(service, request) for request in requests]
    elif len(body.jobs) == len(requests):
        jobs = [await find_job(service, job_id) for job_id in body.jobs]
    else:
        raise InvalidInputError(
            f"jobs: the sweep has {len(requests)} points, not {len(body.jobs)}. Give those of its 202."
        )
    jobs = await asyncio.gather(*(after_waiting(service, job, wait) for job in jobs))
    if (finished := sum(job.finished for job in jobs)) < len(jobs):
        return Response(to_json(PendingSweep([job.id for job in jobs], finished)), 202, media_type="application/json")
    points = [await _in_turn(partial(_point, service, *pair)) for pair in zip(requests, jobs, strict=True)]
    return await _in_turn(lambda: _answer(sweep_of(points), format))


async def _submit(service: Service, request: Request) -> Job:
    body = await _in_turn(lambda: request.model_dump_json().encode())
    job = await service.admission.submit(io.BytesIO(body), hashlib.sha256(body).hexdigest()[:32], len(body))
    service.plan_queued.set()
    return job


def _point(service: Service, request: Request, job: Job) -> Point:
    if job.error:
        return refused_point(request, job.error.detail, job.error.error == DoesNotFitError.__name__)
    if not isinstance(job.result, PlanResult):
        return refused_point(request, f"The job {job.id} ended without a plan.", is_too_large=False)
    plan = _stored(service, job.result.plan_id, job.result.variant)
    if plan.cluster.name != request.cluster.name:
        raise InvalidInputError(
            f"jobs: {job.id} is not this sweep's job for {request.cluster.name}. Give those of its 202."
        )
    return planned_point(request, plan)


async def _in_turn(work: Callable[[], Result]) -> Result:
    """Off the event loop, and one at a time: a large plan takes much memory, and threads would not make it faster."""
    if _turns.get(None) is None:
        _turns.set(anyio.CapacityLimiter(1))
    return await anyio.to_thread.run_sync(work, limiter=_turns.get())


def _stored(service: Service, plan_id: str, variant: str | None = None, *, cluster: str | None = None) -> Plan:
    plan = service.plans.load(plan_id, variant) if re.fullmatch(ID_PATTERN, plan_id) else None
    if plan is None:
        raise not_found("plan", plan_id)
    return plan if cluster is None else reprice(plan, cluster)


def _answer(found: Explanation | Alternatives | Comparison | Sweep, format: str) -> Response:
    if format == "json":
        return Response(to_json(found), media_type="application/json")
    if format == "text" or isinstance(found, Explanation | Alternatives):
        return Response(f"{found}\n", headers=_NO_SNIFFING, media_type="text/plain")
    return (
        _page(report(found))
        if format == "html"
        else Response(found.to_csv(), headers=_NO_SNIFFING, media_type="text/csv")
    )


def _page(html: str) -> Response:
    policy = f"{content_security_policy()}; frame-ancestors 'none'"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, **_NO_SNIFFING})
