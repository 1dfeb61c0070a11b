"""Prometheus metrics, and the log of requests."""

import logging
import time
from http import HTTPMethod

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_ROUTINE_SUFFIXES = ("/healthz", "/readyz", "/metrics", "/heartbeat", "/leases")

logger = logging.getLogger("api.requests")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "shardwright_http_requests", "Answered requests.", ["method", "route", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "shardwright_http_request_seconds", "Time to answer, waits included.", ["route"], registry=registry
        )
        self.solves = Counter("shardwright_solves", "Solves on this replica.", ["outcome"], registry=registry)
        self.solve_seconds = Histogram(
            "shardwright_solve_seconds",
            "Time of a solve.",
            buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300),
            registry=registry,
        )
        self.jobs = Gauge("shardwright_jobs", "Jobs in the database.", ["kind", "state"], registry=registry)
        self.workers = Gauge("shardwright_workers", "Workers that are present.", registry=registry)


class Observe:
    """Counts and logs every request."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        finally:
            self._record(scope, status, time.perf_counter() - started)

    def _record(self, scope: Scope, status: int, duration_s: float) -> None:
        # Labels come from closed sets, so that callers cannot grow the registry.
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
        self._metrics.requests.labels(method, route, status).inc()
        self._metrics.request_seconds.labels(route).observe(duration_s)
        level = logging.DEBUG if status < 400 and route.endswith(_ROUTINE_SUFFIXES) else logging.INFO
        fields = {"method": method, "path": scope["path"][:200], "status": status, "duration_s": round(duration_s, 4)}
        logger.log(level, "Request answered", extra={"fields": fields})
