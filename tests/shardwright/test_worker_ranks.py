"""The manual's curl walk-through, against the real commands and real ranks."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.numpy

from benchmarks.service_processes import Command, Replica, wait_for

MANUAL = Path(__file__).parents[2] / "docs" / "service.md"


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_the_curl_walk_through(tmp_path):
    script = "\n".join(re.findall(r"```bash\n(.*?)```", MANUAL.read_text(), re.DOTALL))
    with (
        Replica(tmp_path, solvers=1) as replica,
        Command(tmp_path, "worker", ["worker", "--url", replica.url]) as worker,
    ):
        wait_for(replica.is_ready)
        command = ["bash", "-e", "-c", script.replace("http://127.0.0.1:8000", replica.url)]
        job = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
        assert job["state"] == "succeeded", (job, worker.log.read_text())
        result = job["result"]
        trained = safetensors.numpy.load(replica.http.get(result["outputs_url"]).content)
        (measured,) = replica.http.get(f"/v1/plans/{job['plan_id']}").json()["measurements"]
        assert worker.stop() == 0
    assert json.loads((tmp_path / "plan.json").read_text())["ops"]["up"]["strategy"] == [[1, 1], [1, 2]]
    assert len(result["losses"]) == 3
    assert result["verification"]["ok"]
    assert trained["w1"].shape == (256, 1024)
    assert measured["step_time_s"] == result["step_time_s"] > 0
