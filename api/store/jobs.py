"""The job queue.

A job goes from queued to running under a lease, and back if the lease lapses. Every write by its holder names the
attempt, so a holder that was given up for dead changes nothing. Only `end_jobs` writes a final state, and only over
an unfinished one.
"""

import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, and_, bindparam, case, delete, func, insert, select, update

from api.messages import UNFINISHED, Job, JobKind, JobProgress, JobState
from api.problems import Problem
from api.settings import Settings
from api.store.database import Database, Now
from api.store.tables import jobs, payloads

_BY_ID = select(jobs).where(jobs.c.id == bindparam("id"))
_BY_KEY = select(jobs).where(jobs.c.key == bindparam("key"))
_WAITING = JobProgress(description="Waiting").model_dump()


class QueueFullError(Exception):
    """No more jobs of this kind may wait."""


class LeaseLostError(Exception):
    """The attempt is over: its job was cancelled, has finished or went to someone else."""


@dataclass(frozen=True)
class Attempt:
    job_id: str
    number: int

    @property
    def holds_its_job(self) -> ColumnElement[bool]:
        return and_(jobs.c.id == self.job_id, jobs.c.attempt == self.number, jobs.c.state == "running")


@dataclass(frozen=True)
class Claim:
    attempt: Attempt
    payload: bytes
    plan_id: str | None
    release: str | None


