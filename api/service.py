"""The parts of one running service. A route gets them through a parameter of type `CurrentService`."""

import threading
from typing import Annotated

from fastapi import Depends, Request

from api.admission import Admission
from api.observability import Metrics
from api.settings import Settings
from api.store.database import Database
from api.store.jobs import JobStore
from api.store.plans import PlanStore
from api.store.runs import RunStore
from api.store.tensors import TensorStore
from api.watcher import JobWatcher


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings.database_url.get_secret_value())
        self.database.migrate()
        self.jobs = JobStore(self.database, settings)
        self.plans = PlanStore(self.database, self.jobs)
        self.runs = RunStore(self.database, self.jobs, settings)
        self.tensors = TensorStore(self.database)

        self.stopping = threading.Event()
        self.plan_queued = threading.Event()
        self.admission = Admission(self.jobs)
        self.watcher = JobWatcher(self.jobs, self.stopping)
        self.metrics = Metrics()

    def stop(self) -> None:
        """Answers long polls, and makes the solvers put their jobs back."""
        self.stopping.set()
        self.plan_queued.set()
        self.watcher.look_now()


async def get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(get_service)]
