"""A thread that feeds plan jobs to one solver process, and holds it to its limits."""

import logging
import threading
import time
from collections.abc import Sequence

from api.admission import RELEASE
from api.messages import JobProgress, PlanSummary
from api.problems import Problem
from api.service import Service
from api.settings import GIB
from api.solving.process import SolverProcess
from api.store.jobs import Attempt, Claim, LeaseLostError
from planner.errors import SearchError

_IDLE_POLL_S = 0.25
_WATCH_S = 0.05
_PAUSE_AFTER_FAULT_S = 1.0

logger = logging.getLogger(__name__)


class _StoppingError(Exception):
    """The service is shutting down."""


class Supervisor(threading.Thread):
    def __init__(self, service: Service, command: Sequence[str]) -> None:
        super().__init__(name="solver-supervisor", daemon=True)
        self._service = service
        self._command = command
        self._memory_limit_bytes = service.settings.solve_memory_gib * GIB

    def run(self) -> None:
        while not self._service.stopping.is_set():
            try:
                self._use_a_process()
            except Exception:
                # The database may be down. Whatever job was held comes back when its lease lapses.
                logger.exception("A solver failed, and is being replaced")
                self._service.stopping.wait(_PAUSE_AFTER_FAULT_S)

    def _use_a_process(self) -> None:
        service, process = self._service, SolverProcess(self._command)
        try:
            while process.alive and not service.stopping.is_set():
                if not process.is_warm(_IDLE_POLL_S):
                    continue
                if claim := service.plans.claim(RELEASE):
                    self._solve(process, claim)
                    # What one job leaves behind must not count against the next.
                    if process.memory_bytes > self._memory_limit_bytes / 2:
                        return
                else:
                    service.plan_queued.wait(_IDLE_POLL_S)
                    service.plan_queued.clear()
        finally:
            process.kill()

    def _solve(self, process: SolverProcess, claim: Claim) -> None:
        started = time.monotonic()
        try:
            outcome = self._attempt(process, claim)
        except LeaseLostError:
            process.kill()
            outcome = "cancelled"
        elapsed_s = time.monotonic() - started
        self._service.metrics.solves.labels(outcome).inc()
        self._service.metrics.solve_seconds.observe(elapsed_s)
        self._service.watcher.look_now()
        fields = {"job": claim.attempt.job_id, "attempt": claim.attempt.number, "outcome": outcome}
        logger.info("Solve ended", extra={"fields": {**fields, "duration_s": round(elapsed_s, 3)}})

    def _attempt(self, process: SolverProcess, claim: Claim) -> str:
        jobs, attempt = self._service.jobs, claim.attempt
        try:
            process.send(claim.payload)
            answer = self._watch(process, attempt)
            if isinstance(answer, Problem):
                jobs.fail(attempt, answer)
                return "failed"
            # Another release's answer must not be served as this one's.
            self._service.plans.finish(attempt, answer, process.receive_plan(), reusable=claim.release == RELEASE)
            return "succeeded"
        except (EOFError, OSError):
            jobs.crashed(attempt, f"the solver ended with status {process.kill()}")
            return "crashed"
        except _StoppingError:
            process.kill()
            jobs.give_back(attempt)
            return "interrupted"

    def _watch(self, process: SolverProcess, attempt: Attempt) -> PlanSummary | Problem:
        settings, progress = self._service.settings, JobProgress(description="Starting")
        started = time.monotonic()
        next_heartbeat = started + _IDLE_POLL_S
        while not self._service.stopping.is_set():
            message = process.receive(_WATCH_S)
            if isinstance(message, PlanSummary | Problem):
                return message
            progress = message or progress
            if excess := self._excess(process, time.monotonic() - started):
                process.kill()
                return Problem.refusal(SearchError(excess))
            if time.monotonic() >= next_heartbeat:
                self._service.jobs.heartbeat(attempt, progress)
                next_heartbeat = time.monotonic() + settings.heartbeat_s
        raise _StoppingError

    def _excess(self, process: SolverProcess, elapsed_s: float) -> str | None:
        settings = self._service.settings
        if elapsed_s > settings.solve_timeout_s:
            return (
                f"Planning took longer than the service's limit of {settings.solve_timeout_s:g} s. "
                "Give a lower `time_limit_s` or a `mesh`, or raise SHARDWRIGHT_SOLVE_TIMEOUT_S."
            )
        if process.memory_bytes > self._memory_limit_bytes:
            return (
                f"Planning took more memory than the service's limit of {settings.solve_memory_gib:g} GiB. "
                "Give a `mesh` or a smaller graph, or raise SHARDWRIGHT_SOLVE_MEMORY_GIB."
            )
        return None
