"""Runs Schemathesis against a fresh service: `python -m benchmarks.service_schema [--postgres] [--examples 100]`."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import safetensors.numpy

from benchmarks.service_processes import Replica, mlp_request, postgresql, wait_for

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def real_ids(http: httpx.Client, plan_id: str) -> dict[str, str]:
    """Generated ids find nothing, and so would never reach the answers that succeed."""
    upload = http.post("/v1/tensors", content=safetensors.numpy.save({"x": np.ones(2)})).json()
    run = http.post(f"/v1/plans/{plan_id}/runs").json()
    return {"plan_id": plan_id, "job_id": run["id"], "tensors_id": upload["id"]}


def check(url: str, folder: Path, ids: dict[str, str], *options: str) -> int:
    """Returns Schemathesis's exit status."""
    parameters = {"query.wait": "0", **{f"path.{name}": value for name, value in ids.items()}}
    lines = ["[parameters]", *(f'"{name}" = "{value}"' for name, value in parameters.items())]
    (folder / "schemathesis.toml").write_text("\n".join(lines))
    command = [str(Path(sys.executable).with_name("schemathesis")), "run", f"{url}/openapi.json", f"--checks={CHECKS}"]
    keep = ["--exclude-method=DELETE"] if ids else []
    return subprocess.run([*command, "--seed=0", "--suppress-health-check=all", *keep, *options], cwd=folder).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--examples", type=int, default=100, help="for each call, in each of two passes")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = {"database_url": stack.enter_context(postgresql())} if options.postgres else {}
        replica = stack.enter_context(Replica(folder, solvers=1, max_queued_jobs=100_000, **settings))
        wait_for(replica.is_ready)
        ids = real_ids(replica.http, replica.http.post("/v1/plans?wait=100", json=mlp_request()).json()["id"])
        statuses = [check(replica.url, folder, known, f"--max-examples={options.examples}") for known in (ids, {})]
        # Requests are posted without waiting, so a fault in solving them shows only here.
        wait_for(lambda: 'kind="plan",state="queued"} 0' in replica.http.get("/metrics").text, 600)
        faults = replica.log.read_text().count("Traceback")
        print(f"Tracebacks in the service's log: {faults}")
        if faults:
            print(*(line for line in replica.log.read_text().splitlines() if "Request answered" not in line), sep="\n")
    raise SystemExit(any(statuses) or faults > 0)


if __name__ == "__main__":
    main()
