"""Probes and metrics."""

from itertools import product
from typing import get_args

from fastapi import Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select

from api.bodies import new_router
from api.messages import Health, JobKind, JobState
from api.service import CurrentService

router = new_router("status")


@router.get("/healthz")
async def get_health() -> Health:
    """The process is alive. It does not ask the database, whose outage a restart would not cure."""
    return Health()


@router.get("/readyz")
def get_readiness(service: CurrentService) -> Health:
    """The service reaches its database."""
    service.database.read(select(1))
    return Health()


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: CurrentService) -> Response:
    """Metrics in Prometheus's text format."""
    counts = service.jobs.counts()
    for kind, state in product(get_args(JobKind), get_args(JobState)):
        service.metrics.jobs.labels(kind, state).set(counts.get((kind, state), 0))
    service.metrics.workers.set(len(service.runs.workers()))
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
