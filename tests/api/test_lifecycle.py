"""The real command: starting, stopping and being killed."""

import json
from concurrent.futures import ThreadPoolExecutor

import psycopg

from benchmarks.service_crashes import run_trial
from benchmarks.service_processes import Replica, has_ended, mlp_request, wait_for
from tests.api.harness import problem, serving


def test_the_command_ignores_a_users_api_folder_and_stops_cleanly(tmp_path, monkeypatch):
    (tmp_path / "api").mkdir()
    (tmp_path / "api" / "__init__.py").write_text("raise RuntimeError('the folder of the user')")
    monkeypatch.setenv("PYTHONPATH", ".")
    with Replica(tmp_path, solvers=1, token="hunter2") as replica, ThreadPoolExecutor() as pool:
        wait_for(replica.is_ready)
        http = replica.http
        http.headers["Authorization"] = "Bearer hunter2"
        plan = http.post("/v1/plans?wait=100", json=mlp_request()).raise_for_status().json()
        run = http.post(f"/v1/plans/{plan['id']}/runs").json()
        poll = pool.submit(http.get, f"/v1/jobs/{run['id']}?wait=100")
        (solver,) = replica.children()
        assert "hunter2" not in solver.environ().values()
        assert http.get(f"/v1/jobs/{run['id']}?wait=0.5").json()["state"] == "queued"
        assert replica.stop() == 0
        assert poll.result().json()["state"] == "queued"
        assert has_ended(solver)
    entries = [json.loads(line) for line in replica.log.read_text().splitlines()]
    assert (entries[0]["url"], entries[-1]["message"]) == (replica.url, "Stopped")
    assert "hunter2" not in replica.log.read_text()
    assert (tmp_path / "shardwright.db").stat().st_mode & 0o077 == 0


def test_a_shutdown_puts_a_running_job_back(tmp_path):
    with serving(tmp_path, solvers=1, max_attempts=1) as http:
        job = http.post("/v1/plans?wait=0", json=mlp_request(name="spin")).json()
        wait_for(lambda: http.service.jobs.get(job["id"]).state == "running")
    assert http.service.jobs.get(job["id"]).state == "queued"


def test_the_service_outlasts_an_outage_of_its_database(tmp_path, postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as admin:
        admin.execute("CREATE DATABASE outage")
        with serving(tmp_path, database_url=postgres_url.replace("/postgres?", "/outage?")) as http:
            job = http.post("/v1/plans?wait=0", json=mlp_request()).json()
            admin.execute("ALTER DATABASE outage ALLOW_CONNECTIONS false")
            admin.execute("SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE datname = 'outage'")
            problem(http.get("/readyz"), 503)
            assert http.get("/healthz").is_success
            admin.execute("ALTER DATABASE outage ALLOW_CONNECTIONS true")
            assert http.get(f"/v1/jobs/{job['id']}").json() == job


def test_kills_lose_nothing_with_two_replicas(tmp_path, postgres_url):
    trial = run_trial(tmp_path, ["server", "solver"], postgres_url)
    assert trial.faults == []
    assert {job["state"] for job in trial.jobs.values()} == {"succeeded"}
