"""The calls that `shardwright worker` makes. Those of an attempt answer 409 once it has lost its job."""

import asyncio
import time
from typing import Annotated

from fastapi import Depends, Path, Request, Response
from fastapi.concurrency import run_in_threadpool

from api.bodies import new_router
from api.messages import JobProgress, Lease, RunReport, Setback, Worker
from api.routes.jobs import Wait
from api.routes.runs import require_upload
from api.service import CurrentService
from api.store.jobs import Attempt

_POLL_S = 0.25
_ATTEMPT = "/v1/jobs/{job_id}/attempts/{number}"

router = new_router("workers")


async def _attempt(job_id: str, number: Annotated[int, Path(ge=1, lt=2**31)]) -> Attempt:
    return Attempt(job_id, number)


CurrentAttempt = Annotated[Attempt, Depends(_attempt)]


@router.get("/v1/workers")
def list_workers(service: CurrentService) -> list[Worker]:
    """The workers that are present, with their devices."""
    return service.runs.workers()


@router.delete("/v1/workers/{worker_id}", status_code=204)
def remove_worker(service: CurrentService, worker_id: str) -> None:
    """Says that a worker has stopped."""
    service.runs.leave(worker_id)


@router.post("/v1/leases", responses={200: {"model": Lease}, 204: {"description": "There is no run to take."}})
async def lease_run(service: CurrentService, request: Request, worker: Worker, wait: Wait = 0) -> Response:
    """Announces a worker, and gives it the oldest run that it has not declined."""
    await run_in_threadpool(service.runs.announce, worker)
    # The next call announces the worker again, and must come before it is taken for absent.
    deadline = time.monotonic() + min(wait, service.settings.lease_s)
    while not (service.stopping.is_set() or await request.is_disconnected()):
        if lease := await run_in_threadpool(service.runs.lease, worker):
            return Response(lease.model_dump_json(), media_type="application/json")
        if time.monotonic() >= deadline:
            break
        await asyncio.sleep(_POLL_S)
    return Response(status_code=204)


@router.post(f"{_ATTEMPT}/heartbeat", status_code=204)
def renew_lease(service: CurrentService, attempt: CurrentAttempt, progress: JobProgress) -> None:
    """Keeps the lease, and reports progress."""
    service.runs.heartbeat(attempt, progress)


@router.post(f"{_ATTEMPT}/result", status_code=204)
def finish_run(service: CurrentService, attempt: CurrentAttempt, report: RunReport) -> None:
    """Ends the run, and records its measurement on the plan."""
    if report.outputs:
        require_upload(service, "outputs", report.outputs)
    service.runs.finish(attempt, report)
    service.watcher.look_now()


@router.post(f"{_ATTEMPT}/setback", status_code=204)
def give_back_run(service: CurrentService, attempt: CurrentAttempt, setback: Setback) -> None:
    """Gives the run back, or ends it with an error."""
    service.runs.set_back(attempt, setback)
    service.watcher.look_now()
