"""Running stored plans, and the tensors that runs read and write."""

from tempfile import TemporaryFile
from typing import Annotated

from fastapi import Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from sqlalchemy.exc import IntegrityError

from api.bodies import copy_body, new_router
from api.messages import Job, RunRequest, Upload
from api.problems import not_found
from api.routes.jobs import accepted
from api.service import CurrentService, Service
from api.settings import GIB
from planner.errors import InvalidInputError

_BINARY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}

router = new_router("runs")


@router.post("/v1/plans/{plan_id}/runs", status_code=202, responses={202: {"model": Job}})
def create_run(
    service: CurrentService,
    plan_id: str,
    run: RunRequest | None = None,
    idempotency_key: Annotated[
        str | None, Header(max_length=200, description="The same call with the same key gives the same job.")
    ] = None,
) -> Response:
    """Queues a run of the plan for a worker."""
    run = run or RunRequest()
    if not service.plans.touch(plan_id):
        raise not_found("plan", plan_id)
    if run.tensors:
        require_upload(service, "tensors", run.tensors)
    try:
        return accepted(service.runs.submit(plan_id, run, idempotency_key))
    except IntegrityError:
        # The plan was deleted just now.
        raise not_found("plan", plan_id) from None


@router.post("/v1/tensors", status_code=201, openapi_extra={"requestBody": {"required": True, **_BINARY}})
async def upload_tensors(service: CurrentService, request: Request) -> Upload:
    """Stores a safetensors file of whole weights and inputs, named as in the graph."""
    with TemporaryFile() as file:
        file_id, size_bytes = await copy_body(request, file, service.settings.max_tensors_gib * GIB)
        await run_in_threadpool(service.tensors.save, file_id, file, size_bytes)
    return Upload(id=file_id, size_bytes=size_bytes, url=f"/v1/tensors/{file_id}")


@router.get("/v1/tensors/{tensors_id}", response_class=Response, responses={200: _BINARY})
def download_tensors(service: CurrentService, tensors_id: str) -> Response:
    """An upload, or a run's outputs, as a safetensors file."""
    size_bytes = service.tensors.touch(tensors_id)
    if size_bytes is None:
        raise not_found("tensor file", tensors_id)
    headers = {"Content-Length": str(size_bytes), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(service.tensors.chunks(tensors_id, size_bytes), 200, headers, "application/octet-stream")


def require_upload(service: Service, field: str, file_id: str) -> None:
    if service.tensors.touch(file_id) is None:
        raise InvalidInputError(f"{field}: there is no upload {file_id!r}. Post the file to /v1/tensors first.")
