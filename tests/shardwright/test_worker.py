"""The worker's side of a run, with the ranks replaced by a script. `test_worker_ranks.py` starts real ones."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import safetensors.numpy

from benchmarks.service_processes import free_port, wait_for
from planner.errors import InvalidInputError, RunError
from shardwright.client import Client, ServiceError
from shardwright.worker import loop
from spmd_runtime.training.launch import RunReport
from tests.api.harness import serving, store_plan

FIGURES = {
    "step_time_s": 0.25,
    "peak_memory_bytes": 1000,
    "predicted_step_time_s": 0.2,
    "predicted_peak_memory_bytes": 900,
    "verification": None,
    "device": "cpu",
    "backend": "gloo",
    "ranks": 2,
    "warnings": [],
}


class Ranks:
    """Stands in for `run_plan`. It doubles the given tensors, once `gate` is open."""

    def __init__(self):
        self.gate, self.started, self.stopped = threading.Event(), threading.Event(), threading.Event()
        self.gate.set()
        self.errors = []

    def __call__(self, plan, *, steps, seed, verify, tensors_path, outputs_path, should_stop, progress):
        self.started.set()
        progress("Step 1", 0.5)
        wait_for(lambda: self.gate.is_set() or should_stop())
        if should_stop():
            self.stopped.set()
            raise RunError("stopped")
        if self.errors:
            raise self.errors.pop()
        given = safetensors.numpy.load_file(tensors_path) if tensors_path else {"w": np.ones(1000)}
        safetensors.numpy.save_file({name: 2 * value for name, value in given.items()}, outputs_path)
        return RunReport(steps=steps, losses=[seed, *[float("nan")] * (steps - 1)], **FIGURES)


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setattr(loop, "run_plan", ranks := Ranks())
    monkeypatch.setattr(loop, "_LEASE_POLL_S", 0.05)
    monkeypatch.setattr(loop, "_RECONNECT_S", 0.05)
    return ranks


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), lease_s=2) as http:
        http.plan_id = store_plan(http.service)
        yield http


@contextmanager
def working(url, **options):
    worker = loop.Worker(url, None, "box", **options)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(worker.work)
        try:
            yield worker
        finally:
            worker.stopping.set()
            done.result()


def start_run(http, plan_id=None):
    return http.post(f"/v1/plans/{plan_id or http.plan_id}/runs").headers["location"]


def test_a_run_takes_tensors_and_leaves_outputs_and_a_measurement(http, ranks, tmp_path):
    safetensors.numpy.save_file({"w": np.arange(3.0)}, tmp_path / "in")
    client = Client(http.url)
    with working(http.url, health_file=tmp_path / "health"):
        result = client.run(http.plan_id, steps=2, seed=7, tensors=tmp_path / "in", outputs=tmp_path / "out")
        assert [worker["name"] for worker in http.get("/v1/workers").json()] == ["box"]
    assert result["losses"] == [7, None]
    assert safetensors.numpy.load_file(tmp_path / "out")["w"].tolist() == [0, 2, 4]
    assert client.get_plan(http.plan_id).measurements[-1].step_time_s == 0.25
    assert (tmp_path / "health").exists()
    assert http.get("/v1/workers").json() == []


def test_a_repeated_call_starts_no_second_run(http):
    path = f"/v1/plans/{http.plan_id}/runs"
    first, again, other = (http.post(path, headers={"Idempotency-Key": key}).json()["id"] for key in "aab")
    assert first == again != other
    for job_id in (first, other):
        http.post(f"/v1/jobs/{job_id}/cancel")
    assert "no upload" in http.post(path, json={"tensors": "0" * 32}).json()["detail"]


@pytest.mark.parametrize("kind", [InvalidInputError, RunError])
def test_a_refusal_reaches_the_caller_and_a_crash_is_tried_again(http, ranks, kind):
    ranks.errors = [kind("w has the wrong shape"), OSError("the disk hiccuped")]
    with working(http.url), pytest.raises(kind, match="w has the wrong shape"):
        Client(http.url).run(http.plan_id)


def test_outputs_over_the_limit_do_not_cost_the_measurements(http, ranks, monkeypatch):
    monkeypatch.setattr(http.service.settings, "max_tensors_gib", 1e-6)
    with working(http.url):
        result = Client(http.url).run(http.plan_id)
    assert (result["outputs_url"], result["step_time_s"]) == (None, 0.25)
    assert "SHARDWRIGHT_MAX_TENSORS_GIB" in result["warnings"][-1]


def test_a_run_too_large_for_every_worker_is_told_so(http, ranks, monkeypatch):
    small = dataclasses.replace(loop.local_capacity(), max_ranks=1)
    monkeypatch.setattr(loop, "local_capacity", lambda: small)
    with (
        working(http.url),
        pytest.raises(RunError, match="box: The plan needs 2 ranks"),
    ):
        Client(http.url).run(http.plan_id)
    assert not ranks.started.is_set()


def test_cancelling_stops_the_ranks(http, ranks):
    ranks.gate.clear()
    with working(http.url):
        job = start_run(http)
        wait_for(lambda: http.get(job).json()["progress"]["description"] == "Step 1")
        http.post(f"{job}/cancel")
        wait_for(ranks.stopped.is_set)
    assert http.get(job).json()["state"] == "cancelled"


def test_a_stopping_worker_gives_its_run_to_the_next(http, ranks):
    ranks.gate.clear()
    with working(http.url):
        job = start_run(http)
        wait_for(ranks.started.is_set)
    assert http.get(job).json()["state"] == "queued"
    ranks.gate.set()
    with working(http.url):
        assert http.get(f"{job}?wait=100").json()["state"] == "succeeded"


def test_a_run_goes_on_while_the_service_restarts(ranks, tmp_path):
    port = free_port()
    ranks.gate.clear()
    with working(f"http://127.0.0.1:{port}"):
        with serving(tmp_path, port=port) as http:
            job = start_run(http, store_plan(http.service))
            wait_for(ranks.started.is_set)
        ranks.gate.set()
        with serving(tmp_path, port=port) as http:
            finished = http.get(f"{job}?wait=100").json()
    assert (finished["state"], finished["attempt"]) == ("succeeded", 1)


def test_a_wrong_token_ends_the_worker(tmp_path):
    with serving(tmp_path, token="secret") as http, pytest.raises(ServiceError, match="token"):
        loop.Worker(http.url, "wrong").work()
