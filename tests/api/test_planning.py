"""Planning over HTTP, with a real solver process."""

import asyncio
import json
import socket

import httpx
import psutil
import pytest

from api import admission
from api.openapi import GRAPH_EXAMPLE
from benchmarks.service_processes import has_ended, mlp_request, wait_for
from planner.loading import plan_from_dict
from tests.api.harness import local_plan, problem, serving


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), solvers=1, max_attempts=2, solve_memory_gib=0.6) as http:
        yield http


def post(http, request, wait=100):
    return http.post("/v1/plans", params={"wait": wait}, json=request)


def solver_of(http, job):
    """Waits until the scripted solver reports its process id as progress."""

    def reported():
        progress = http.get(f"/v1/jobs/{job['id']}").json()["progress"]
        return progress["fraction"] == 0.5 and psutil.Process(int(progress["description"]))

    return wait_for(reported)


def test_the_served_plan_is_the_local_one_however_the_request_is_spelled(http):
    first = post(http, mlp_request())
    assert (first.status_code, plan_from_dict(first.json())) == (201, local_plan())
    respelled = {"mode": "train", "cluster": {"devices_per_node": 2, "device": "cpu"}, "graph": mlp_request()["graph"]}
    for encoding in ("utf-8-sig", "utf-16"):
        text = json.dumps(respelled, indent=2).replace("\n", "\r\n")
        again = http.post("/v1/plans", content=text.encode(encoding), headers={"Content-Type": "application/json"})
        assert (again.status_code, again.content) == (200, first.content)
    assert http.get(first.headers["location"]).content == first.content


def test_256_ranks_cause_one_solve(http):
    async def ranks():
        async def rank():
            async with httpx.AsyncClient(base_url=http.url, timeout=120, verify=False) as client:
                return await post(client, mlp_request(name="ranks"))

        return await asyncio.gather(*(rank() for _ in range(256)))

    before = sum(http.service.jobs.counts().values())
    assert len({answer.raise_for_status().json()["id"] for answer in asyncio.run(ranks())}) == 1
    assert sum(http.service.jobs.counts().values()) == before + 1


def test_a_new_release_has_its_own_key(monkeypatch):
    request = admission.read_request(json.dumps(mlp_request()).encode())
    key = admission.request_key(request)
    assert f"planner {admission.PLANNER_VERSION} costs {admission.cost_models.VERSION}" in admission.RELEASE
    monkeypatch.setattr(admission, "RELEASE", "the next")
    assert admission.request_key(request) != key


def test_a_slow_plan_is_a_job_with_progress_and_a_long_poll(http, tmp_path):
    request = mlp_request(name=f"spin:{tmp_path}/go")
    response = post(http, request, wait=0.05)
    assert response.status_code == 202
    solver_of(http, response.json())
    assert post(http, request, wait=0).json()["id"] == response.json()["id"]
    (tmp_path / "go").touch()
    job = http.get(response.headers["location"], params={"wait": 100}).json()
    assert (job["state"], job["attempt"], job["progress"]["fraction"]) == ("succeeded", 1, 1)
    assert http.get(job["result"]["url"]).json()["id"] == job["result"]["plan_id"]


def test_cancelling_ends_the_solver_process(http):
    job = post(http, mlp_request(name="spin"), wait=0).json()
    solver = solver_of(http, job)
    assert http.post(f"/v1/jobs/{job['id']}/cancel").json()["state"] == "cancelled"
    assert wait_for(lambda: has_ended(solver))
    assert post(http, GRAPH_EXAMPLE).status_code == 201


def test_a_crashed_solve_is_tried_again(http, tmp_path):
    job = post(http, mlp_request(name=f"crash:{tmp_path}/crashed"), wait=0).json()
    job = http.get(f"/v1/jobs/{job['id']}?wait=100").json()
    assert (job["state"], job["attempt"]) == ("succeeded", 2)


def test_a_request_that_always_crashes_fails(http):
    assert "crashed 2 times" in problem(post(http, mlp_request(name="crash")), 500)


def test_the_memory_limit_stops_a_solve(http):
    assert "limit of 0.6 GiB" in problem(post(http, mlp_request(name="hog")), 422)


def test_the_time_limit_stops_a_solve(http, monkeypatch):
    monkeypatch.setattr(http.service.settings, "solve_timeout_s", 0.2)
    assert "limit of 0.2 s" in problem(post(http, mlp_request(name="spin")), 422)


def test_a_fault_of_the_planner_shows_no_internals(http):
    assert "secret" not in problem(post(http, mlp_request(name="raise")), 500)


def test_a_solver_cannot_use_the_network(http):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        response = post(http, mlp_request(name=f"connect:{listener.getsockname()[1]}"))
        assert "fetches nothing" in problem(response, 422)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_plans_are_paged_and_deleted(http):
    ids = [post(http, mlp_request(width)).json()["id"] for width in (56, 64, 72)]
    first = http.get("/v1/plans?limit=2").json()
    second = http.get(first["next"]).json()
    assert [item["id"] for item in first["items"] + second["items"]][:3] == ids[::-1]
    assert http.get("/v1/plans?limit=1000").json()["next"] is None
    assert http.delete(f"/v1/plans/{ids[0]}").status_code == 204
    problem(http.get(f"/v1/plans/{ids[0]}"), 404)
    assert post(http, mlp_request(56)).status_code == 201


def test_metrics_name_routes_and_not_ids(http):
    post(http, mlp_request())
    http.get("/v1/jobs/some-id")
    text = http.get("/metrics").text
    assert 'route="/v1/jobs/{job_id}",status="404"' in text
    assert 'shardwright_jobs{kind="plan",state="succeeded"}' in text
    assert "some-id" not in text
