"""Each limit, against the real command under caps on its memory and CPU time."""

import gzip
import json
import sys

import psutil
import pytest

from api.admission import MAX_CONFIG_BYTES
from api.documents import MAX_NESTING, MAX_VALUES
from api.settings import GIB, MIB
from benchmarks.service_processes import Replica, mlp_request, wait_for
from planner.graph.schema import MAX_OPS
from tests.api.harness import problem

JSON = {"Content-Type": "application/json"}
GZIP = {**JSON, "Content-Encoding": "gzip"}
JSON_CALLS = ["/v1/plans", "/v1/leases"]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps a running process")


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    with Replica(tmp_path_factory.mktemp("service"), solvers=0, max_queued_jobs=2, max_tensors_gib=1 / 128) as replica:
        wait_for(replica.is_ready)
        server = psutil.Process(replica.process.pid)
        server.rlimit(psutil.RLIMIT_DATA, (server.memory_info().data + GIB,) * 2)
        server.rlimit(psutil.RLIMIT_CPU, (60, 60))
        yield replica


@pytest.fixture
def http(replica):
    yield replica.http
    assert replica.is_ready()


def with_graph(**fields):
    request = mlp_request()
    return {**request, "graph": {**request["graph"], **fields}}


@pytest.mark.parametrize("path", JSON_CALLS)
def test_body_size(http, path):
    chunks = (b" " * MIB for _ in range(65))
    assert "64 MiB" in problem(http.post(path, content=chunks, headers=JSON), 413)
    assert "64 MiB" in problem(http.post(path, content=gzip.compress(b" " * 65 * MIB, 1), headers=GZIP), 413)


def test_tensor_size(http):
    assert "8 MiB" in problem(http.post("/v1/tensors", content=bytes(9 * MIB)), 413)
    assert "header" in problem(http.post("/v1/tensors", content=b"\xff" * 100), 422)
    assert "safetensors" in problem(http.post("/v1/tensors", content=b""), 422)


@pytest.mark.parametrize("path", JSON_CALLS)
@pytest.mark.parametrize("depth", [MAX_NESTING + 1, 1_000_000])
def test_nesting(http, path, depth):
    assert "nested deeper" in problem(http.post(path, content=b"[" * depth + b"]" * depth, headers=JSON), 422)


def test_value_count(http):
    body = b"[" + b"[]," * (5 * MAX_VALUES) + b"0]"
    assert "JSON values" in problem(http.post("/v1/plans", content=body, headers=JSON), 422)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: with_graph(ops=[{"name": "a", "op": "relu"}] * (MAX_OPS + 1)), "at most 200000"),
        (lambda: with_graph(ops=[{}] * MAX_OPS), "graph.ops[0].name"),
        (lambda: with_graph(outputs=[0] * (MAX_VALUES // 2)), "250,000 items"),
        (lambda: with_graph(ops=[{"name": "a", "op": "relu", "inputs": [0] * 4000}] * 900), "graph.ops"),
        (lambda: with_graph(inputs=[{"name": "x", "shape": [1] * 13}]), "at most 12"),
        (lambda: {**mlp_request(), "cluster": "h100-sxm:1048576x8"}, "1,048,576 devices"),
        (lambda: {"model": {"hf_config": {"a": "a" * MAX_CONFIG_BYTES}, "batch": 1}, "cluster": "cpu"}, "4 MiB"),
    ],
    ids=["ops", "bad ops", "bad outputs", "bad op inputs", "rank", "devices", "config"],
)
def test_request_sizes(http, build, words):
    assert words in problem(http.post("/v1/plans?wait=0", json=build()), 422)


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe\xfd", b'{"mode": "\\ud800"}', b"1" * 100_000, b"null"], ids=len)
def test_broken_json(http, body):
    assert problem(http.post("/v1/plans", content=body, headers=JSON), 422)


@pytest.mark.parametrize("body", [b"plain", gzip.compress(b"{}")[:-4], gzip.compress(b"{}") * 2], ids=len)
def test_broken_gzip(http, body):
    assert "gzip" in problem(http.post("/v1/plans", content=body, headers=GZIP), 400)


def test_queue_length(http):
    bodies = [gzip.compress(json.dumps(mlp_request(width)).encode()) for width in (8, 16, 24, 8)]
    answers = [http.post("/v1/plans?wait=0", content=body, headers=GZIP) for body in bodies]
    assert [answer.status_code for answer in answers] == [202, 202, 429, 202]
    assert answers[2].headers["retry-after"]
