"""A worker's hold on one run."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Self

from planner.errors import ShardwrightError
from shardwright.connection import Connection, ServiceError

logger = logging.getLogger(__name__)


class Lease:
    """Inside `with`, heartbeats keep the lease and carry the progress. `lost` says that the work can stop."""

    def __init__(self, connection: Connection, granted: dict[str, Any], on_heartbeat: Callable[[], None]) -> None:
        self.job_id: str = granted["job_id"]
        self.plan_id: str = granted["plan_id"]
        self.run: dict[str, Any] = granted["run"]
        self.max_outputs_bytes: int = granted["max_outputs_bytes"]
        self.path = f"/v1/jobs/{self.job_id}/attempts/{granted['attempt']}"
        self.lost = False
        self._connection = connection
        self._heartbeat_s: float = granted["heartbeat_s"]
        self._on_heartbeat = on_heartbeat
        self._released = threading.Event()
        self.report_progress("Fetching the plan", 0)

    def report_progress(self, description: str, fraction: float) -> None:
        self._progress = {"description": description[:1000], "fraction": min(max(fraction, 0), 1)}

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._released.set()

    def _beat(self) -> None:
        while not (self._released.wait(self._heartbeat_s) or self.lost):
            try:
                self._connection.call("POST", f"{self.path}/heartbeat", self._progress)
                self._on_heartbeat()
            except ShardwrightError as error:
                # Only the service can end a lease. While it is away, the run goes on.
                self.lost = isinstance(error, ServiceError) and error.status == 409
                logger.debug("A heartbeat failed: %s", error)
