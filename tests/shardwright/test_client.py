import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from api.admission import RELEASE
from benchmarks.service_processes import free_port, mlp_request, wait_for
from planner.errors import DoesNotFitError, InvalidInputError, ShardwrightError
from planner.graph.schema import Graph
from planner.planning import make_plan
from planner.request import Request
from planner.schema import validate
from shardwright.client import Client, ServiceError
from tests.api.harness import finish, local_plan, serving, store_plan


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service"), solvers=1, token="secret") as http:
        yield http


@pytest.fixture
def client(http):
    with Client(http.url, token="secret") as client:
        yield client


def test_every_form_of_request_gives_the_local_plan(client):
    request = mlp_request()
    assert client.plan(request) == local_plan()
    assert client.plan(Request.model_validate(request)) == local_plan()
    assert client.plan(graph=Graph.model_validate(request["graph"]), cluster="cpu:2") == local_plan()
    assert client.get_plan(local_plan().id) == local_plan()


def test_the_list_follows_every_page(tmp_path):
    with serving(tmp_path) as http:
        ids = [store_plan(http.service, local_plan().model_copy(update={"id": f"{n:032x}"})) for n in range(55)]
        assert [summary["id"] for summary in Client(http.url).list_plans()] == ids[::-1]


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({"stratgies": {}}, InvalidInputError),
        ({"strategies": {"matmul0": [[1, 2], [1, 1]]}}, InvalidInputError),
        ({"cluster": {"device": "cpu", "memory_gib": 1e-6}}, DoesNotFitError),
    ],
)
def test_refusals_are_those_of_the_local_call(client, change, kind):
    request = {**mlp_request(), **change}
    with pytest.raises(kind) as local:
        make_plan(validate(Request, request))
    with pytest.raises(ShardwrightError) as remote:
        client.plan(request)
    assert (type(remote.value), str(remote.value)) == (type(local.value), str(local.value))


def test_progress_is_reported_while_the_plan_is_made(client, tmp_path):
    def progress(description, fraction):
        if fraction == 0.5:
            (tmp_path / "go").touch()

    assert client.plan(mlp_request(name=f"spin:{tmp_path}/go"), progress=progress).ops == local_plan().ops
    assert (tmp_path / "go").exists()


def test_a_models_folder_is_read_by_the_client(client, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1}))
    sent = []

    def record(method, path, body, **query):
        sent.append(body)
        return httpx.Response(200, content=local_plan().to_json())

    monkeypatch.setattr(client._connection, "call", record)
    client.plan(model={"name": str(tmp_path), "batch": 2}, cluster="cpu:2")
    assert (sent[0]["model"]["name"], sent[0]["model"]["hf_config"]["n_layer"]) == (None, 1)


def test_the_token_comes_from_the_environment(http, monkeypatch):
    monkeypatch.delenv("SHARDWRIGHT_TOKEN", raising=False)
    with pytest.raises(ServiceError, match="SHARDWRIGHT_TOKEN"):
        Client(http.url).plan(mlp_request())
    monkeypatch.setenv("SHARDWRIGHT_TOKEN", "secret\n")
    assert Client(http.url + "/").plan(mlp_request()) == local_plan()


def test_loopback_is_not_reached_through_a_proxy(http, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert Client(http.url, "secret", retry_s=0).plan(mlp_request()) == local_plan()


def test_bad_and_dead_urls_are_explained():
    with pytest.raises(InvalidInputError, match="http://"):
        Client("localhost:8000")
    with pytest.raises(ServiceError, match="Cannot reach") as caught:
        Client(f"http://me:hunter2@127.0.0.1:{free_port()}", retry_s=0).get_plan("any")
    assert "hunter2" not in str(caught.value)


def test_a_call_outlasts_a_restart_of_the_service(tmp_path):
    port, waiting = free_port(), threading.Event()
    client = Client(f"http://127.0.0.1:{port}")
    with ThreadPoolExecutor() as pool:
        with serving(tmp_path, port=port):
            call = pool.submit(client.plan, mlp_request(), progress=lambda *report: waiting.set())
            wait_for(waiting.is_set)
        with serving(tmp_path, port=port) as http:
            finish(http.service, http.service.plans.claim(RELEASE).attempt, local_plan())
            assert call.result() == local_plan()
