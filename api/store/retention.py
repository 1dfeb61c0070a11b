"""Deletes what has outlived the retention period."""

from sqlalchemy import delete, exists, or_

from api.store.database import Database, Now
from api.store.plans import PlanStore
from api.store.tables import jobs, plans, tensor_files, workers

DAY_S = 86_400


def delete_expired(database: Database, plan_store: PlanStore, retention_days: float | None) -> None:
    database.write(delete(workers).where(workers.c.seen_at < Now() - DAY_S))
    database.write(delete(tensor_files).where(~tensor_files.c.complete, tensor_files.c.used_at < Now() - DAY_S))
    if retention_days is None:
        return
    cutoff = Now() - retention_days * DAY_S
    plan_store.delete(plans.c.used_at < cutoff)
    # A job that made a plan answers the same request again, so it stays as long as the plan.
    database.write(delete(jobs).where(jobs.c.finished_at < cutoff, or_(jobs.c.kind == "run", jobs.c.key.is_(None))))
    in_use = exists().where(or_(jobs.c.tensors_id == tensor_files.c.id, jobs.c.outputs_id == tensor_files.c.id))
    database.write(delete(tensor_files).where(tensor_files.c.used_at < cutoff, ~in_use))
