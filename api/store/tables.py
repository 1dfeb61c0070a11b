"""The tables. A change here needs a migration. Times are seconds since 1970 on the database's clock."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

plans = Table(
    "plans",
    metadata,
    Column("id", String, primary_key=True),
    Column("first_variant", String, nullable=False),
    Column("summary", JSON, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("used_at", Double, nullable=False),
)

# Requests that end in one program share a plan id, yet each has its own search report, baselines and warnings.
documents = Table(
    "documents",
    metadata,
    Column("variant", String, primary_key=True),
    Column("plan_id", ForeignKey("plans.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("compressed", LargeBinary, nullable=False),
)

measurements = Table(
    "measurements",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("plan_id", ForeignKey("plans.id", ondelete="CASCADE"), nullable=False, index=True),
    Column("measurement", JSON, nullable=False),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("kind", String, nullable=False),
    # Submissions with one key share one job. A succeeded job keeps its key, and so is the cache of answers.
    Column("key", String, unique=True),
    Column("release", String),
    Column("state", String, nullable=False),
    Column("plan_id", ForeignKey("plans.id", ondelete="CASCADE"), index=True),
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

# Apart from the jobs, because SQLite rewrites a whole row at every heartbeat.
payloads = Table(
    "payloads",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("compressed", LargeBinary, nullable=False),
)

workers = Table(
    "workers",
    metadata,
    Column("id", String, primary_key=True),
    Column("announcement", JSON, nullable=False),
    Column("gpu_count", Integer, nullable=False),
    Column("seen_at", Double, nullable=False),
)

declines = Table(
    "declines",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("worker_id", String, primary_key=True),
    Column("reason", JSON, nullable=False),
)

tensor_files = Table(
    "tensor_files",
    metadata,
    Column("id", String, primary_key=True),
    Column("size_bytes", BigInteger, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("used_at", Double, nullable=False),
)

tensor_chunks = Table(
    "tensor_chunks",
    metadata,
    Column("file_id", ForeignKey("tensor_files.id", ondelete="CASCADE"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
