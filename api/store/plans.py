"""Stored plans, and the jobs that make them."""

import hashlib
import json
import threading
import zlib
from dataclasses import dataclass

from cachetools import LRUCache, cached
from sqlalchemy import ColumnElement, and_, bindparam, delete, exists, literal, or_, select, tuple_, update

from api.messages import UNFINISHED, PlanResult, PlanSummary, StoredPlan
from api.settings import MIB
from api.store.database import Database, Now
from api.store.jobs import Attempt, Claim, JobStore, end_jobs
from api.store.tables import documents, jobs, measurements, plans
from planner.loading import plan_from_dict
from planner.plan import Plan

MAX_MEASUREMENTS_SERVED = 100
_CACHE_BYTES = 256 * MIB
# A use is recorded at most this often, so that serving a plan is not a write.
_USE_RESOLUTION_S = 60
_OWN_RELEASE_FIRST_S = 20

_LOOKUP = (
    select(plans.c.first_variant, (Now() - plans.c.used_at).label("unused_s"), measurements.c.measurement)
    .select_from(plans.outerjoin(measurements))
    .where(plans.c.id == bindparam("id"))
    .order_by(measurements.c.id.desc())
    .limit(MAX_MEASUREMENTS_SERVED)
)


@dataclass(frozen=True)
class PlanDocument:
    """A plan's JSON in two parts, because the large one never changes and is shared by all its readers."""

    head: bytes
    tail: bytes


class PlanStore:
    def __init__(self, database: Database, job_store: JobStore) -> None:
        self._database = database
        self._jobs = job_store
        cache: LRUCache[object, bytes] = LRUCache(_CACHE_BYTES, getsizeof=len)
        self._head = cached(cache, condition=threading.Condition())(self._read_head)

    def claim(self, release: str) -> Claim | None:
        """During a rolling upgrade a job is left to the release that accepted it, unless that one stays away."""
        return self._jobs.claim(
            "plan", or_(jobs.c.release == release, jobs.c.created_at < Now() - _OWN_RELEASE_FIRST_S)
        )

    def finish(self, attempt: Attempt, summary: PlanSummary, compressed: bytes, *, reusable: bool) -> None:
        """Stores the plan and ends its job in one transaction. `compressed` is the plan without measurements."""
        variant = hashlib.sha256(compressed).hexdigest()[:32]
        result = PlanResult(plan_id=summary.id, variant=variant, url=f"/v1/plans/{summary.id}?variant={variant}")
        with self._jobs.holding(attempt) as (connection, job):
            connection.execute(
                self._database.insert(plans)
                .values(id=summary.id, first_variant=variant, summary=summary.model_dump())
                .values(created_at=Now(), used_at=Now())
                .on_conflict_do_update(index_elements=[plans.c.id], set_={"used_at": Now()})
            )
            connection.execute(
                self._database.insert(documents)
                .values(variant=variant, plan_id=summary.id, compressed=compressed)
                .on_conflict_do_nothing()
            )
            columns = {"plan_id": summary.id, "result": result.model_dump(), "key": job.key if reusable else None}
            end_jobs(connection, attempt.holds_its_job, "succeeded", **columns)

    def document(self, plan_id: str, variant: str | None = None) -> PlanDocument | None:
        rows = self._database.read(_LOOKUP, id=plan_id)
        if not rows:
            return None
        if rows[0].unused_s > _USE_RESOLUTION_S:
            self.touch(plan_id)
        try:
            head = self._head(plan_id, variant or rows[0].first_variant)
        except LookupError:
            return None
        measured = [row.measurement for row in reversed(rows) if row.measurement]
        return PlanDocument(head, b',"measurements":%b}' % json.dumps(measured).encode())

    def load(self, plan_id: str, variant: str | None = None) -> Plan | None:
        document = self.document(plan_id, variant)
        return plan_from_dict(json.loads(document.head + document.tail)) if document else None

    def touch(self, plan_id: str) -> bool:
        """Restarts the plan's retention period, and says whether the plan exists."""
        return self._database.write(update(plans).where(plans.c.id == plan_id).values(used_at=Now())) > 0

    def page(self, limit: int, before: tuple[float, str] | None = None) -> list[tuple[float, StoredPlan]]:
        """The newest plans, each with its exact time of creation, from which the next page starts."""
        query = select(plans).order_by(plans.c.created_at.desc(), plans.c.id.desc()).limit(limit)
        if before:
            query = query.where(tuple_(plans.c.created_at, plans.c.id) < tuple_(*map(literal, before)))
        rows = self._database.read(query)
        return [(row.created_at, StoredPlan(**row.summary, created_at=row.created_at)) for row in rows]

    def delete(self, which: ColumnElement[bool]) -> int:
        """Deletes plans with their jobs, but for those that a run is waiting for or using."""
        in_use = exists().where(jobs.c.plan_id == plans.c.id, jobs.c.state.in_(UNFINISHED))
        return self._database.write(delete(plans).where(and_(which, ~in_use)))

    def _read_head(self, plan_id: str, variant: str) -> bytes:
        query = select(documents.c.compressed).where(documents.c.variant == variant, documents.c.plan_id == plan_id)
        return zlib.decompress(self._database.read(query)[0].compressed).removesuffix(b"}")
