"""Answers every error with a problem document."""

import logging
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy import exc
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from api.problems import Problem
from api.store.jobs import LeaseLostError, QueueFullError
from planner.errors import ShardwrightError
from planner.schema import MAX_ERRORS_SHOWN

RETRY_SOON = {"Retry-After": "2"}

logger = logging.getLogger(__name__)


def answer_errors_as_problems(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def http_error(request: Request, error: HTTPException) -> Response:
        detail = error.detail
        if detail == HTTPStatus(error.status_code).phrase:
            detail = f"The service has no call {request.method} {request.url.path[:200]}. See /openapi.json."
        return Problem.of(error.status_code, detail).response(error.headers)

    @app.exception_handler(ShardwrightError)
    async def refusal(request: Request, error: ShardwrightError) -> Response:
        return Problem.refusal(error).response()

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        lines = (
            f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
            for problem in error.errors()[:MAX_ERRORS_SHOWN]
        )
        return Problem.of(422, "\n".join(lines), "InvalidInputError").response()

    @app.exception_handler(QueueFullError)
    async def queue_full(request: Request, error: QueueFullError) -> Response:
        detail = f"The queue is at its limit of {app.state.service.settings.max_queued_jobs} jobs. Try again shortly."
        return Problem.of(429, detail).response(RETRY_SOON)

    @app.exception_handler(LeaseLostError)
    async def lease_lost(request: Request, error: LeaseLostError) -> Response:
        return Problem.of(409, "This attempt does not hold the job, so its work can stop.").response()

    @app.exception_handler(ClientDisconnect)
    async def disconnected(request: Request, error: ClientDisconnect) -> Response:
        return Problem.of(400, "The connection closed before the body was complete.").response()

    @app.exception_handler(exc.OperationalError)
    @app.exception_handler(exc.TimeoutError)
    async def database_down(request: Request, error: Exception) -> Response:
        logger.error("The database failed", exc_info=error)
        return Problem.of(503, "The service cannot use its database. Try again shortly.").response(RETRY_SOON)

    @app.exception_handler(Exception)
    async def internal(request: Request, error: Exception) -> Response:
        return Problem.of(500, "The service failed. Its log has the cause.").response()