class JobStore:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings

    def get(self, job_id: str) -> Job | None:
        return next(map(_job, self._database.read(_BY_ID, id=job_id)), None)

    def find(self, key: str) -> Job | None:
        return next(map(_job, self._database.read(_BY_KEY, key=key)), None)

    def latest(self, limit: int) -> list[Job]:
        return list(map(_job, self._database.read(select(jobs).order_by(jobs.c.created_at.desc()).limit(limit))))

    def unfinished_among(self, job_ids: Collection[str]) -> set[str]:
        query = select(jobs.c.id).where(jobs.c.id.in_(job_ids), jobs.c.state.in_(UNFINISHED))
        return {row.id for row in self._database.read(query)}

    def counts(self) -> dict[tuple[str, str], int]:
        query = select(jobs.c.kind, jobs.c.state, func.count().label("total")).group_by(jobs.c.kind, jobs.c.state)
        return {(row.kind, row.state): row.total for row in self._database.read(query)}

    def submit(self, kind: JobKind, payload: bytes, key: str | None, **columns: object) -> Job:
        """The job that has this key, or else a new one."""
        job_id, compressed = uuid.uuid4().hex, zlib.compress(payload, 1)
        new = {"id": job_id, "kind": kind, "key": key, "state": "queued", "attempt": 0, "crashes": 0}
        statement = (
            self._database.insert(jobs)
            .values(**new, **columns, progress=_WAITING, created_at=Now(), awaited_since=Now())
            # An update that changes nothing makes the statement return the job that is in the way.
            .on_conflict_do_update(index_elements=[jobs.c.key], set_={"key": key})
            .returning(jobs)
        )
        queued = select(func.count()).where(jobs.c.state == "queued", jobs.c.kind == kind)
        with self._database.transaction() as connection:
            job = _job(connection.execute(statement).one())
            if job.id == job_id:
                if connection.execute(queued).scalar_one() > self._settings.max_queued_jobs:
                    raise QueueFullError
                connection.execute(insert(payloads).values(job_id=job_id, compressed=compressed))
        return job

    def claim(self, kind: JobKind, eligible: ColumnElement[bool], owner: str | None = None) -> Claim | None:
        oldest = (
            select(jobs.c.id)
            .where(jobs.c.state == "queued", jobs.c.kind == kind, eligible)
            .order_by(jobs.c.created_at)
            .limit(1)
        )
        if not self._database.read(oldest):
            return None
        statement = (
            update(jobs)
            .where(jobs.c.id == oldest.with_for_update(skip_locked=True).correlate(None).scalar_subquery())
            .values(state="running", attempt=jobs.c.attempt + 1, owner=owner, lease_expires_at=self._lease_end)
            .returning(jobs.c.id, jobs.c.attempt, jobs.c.plan_id, jobs.c.release)
        )
        with self._database.transaction() as connection:
            row = connection.execute(statement).first()
            if row is None:
                return None
            payload = connection.execute(select(payloads.c.compressed).where(payloads.c.job_id == row.id)).scalar_one()
        return Claim(Attempt(row.id, row.attempt), zlib.decompress(payload), row.plan_id, row.release)

    @contextmanager
    def holding(self, attempt: Attempt) -> Iterator[tuple[Connection, Row[Any]]]:
        """A transaction in which the attempt is sure to hold its job, and the job's row."""
        renew = update(jobs).where(attempt.holds_its_job).values(lease_expires_at=self._lease_end).returning(jobs)
        with self._database.transaction() as connection:
            row = connection.execute(renew).first()
            if row is None:
                raise LeaseLostError
            yield connection, row

    def heartbeat(self, attempt: Attempt, progress: JobProgress) -> str | None:
        """Renews the lease, and returns its owner."""
        with self.holding(attempt) as (connection, row):
            connection.execute(update(jobs).where(attempt.holds_its_job).values(progress=progress.model_dump()))
            owner: str | None = row.owner
            return owner

    def fail(self, attempt: Attempt, problem: Problem) -> None:
        with self.holding(attempt) as (connection, _):
            end_jobs(connection, attempt.holds_its_job, "failed", error=problem.model_dump())

    def give_back(self, attempt: Attempt) -> None:
        """Queues the job again, through no fault of its own."""
        with self.holding(attempt) as (connection, _):
            requeue_jobs(connection, attempt.holds_its_job)

    def crashed(self, attempt: Attempt, cause: str) -> None:
        with self.holding(attempt) as (connection, _):
            self._retry_or_fail(connection, attempt.holds_its_job, cause)

    def recover(self, kind: JobKind) -> None:
        """Takes back the jobs whose holders have gone silent."""
        lapsed = and_(jobs.c.state == "running", jobs.c.kind == kind, jobs.c.lease_expires_at < Now())
        for row in self._database.read(select(jobs.c.id).where(lapsed)):
            with self._database.transaction() as connection:
                self._retry_or_fail(connection, and_(lapsed, jobs.c.id == row.id), "its process stopped answering")

    def cancel(self, job_id: str) -> Job | None:
        with self._database.transaction() as connection:
            end_jobs(connection, jobs.c.id == job_id, "cancelled")
        return self.get(job_id)

    def _retry_or_fail(self, connection: Connection, which: ColumnElement[bool], cause: str) -> None:
        limit = self._settings.max_attempts
        problem = Problem.of(500, f"The job crashed {limit} times. The last time, {cause}.")
        requeue_jobs(connection, and_(which, jobs.c.crashes + 1 < limit), crashes=jobs.c.crashes + 1)
        end_jobs(connection, and_(which, jobs.c.crashes + 1 >= limit), "failed", error=problem.model_dump())

    @property
    def _lease_end(self) -> ColumnElement[float]:
        return Now() + self._settings.lease_s


def requeue_jobs(connection: Connection, which: ColumnElement[bool], **columns: object) -> None:
    statement = update(jobs).where(which, jobs.c.state == "running")
    connection.execute(statement.values(state="queued", owner=None, progress=_WAITING, awaited_since=Now(), **columns))


def end_jobs(connection: Connection, which: ColumnElement[bool], state: JobState, **columns: object) -> None:
    if state == "succeeded":
        columns["progress"] = JobProgress(description="Done", fraction=1).model_dump()
    else:
        # The same plan request may be tried afresh. A run's key is its caller's idempotency key, and stays.
        columns["key"] = case((jobs.c.kind == "run", jobs.c.key))
    statement = update(jobs).where(which, jobs.c.state.in_(UNFINISHED))
    ended = connection.scalars(statement.values(state=state, finished_at=Now(), **columns).returning(jobs.c.id)).all()
    connection.execute(delete(payloads).where(payloads.c.job_id.in_(ended)))


def _job(row: Row[Any]) -> Job:
    return Job.model_validate(row, from_attributes=True)
