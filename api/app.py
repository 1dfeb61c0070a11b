"""Puts the service together."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI

from api.access import Guard
from api.error_handlers import answer_errors_as_problems
from api.observability import Observe
from api.openapi import PROBLEM_RESPONSES, describe_api
from api.routes import jobs, plans, reports, runs, status, workers
from api.service import Service
from api.solving.process import COMMAND
from api.solving.supervisor import Supervisor
from api.upkeep import keep_up

ROUTERS = (status.router, plans.router, jobs.router, runs.router, reports.router, workers.router)


def create_app(service: Service, solver_command: Sequence[str] = COMMAND) -> FastAPI:
    app = FastAPI(
        title="Shardwright",
        summary="Plans how to shard a model over a cluster, and runs the plan on workers.",
        version=version("shardwright"),
        lifespan=lambda app: _background_work(service, solver_command),
        responses=PROBLEM_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        # These pages would run scripts from another site with access to every plan.
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = service
    app.openapi = cache(partial(describe_api, app))  # type: ignore[method-assign]
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(Guard, settings=service.settings)
    app.add_middleware(Observe, metrics=service.metrics)
    answer_errors_as_problems(app)

    return app


@asynccontextmanager
async def _background_work(service: Service, solver_command: Sequence[str]) -> AsyncIterator[None]:
    threads = [
        threading.Thread(target=keep_up, args=[service], name="upkeep", daemon=True),
        *(Supervisor(service, solver_command) for _ in range(service.settings.solvers)),
    ]
    for thread in threads:
        thread.start()
    watching = asyncio.create_task(service.watcher.run())
    try:
        yield
    finally:
        service.stop()
        await watching
        for thread in threads:
            await asyncio.to_thread(thread.join)
        service.database.close()
