"""Following and cancelling jobs."""

from typing import Annotated

from fastapi import Query, Response
from fastapi.concurrency import run_in_threadpool

from api.bodies import new_router
from api.messages import Job
from api.problems import not_found
from api.service import CurrentService, Service

MAX_WAIT_S = 3600
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_S, description="Seconds to wait before answering that it goes on.")]

router = new_router("jobs")


@router.get("/v1/jobs/{job_id}")
async def get_job(service: CurrentService, job_id: str, wait: Wait = 0) -> Job:
    """A job's state, at once or as soon as it has finished."""
    return await after_waiting(service, await find_job(service, job_id), wait)


@router.post("/v1/jobs/{job_id}/cancel")
def cancel_job(service: CurrentService, job_id: str) -> Job:
    """Stops a job for everyone who shares it. A job that has finished stays as it is."""
    job = service.jobs.cancel(job_id)
    if job is None:
        raise not_found("job", job_id)
    service.watcher.look_now()
    return job


async def after_waiting(service: Service, job: Job, wait_s: float) -> Job:
    if job.finished or wait_s == 0:
        return job
    await service.watcher.wait(job.id, wait_s)
    return await find_job(service, job.id)


def accepted(job: Job) -> Response:
    return Response(job.model_dump_json(), 202, {"Location": f"/v1/jobs/{job.id}"}, "application/json")


async def find_job(service: Service, job_id: str) -> Job:
    job = await run_in_threadpool(service.jobs.get, job_id)
    if job is None:
        raise not_found("job", job_id)
    return job
