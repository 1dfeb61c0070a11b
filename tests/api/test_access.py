import pytest
from starlette.testclient import TestClient

from api.app import create_app
from api.service import Service
from api.settings import read_settings
from benchmarks.service_processes import mlp_request
from planner.errors import InvalidInputError
from tests.api.harness import problem, settings_in


def client(folder, **settings):
    """It calls the application directly, so nothing listens on the address in the settings."""
    return TestClient(create_app(Service(settings_in(folder, **settings))), base_url="http://localhost:8000")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "planner.example", ""])
@pytest.mark.parametrize("token", ["", " "])
def test_other_addresses_need_a_token(host, token, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_TOKEN", token)
    with pytest.raises(InvalidInputError, match="token"):
        read_settings(host=host)


def test_settings_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_ALLOWED_HOSTS", "A.example, b.example")
    monkeypatch.setenv("SHARDWRIGHT_TOKEN", "hunter2\r\n")
    settings = read_settings(host=None)
    assert (settings.host, settings.allowed_hosts) == ("127.0.0.1", ("a.example", "b.example"))
    assert settings.token.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(settings)


def test_loopback_answers_only_to_its_own_names(tmp_path):
    http = client(tmp_path, allowed_hosts="planner.example")
    for host in ("localhost", "127.0.0.1:9", "[::1]:8000", "Planner.example:443"):
        assert http.get("/v1/plans", headers={"Host": host}).status_code == 200
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example", "[", "192.0.2.1"):
        assert "SHARDWRIGHT_ALLOWED_HOSTS" in problem(http.get("/healthz", headers={"Host": host}), 400)


def test_other_addresses_answer_to_any_name_until_names_are_listed(tmp_path):
    hosts = ("planner.example", "192.0.2.1", "other.example")
    for allowed, statuses in (("", [200, 200, 200]), ("planner.example", [200, 200, 400])):
        http = client(tmp_path, host="0.0.0.0", token="secret", allowed_hosts=allowed)
        assert [http.get("/healthz", headers={"Host": host}).status_code for host in hosts] == statuses


def test_pages_of_other_sites_cannot_post(tmp_path):
    http = client(tmp_path)
    for origin in ("https://other.example", "http://localhost:3000", "null"):
        problem(http.post("/v1/jobs/any/cancel", headers={"Origin": origin}), 403)
    problem(http.post("/v1/plans", content=b"{}", headers={"Content-Type": "text/plain"}), 415)
    own = http.post("/v1/plans?wait=0", json=mlp_request(), headers={"Origin": "http://localhost:8000"})
    assert own.status_code == 202


def test_every_call_but_the_probes_needs_the_token(tmp_path):
    http = client(tmp_path, token="secret")
    for path, operations in http.get("/openapi.json").json()["paths"].items():
        for method in operations:
            assert (http.request(method, path).status_code == 401) == (path not in ("/healthz", "/readyz"))
    for wrong in (b"Bearer secre", b"Bearer", b"secret", b"Basic secret", b"Bearer s\xe9cret"):
        problem(http.get("/v1/plans", headers={"Authorization": wrong}), 401)
    assert http.get("/v1/plans", headers={"Authorization": "bearer secret"}).status_code == 200
    assert http.get("/v1/plans", headers={"Accept": "text/html"}).headers["www-authenticate"].startswith("Basic")
    assert http.get("/v1/plans", auth=("anyone", "secret")).status_code == 200


def test_a_model_name_is_refused_unread(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    http = client(tmp_path)
    response = http.post("/v1/plans", json={"model": {"name": str(tmp_path), "batch": 1}, "cluster": "cpu:1"})
    assert "hf_config" in problem(response, 422)
    assert http.app.state.service.jobs.counts() == {}
