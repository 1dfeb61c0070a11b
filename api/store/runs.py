"""Run jobs, and the workers that take them.

Only a worker knows what it can run. It takes a run, and declines it with a reason if the plan is too large for it.
A run that every worker has declined fails with those reasons.
"""

import hashlib

from sqlalchemy import ColumnElement, and_, delete, exists, insert, or_, select, update

from api.messages import Job, JobProgress, Lease, RunReport, RunRequest, RunResult, Setback, Worker
from api.problems import Problem
from api.settings import GIB, Settings
from api.store.database import Database, Now
from api.store.jobs import Attempt, JobStore, end_jobs, requeue_jobs
from api.store.tables import declines, jobs, measurements, plans, workers
from planner.errors import InvalidInputError, RunError
from planner.plan import Measurement

# A silent worker counts for this many leases, so that a restart does not fail the runs that only it can take.
_LEASES_OF_GRACE = 3
_MAX_REASONS_SHOWN = 5


def _declined_by(worker_id: str | ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(declines.c.job_id == jobs.c.id, declines.c.worker_id == worker_id).correlate_except(declines)


class RunStore:
    def __init__(self, database: Database, job_store: JobStore, settings: Settings) -> None:
        self._database = database
        self._jobs = job_store
        self._settings = settings

    def submit(self, plan_id: str, run: RunRequest, idempotency_key: str | None) -> Job:
        payload = run.model_dump_json()
        key = hashlib.sha256(f"{plan_id} {payload} {idempotency_key}".encode()).hexdigest() if idempotency_key else None
        # Not picked out in SQL, because PostgreSQL's JSON operators fail on a document with \u0000 anywhere in it.
        found = self._database.read(select(plans.c.summary).where(plans.c.id == plan_id))
        device_count = found[0].summary["device_count"] if found else None
        columns = {"plan_id": plan_id, "tensors_id": run.tensors, "device_count": device_count}
        return self._jobs.submit("run", payload.encode(), key, **columns)

    def announce(self, worker: Worker) -> None:
        columns = {"announcement": worker.model_dump(), "gpu_count": worker.gpu_count, "seen_at": Now()}
        statement = self._database.insert(workers).values(id=worker.id, **columns)
        self._database.write(statement.on_conflict_do_update(index_elements=[workers.c.id], set_=columns))

    def leave(self, worker_id: str) -> None:
        self._database.write(delete(workers).where(workers.c.id == worker_id))

    def workers(self) -> list[Worker]:
        rows = self._database.read(select(workers.c.announcement).where(self._is_present).order_by(workers.c.id))
        return [Worker.model_validate(row.announcement) for row in rows]

    def lease(self, worker: Worker) -> Lease | None:
        """Ranks that share a device say little about step time, so such a run is left to a worker with more GPUs."""
        larger = exists().where(self._is_present, workers.c.gpu_count > worker.gpu_count, ~_declined_by(workers.c.id))
        eligible = and_(~_declined_by(worker.id), or_(jobs.c.device_count <= worker.gpu_count, ~larger))
        claim = self._jobs.claim("run", eligible, owner=worker.id)
        if claim is None:
            return None
        assert claim.plan_id is not None
        return Lease(
            job_id=claim.attempt.job_id,
            attempt=claim.attempt.number,
            plan_id=claim.plan_id,
            run=RunRequest.model_validate_json(claim.payload),
            heartbeat_s=self._settings.heartbeat_s,
            max_outputs_bytes=int(self._settings.max_tensors_gib * GIB),
        )

    def heartbeat(self, attempt: Attempt, progress: JobProgress) -> None:
        worker_id = self._jobs.heartbeat(attempt, progress)
        self._database.write(update(workers).where(workers.c.id == worker_id).values(seen_at=Now()))

    def finish(self, attempt: Attempt, report: RunReport) -> None:
        outputs_url = report.outputs and f"/v1/tensors/{report.outputs}"
        result = RunResult.model_validate({**report.model_dump(), "outputs_url": outputs_url})
        with self._jobs.holding(attempt) as (connection, job):
            if job.kind != "run":
                raise InvalidInputError(f"The job {job.id} is not a run.")
            measurement = Measurement(
                device=report.device,
                backend=report.backend,
                steps=report.steps,
                step_time_s=report.step_time_s,
                peak_memory_bytes=report.peak_memory_bytes,
            )
            connection.execute(insert(measurements).values(plan_id=job.plan_id, measurement=measurement.model_dump()))
            columns = {"result": result.model_dump(mode="json"), "outputs_id": report.outputs}
            end_jobs(connection, attempt.holds_its_job, "succeeded", **columns)

    def set_back(self, attempt: Attempt, setback: Setback) -> None:
        match setback.kind:
            case "declined":
                self._decline(attempt, setback.detail)
            case "stopping":
                self._jobs.give_back(attempt)
            case "crashed":
                self._jobs.crashed(attempt, setback.detail)
            case "invalid":
                self._jobs.fail(attempt, Problem.refusal(InvalidInputError(setback.detail)))
            case "failed":
                self._jobs.fail(attempt, Problem.refusal(RunError(setback.detail)))

    def fail_hopeless(self) -> None:
        """Ends the runs that every worker has declined, and those for which no worker came."""
        waiting = and_(jobs.c.state == "queued", jobs.c.kind == "run")
        anyone = exists().where(self._is_present)
        candidate = exists().where(self._is_present, ~_declined_by(workers.c.id))
        someone_lately = exists().where(workers.c.seen_at > Now() - self._settings.worker_wait_s)
        overdue = and_(jobs.c.awaited_since < Now() - self._settings.worker_wait_s, ~someone_lately)
        hopeless = and_(waiting, ~candidate, anyone | overdue)
        for row in self._database.read(select(jobs.c.id).where(hopeless)):
            problem = Problem.refusal(RunError(self._why_hopeless(row.id)))
            with self._database.transaction() as connection:
                end_jobs(connection, and_(hopeless, jobs.c.id == row.id), "failed", error=problem.model_dump())

    def _decline(self, attempt: Attempt, reason: str) -> None:
        with self._jobs.holding(attempt) as (connection, job):
            if job.kind != "run":
                raise InvalidInputError(f"The job {job.id} is not a run.")
            connection.execute(insert(declines).values(job_id=job.id, worker_id=job.owner, reason=reason))
            requeue_jobs(connection, attempt.holds_its_job)

    def _why_hopeless(self, job_id: str) -> str:
        rows = self._database.read(select(declines.c.reason).where(declines.c.job_id == job_id))
        if reasons := sorted({row.reason for row in rows})[:_MAX_REASONS_SHOWN]:
            advice = "Start a worker that is large enough, or plan for a smaller cluster."
            return "\n".join(["No worker can run this plan.", *reasons, advice])
        return (
            f"No worker came within {self._settings.worker_wait_s:g} s. "
            "Start one with `shardwright worker --url URL`, and ask for the run again."
        )

    @property
    def _is_present(self) -> ColumnElement[bool]:
        return workers.c.seen_at > Now() - _LEASES_OF_GRACE * self._settings.lease_s
