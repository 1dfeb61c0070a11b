"""Takes one run after another. It only ever calls the service, so it needs no open port and no database."""

import json
import logging
import socket
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from planner.errors import DoesNotFitError, InvalidInputError, ShardwrightError
from planner.loading import plan_from_dict
from planner.plan import Plan
from shardwright.connection import Connection, ServiceError
from shardwright.worker.lease import Lease
from spmd_runtime.training.launch import local_capacity, run_plan
from spmd_runtime.training.scratch import remove_abandoned_folders, scratch_folder

_LEASE_POLL_S = 3
_RECONNECT_S = 1
_MAX_DETAIL_CHARS = 20_000

Result = TypeVar("Result")
logger = logging.getLogger(__name__)


class _DeclinedError(Exception):
    """This worker cannot run the plan, though another may."""


class Worker:
    def __init__(self, url: str, token: str | None, name: str | None = None, health_file: Path | None = None) -> None:
        self.stopping = threading.Event()
        self._connection = Connection(url, token, retry_s=0)
        self._health_file = health_file
        self._capacity = local_capacity()
        self._announcement = {
            "id": uuid.uuid4().hex,
            "name": (name or socket.gethostname())[:200],
            "kind": self._capacity.kind,
            "device": self._capacity.device,
            "device_count": self._capacity.count,
            "memory_bytes": self._capacity.memory_bytes,
        }

    def work(self) -> None:
        """Returns once `stopping` is set, having given back the run that it held."""
        logger.info("Offering %d x %s to %s", self._capacity.count, self._capacity.device, self._connection.url)
        remove_abandoned_folders()
        try:
            while not self.stopping.is_set():
                if granted := self._persist(self._ask_for_a_run):
                    with Lease(self._connection, granted, self._show_health) as lease:
                        self._serve(lease)
        except ServiceError as error:
            if not error.may_pass:
                raise
        with suppress(ServiceError):
            self._connection.call("DELETE", f"/v1/workers/{self._announcement['id']}")

    def _ask_for_a_run(self) -> dict[str, Any] | None:
        response = self._connection.call("POST", "/v1/leases", self._announcement, wait=_LEASE_POLL_S)
        self._show_health()
        return response.json() if response.content else None

    def _serve(self, lease: Lease) -> None:
        logger.info("Run %s of plan %s started", lease.job_id, lease.plan_id)
        try:
            with scratch_folder() as folder:
                self._tell(lease, "result", self._run(lease, folder))
            logger.info("Run %s succeeded", lease.job_id)
        except Exception as error:
            if lease.lost:
                logger.info("Run %s was cancelled or went to another worker", lease.job_id)
                return
            kind = self._kind_of_setback(error)
            detail = f"{self._announcement['name']}: {error}"[:_MAX_DETAIL_CHARS].encode(errors="replace").decode()
            logger.warning("Run %s %s: %s", lease.job_id, kind, error, exc_info=kind == "crashed")
            self._tell(lease, "setback", {"kind": kind, "detail": detail})

    def _run(self, lease: Lease, folder: Path) -> dict[str, Any]:
        plan = self._fetch_plan(lease)
        tensors_path, outputs_path = None, folder / "outputs.safetensors"
        if upload := lease.run["tensors"]:
            lease.report_progress("Fetching the tensors", 0)
            tensors_path = folder / "tensors.safetensors"
            self._persist(lambda: self._connection.download(f"/v1/tensors/{upload}", folder / "tensors.safetensors"))
        report = run_plan(
            plan,
            steps=lease.run["steps"],
            seed=lease.run["seed"],
            verify=lease.run["verify"],
            tensors_path=tensors_path,
            outputs_path=outputs_path,
            should_stop=lambda: lease.lost or self.stopping.is_set(),
            progress=lease.report_progress,
        )
        # JSON text, unlike the model's own values, has null for a loss that is not finite.
        result: dict[str, Any] = json.loads(report.model_dump_json())
        if (size_bytes := outputs_path.stat().st_size) > lease.max_outputs_bytes:
            warning = f"The outputs take {size_bytes:,} bytes and were not kept. Raise SHARDWRIGHT_MAX_TENSORS_GIB."
            return {**result, "outputs": None, "warnings": [*report.warnings, warning]}
        lease.report_progress("Sending the outputs", 1)
        stored = self._persist(lambda: self._connection.upload("/v1/tensors", outputs_path))
        return {**result, "outputs": stored.json()["id"]}

    def _fetch_plan(self, lease: Lease) -> Plan:
        document = self._persist(lambda: self._connection.call("GET", f"/v1/plans/{lease.plan_id}")).json()
        try:
            plan = plan_from_dict(document)
        except InvalidInputError as error:
            raise _DeclinedError(f"it cannot read the plan, and may be of another release: {error}") from None
        if refusal := self._capacity.refusal(plan):
            raise _DeclinedError(refusal)
        return plan

    def _kind_of_setback(self, error: Exception) -> str:
        if self.stopping.is_set():
            return "stopping"
        if isinstance(error, _DeclinedError | DoesNotFitError):
            return "declined"
        if isinstance(error, InvalidInputError):
            return "invalid"
        return "failed" if isinstance(error, ShardwrightError) else "crashed"

    def _tell(self, lease: Lease, topic: str, body: dict[str, Any]) -> None:
        try:
            self._persist(lambda: self._connection.call("POST", f"{lease.path}/{topic}", body))
        except ServiceError as error:
            # The job was cancelled meanwhile, or an earlier try arrived and only its answer was lost.
            if error.status != 409:
                raise

    def _persist(self, action: Callable[[], Result]) -> Result:
        """Outlasts a restart of the service, however long, so that a finished run is not thrown away."""
        warned = False
        while True:
            try:
                return action()
            except ServiceError as error:
                if not error.may_pass or self.stopping.is_set():
                    raise
                if not warned:
                    logger.warning("%s The worker keeps trying.", error)
                warned = True
                self.stopping.wait(_RECONNECT_S)

    def _show_health(self) -> None:
        if self._health_file:
            self._health_file.touch()
