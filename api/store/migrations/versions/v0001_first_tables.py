"""The first tables."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Index, Integer, LargeBinary, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "plans",
        Column("id", String, primary_key=True),
        Column("first_variant", String, nullable=False),
        Column("summary", JSON, nullable=False),
        Column("created_at", Double, nullable=False, index=True),
        Column("used_at", Double, nullable=False),
    )
    op.create_table(
        "documents",
        Column("variant", String, primary_key=True),
        Column("plan_id", String, ForeignKey("plans.id", ondelete="CASCADE"), nullable=False, index=True),
        Column("compressed", LargeBinary, nullable=False),
    )
    op.create_table(
        "measurements",
        Column("id", Integer, primary_key=True),
        Column("plan_id", String, ForeignKey("plans.id", ondelete="CASCADE"), nullable=False, index=True),
        Column("measurement", JSON, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("kind", String, nullable=False),
        Column("key", String, unique=True),
        Column("release", String),
        Column("state", String, nullable=False),
        Column("plan_id", String, ForeignKey("plans.id", ondelete="CASCADE"), index=True),
        Column("device_count", Integer),
        Column("tensors_id", String),
        Column("outputs_id", String),
        Column("attempt", Integer, nullable=False),
        Column("crashes", Integer, nullable=False),
        Column("owner", String),
        Column("lease_expires_at", Double),
        Column("progress", JSON, nullable=False),
        Column("result", JSON),
        Column("error", JSON),
        Column("created_at", Double, nullable=False),
        Column("awaited_since", Double, nullable=False),
        Column("finished_at", Double),
        Index("ix_jobs_queue", "state", "kind", "created_at"),
    )
    op.create_table(
        "payloads",
        Column("job_id", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("compressed", LargeBinary, nullable=False),
    )
    op.create_table(
        "workers",
        Column("id", String, primary_key=True),
        Column("announcement", JSON, nullable=False),
        Column("gpu_count", Integer, nullable=False),
        Column("seen_at", Double, nullable=False),
    )
    op.create_table(
        "declines",
        Column("job_id", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("worker_id", String, primary_key=True),
        Column("reason", JSON, nullable=False),
    )
    op.create_table(
        "tensor_files",
        Column("id", String, primary_key=True),
        Column("size_bytes", BigInteger, nullable=False),
        Column("complete", Boolean, nullable=False),
        Column("used_at", Double, nullable=False),
    )
    op.create_table(
        "tensor_chunks",
        Column("file_id", String, ForeignKey("tensor_files.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("data", LargeBinary, nullable=False),
    )
