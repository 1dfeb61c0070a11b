"""Asking for plans, and reading stored ones."""

from collections.abc import AsyncIterator
from tempfile import SpooledTemporaryFile
from typing import Annotated

from fastapi import HTTPException, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from api.admission import SMALL_BODY_BYTES
from api.bodies import copy_body, new_router, require_json
from api.messages import ID_PATTERN, Job, PlanPage, PlanResult
from api.openapi import PLAN_REQUEST_BODY
from api.problems import not_found
from api.routes.jobs import Wait, accepted, after_waiting
from api.service import CurrentService, Service
from api.settings import MIB
from api.store.plans import PlanDocument
from api.store.tables import plans
from planner.plan import Plan

_CURSOR_PATTERN = r"^[0-9]{1,12}\.[0-9]{1,20}-[0-9a-f]{32}$"
Cursor = Annotated[str | None, Query(pattern=_CURSOR_PATTERN, description="From the `next` link.")]

router = new_router("plans")


@router.post(
    "/v1/plans",
    openapi_extra=PLAN_REQUEST_BODY,
    responses={
        200: {"model": Plan, "description": "The stored plan of an identical request."},
        201: {"model": Plan, "description": "A new plan."},
        202: {"model": Job, "description": "The plan is not ready. Follow this job."},
    },
)
async def create_plan(service: CurrentService, request: Request, wait: Wait = 30) -> Response:
    """Plans a graph or a model for a cluster. Identical requests share one job and one plan."""
    require_json(request)
    with SpooledTemporaryFile(SMALL_BODY_BYTES) as body:
        digest, size_bytes = await copy_body(request, body, service.settings.max_body_mib * MIB)
        job = await service.admission.submit(body, digest, size_bytes)
    status = 200 if job.finished else 201
    if job.state == "queued":
        service.plan_queued.set()
    job = await after_waiting(service, job, wait)
    if isinstance(job.result, PlanResult):
        return await _plan_response(service, job.result.plan_id, job.result.variant, status)
    if job.error:
        return job.error.response()
    if job.finished:
        raise HTTPException(409, f"The job {job.id} was cancelled. Post the request again to start a new one.")
    return accepted(job)


@router.get("/v1/plans")
def list_plans(
    service: CurrentService,
    limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    cursor: Cursor = None,
) -> PlanPage:
    """Summaries of the stored plans, newest first."""
    before_s, _, before_id = (cursor or "").partition("-")
    rows = service.plans.page(limit + 1, (float(before_s), before_id) if cursor else None)
    next_page = None
    if len(rows) > limit:
        created_at, last = rows[limit - 1]
        next_page = f"/v1/plans?limit={limit}&cursor={created_at!r}-{last.id}"
    return PlanPage(items=[plan for _, plan in rows[:limit]], next=next_page)


@router.get("/v1/plans/{plan_id}", responses={200: {"model": Plan}})
async def get_plan(
    service: CurrentService,
    plan_id: str,
    variant: Annotated[str | None, Query(pattern=ID_PATTERN, description="From a job's result.")] = None,
) -> Response:
    """A stored plan, with the measurements of its latest runs."""
    return await _plan_response(service, plan_id, variant, 200)


@router.delete("/v1/plans/{plan_id}", status_code=204)
def delete_plan(service: CurrentService, plan_id: str) -> None:
    """Deletes a plan with its jobs and measurements. Its request is then solved afresh."""
    if service.plans.delete(plans.c.id == plan_id):
        return
    if service.plans.touch(plan_id):
        raise HTTPException(409, "A run of this plan has not finished. Wait for it or cancel it.")
    raise not_found("plan", plan_id)


async def _plan_response(service: Service, plan_id: str, variant: str | None, status: int) -> Response:
    document = await run_in_threadpool(service.plans.document, plan_id, variant)
    if document is None:
        raise not_found("plan", plan_id)
    size_bytes = len(document.head) + len(document.tail)
    headers = {"Content-Length": str(size_bytes), "Location": f"/v1/plans/{plan_id}"}
    if size_bytes <= MIB:
        return Response(document.head + document.tail, status, headers, "application/json")
    return StreamingResponse(_pieces(document), status, headers, "application/json")


async def _pieces(document: PlanDocument) -> AsyncIterator[bytes]:
    """Hundreds of ranks read one large plan at once, and none of them gets a whole copy in its buffer."""
    for start in range(0, len(document.head), SMALL_BODY_BYTES):
        yield document.head[start : start + SMALL_BODY_BYTES]
    yield document.tail
