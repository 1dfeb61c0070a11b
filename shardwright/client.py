"""Plans and runs through a Shardwright service."""

import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from planner.errors import RunError
from planner.loading import plan_from_dict
from planner.plan import Plan
from planner.progress import Progress, no_progress
from planner.request import ModelSpec, Request, request_from
from planner.schema import validate
from shardwright.connection import LONG_POLL_S, Connection, ServiceError, error_from_problem

__all__ = ["Client", "ServiceError"]

_PROGRESS_POLL_S = 0.5


class Client:
    """A connection to `shardwright serve`. Refusals raise the errors that the local calls raise.

    The token defaults to SHARDWRIGHT_TOKEN. While the service is unreachable or busy, a call is retried for up to
    `retry_s` seconds, and then raises ServiceError.
    """

    def __init__(self, url: str, token: str | None = None, *, retry_s: float = 30) -> None:
        self._connection = Connection(url, token, retry_s)

    def plan(
        self, request: Request | Mapping[str, Any] | None = None, /, *, progress: Progress = no_progress, **fields: Any
    ) -> Plan:
        """As `shardwright.plan`. Every rank may call it: identical requests share one search and get one plan."""
        body = _self_contained(request_from(request, fields))
        response = self._connection.call("POST", "/v1/plans", body, wait=_poll_s(progress))
        if response.status_code == 202:
            response = self._connection.call("GET", self._result(response.json(), progress)["url"])
        return plan_from_dict(response.json())

    def get_plan(self, plan_id: str) -> Plan:
        """A stored plan, with the measurements of its runs."""
        return plan_from_dict(self._connection.call("GET", f"/v1/plans/{quote(plan_id, safe='')}").json())

    def list_plans(self) -> Iterator[dict[str, Any]]:
        """A summary of each stored plan, newest first."""
        link = "/v1/plans"
        while link:
            page = self._connection.call("GET", link).json()
            yield from page["items"]
            link = page["next"]

    def run(
        self,
        plan: Plan | str,
        *,
        steps: int = 3,
        seed: int = 0,
        verify: bool = True,
        tensors: str | os.PathLike[str] | None = None,
        outputs: str | os.PathLike[str] | None = None,
        progress: Progress = no_progress,
    ) -> dict[str, Any]:
        """Runs a stored plan on a worker, and returns its result.

        `tensors` is a safetensors file of weights and inputs; what it lacks is generated from the seed. The outputs or
        trained weights are saved as `outputs`, if that is given. Ctrl-C cancels the run.
        """
        upload = self._connection.upload("/v1/tensors", Path(tensors)).json()["id"] if tensors else None
        job = self._connection.call(
            "POST",
            f"/v1/plans/{quote(plan if isinstance(plan, str) else plan.id, safe='')}/runs",
            {"steps": steps, "seed": seed, "verify": verify, "tensors": upload},
            {"Idempotency-Key": uuid.uuid4().hex},
        ).json()
        try:
            result = self._result(job, progress)
        except KeyboardInterrupt:
            self._connection.call("POST", f"/v1/jobs/{job['id']}/cancel")
            raise
        if outputs and not result["outputs"]:
            raise RunError(f"The run {job['id']} succeeded, but: {' '.join(result['warnings'])}")
        if outputs:
            self._connection.download(f"/v1/tensors/{result['outputs']}", Path(outputs))
        return result

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _result(self, job: dict[str, Any], progress: Progress) -> dict[str, Any]:
        while job["state"] in ("queued", "running"):
            progress(job["progress"]["description"], job["progress"]["fraction"])
            job = self._connection.call("GET", f"/v1/jobs/{job['id']}", wait=_poll_s(progress)).json()
        if job["state"] == "cancelled":
            raise ServiceError(f"The job {job['id']} was cancelled.", 409)
        if job["state"] == "failed":
            raise error_from_problem(job["error"])
        return dict(job["result"])


def _poll_s(progress: Progress) -> float:
    return LONG_POLL_S if progress is no_progress else _PROGRESS_POLL_S


def _self_contained(request: Request) -> dict[str, Any]:
    """The service reads no folder and no hub, so a model's name is replaced by its config here."""
    body = request.model_dump()
    if request.model and request.model.name:
        from planner.frontends.hub import read_config

        spec = body["model"] | {"name": None, "hf_config": read_config(request.model.name)}
        body["model"] = validate(ModelSpec, spec).model_dump()
    return body
