"""The bodies of the HTTP interface, other than requests and plans."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from api.problems import MAX_DETAIL_CHARS, Problem
from planner.schema import Schema

MAX_RUN_STEPS = 100_000
ID_PATTERN = r"^[0-9a-f]{32}$"

JobKind = Literal["plan", "run"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED = ("queued", "running")
Id = Annotated[str, Field(pattern=ID_PATTERN)]
Label = Annotated[str, Field(max_length=200)]
Bytes = Annotated[int, Field(ge=0, lt=2**63)]


class Body(Schema):
    # FastAPI warns about a body whose validator is built lazily.
    model_config = ConfigDict(defer_build=False)


class JobProgress(Body):
    description: str = Field("", max_length=1000)
    fraction: float = Field(0, ge=0, le=1)


class PlanSummary(BaseModel):
    id: str
    name: str | None = Field(description="The graph's name.")
    mode: str
    cluster: str
    device_count: int
    parallelism: str
    step_time_s: float
    peak_memory_bytes: int


class StoredPlan(PlanSummary):
    created_at: datetime


class PlanPage(BaseModel):
    items: list[StoredPlan] = Field(description="Newest first.")
    next: str | None = Field(description="The link to the next page.")


class PlanResult(Body):
    plan_id: str
    variant: str = Field(description="Tells apart plans that share an id but came from different searches.")
    url: str


class RunRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"steps": 3, "seed": 0, "verify": True}]})

    steps: int = Field(3, ge=1, le=MAX_RUN_STEPS)
    seed: int = Field(0, ge=0, lt=2**32)
    verify: bool = Field(True, description="Compare outputs and gradients with those of one device.")
    tensors: Id | None = Field(None, description="An upload's id. What it lacks is generated from the seed.")


class RunReport(BaseModel):
    """What a worker measured. Further keys are kept as they come."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    steps: int = Field(ge=1, le=MAX_RUN_STEPS)
    losses: list[float | None] = Field(max_length=MAX_RUN_STEPS, description="One a step; null if it is not finite.")
    step_time_s: float = Field(ge=0)
    peak_memory_bytes: Bytes | None
    verification: dict[str, JsonValue] | None
    device: Label
    backend: Label
    predicted_step_time_s: float
    predicted_peak_memory_bytes: Bytes
    outputs: Id | None = Field(
        description="The id of the outputs or trained weights, which another run can take as `tensors`. "
        "It is null, with a warning, if they are over the limit on tensor files."
    )
    warnings: list[str] = []


class RunResult(RunReport):
    outputs_url: str | None = Field(description="The outputs or trained weights, as safetensors.")


class Job(BaseModel):
    id: str
    kind: JobKind
    state: JobState
    progress: JobProgress
    attempt: int = Field(description="How often the job was started.")
    plan_id: str | None
    result: PlanResult | RunResult | None
    error: Problem | None
    created_at: datetime
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.state not in UNFINISHED


class Upload(BaseModel):
    id: str
    size_bytes: int
    url: str


class Worker(Body):
    """What a worker announces."""

    id: Id
    name: Label
    kind: Literal["cuda", "cpu"]
    device: Label
    device_count: int = Field(ge=1, le=2**20)
    memory_bytes: Bytes = Field(description="Of one device.")

    @property
    def gpu_count(self) -> int:
        return self.device_count if self.kind == "cuda" else 0


class Lease(BaseModel):
    job_id: str
    attempt: int
    plan_id: str
    run: RunRequest
    heartbeat_s: float = Field(description="The lease is kept by a heartbeat this often.")
    max_outputs_bytes: int


class Setback(Body):
    """Why a worker gives a run back."""

    kind: Literal["declined", "stopping", "crashed", "invalid", "failed"] = Field(
        description="`declined`, `stopping` and `crashed` queue the run again. `invalid` and `failed` end it."
    )
    detail: str = Field(max_length=MAX_DETAIL_CHARS)


class Health(BaseModel):
    status: Literal["ok"] = "ok"
