import json

import pytest

import shardwright
from benchmarks.service_processes import mlp_request
from tests.api.harness import problem, serving, store_plan
from tests.planner.reports.plans import hostile, large_mlp


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service")) as http:
        http.plan_id = store_plan(http.service, hostile(0))
        yield http


def test_a_stored_plan_is_explained_and_exported_as_a_file_is(http):
    path, plan = f"/v1/plans/{http.plan_id}", hostile(0)
    assert http.get(f"{path}/explanation").json() == shardwright.explain(plan).to_dict()
    assert http.get(f"{path}/explanation?op=down&format=text").text == f"{shardwright.alternatives(plan, 'down')}\n"
    assert http.get(f"{path}/explanation?cluster=h200").json()["figures"]["cluster"] == "h200:1x4"
    assert http.get(f"{path}/export?to=hlo").json()["strategies"] == shardwright.export(plan, "hlo").strategies
    assert http.get(f"{path}/report").text == shardwright.report(plan)


def test_pages_are_escaped_and_may_load_nothing(http):
    for path in ("/", f"/v1/plans/{http.plan_id}/report"):
        page = http.get(path)
        assert "&lt;script&gt;alert(2)" in page.text
        assert "<script>alert" not in page.text
        policy = page.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
    assert "succeeded" in http.get("/").text


def test_stored_and_inline_plans_are_compared(http):
    body = {"plans": [http.plan_id, hostile(1).to_dict()]}
    assert http.post("/v1/comparisons", json=body).json() == shardwright.compare(hostile(0), hostile(1)).to_dict()
    for format, media_type in (("csv", "text/csv"), ("html", "text/html"), ("text", "text/plain")):
        answer = http.post(f"/v1/comparisons?format={format}", json={**body, "cluster": "h200"})
        assert answer.headers["content-type"].startswith(media_type)
        assert "h200:1x4" in answer.text


def test_refusals_say_what_to_change(http):
    def compared(*plans):
        return http.post("/v1/comparisons", json={"plans": plans})

    assert "no plan 'nothing'" in problem(compared(http.plan_id, "nothing"), 404)
    assert "plans[1]: this is not a plan" in problem(compared(http.plan_id, {}), 422)
    assert "at least 2" in problem(compared(http.plan_id), 422)
    assert "edited or damaged" in problem(compared(http.plan_id, {**hostile(1).to_dict(), "ops": {}}), 422)
    assert "is for 4 devices" in problem(http.get(f"/v1/plans/{http.plan_id}/report?cluster=h200:8"), 422)
    by_name = {"model": {"name": "some/folder", "batch": 1}, "cluster": "cpu:1"}
    assert "reads no folder" in problem(http.post("/v1/sweeps", json={"request": by_name}), 422)


def test_a_sweep_that_is_not_ready_is_continued_with_its_jobs(http):
    body = {"request": mlp_request(), "devices": [1, 2]}
    pending = http.post("/v1/sweeps?wait=0", json=body)
    assert (pending.status_code, pending.json()["finished"]) == (202, 0)
    jobs = pending.json()["jobs"]
    assert "has 2 points" in problem(http.post("/v1/sweeps", json={**body, "jobs": jobs[:1]}), 422)
    for job in jobs:
        http.post(f"/v1/jobs/{job}/cancel")
    assert [point["fits"] for point in http.post("/v1/sweeps", json={**body, "jobs": jobs}).json()["points"]] == [
        None
    ] * 2


def test_a_sweep_through_the_queue_equals_a_local_one(tmp_path):
    request, sizes = {"graph": large_mlp(), "cluster": "h100-sxm:1"}, [0.1, 8]
    with serving(tmp_path, solvers=1) as http:
        answer = http.post("/v1/sweeps?wait=100", json={"request": request, "memory_gib": sizes}).json()
        through_client = shardwright.sweep(request, memory_gib=sizes, client=shardwright.Client(http.url))
    assert answer == json.loads(shardwright.sweep(request, memory_gib=sizes).to_json()) == through_client.to_dict()
    assert [point["fits"] for point in answer["points"]] == [False, True]
