"""A real server in a thread of the test process, and a plan to put into stores."""

import sys
import threading
import uuid
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from api.admission import RELEASE
from api.server import Server
from api.settings import Settings
from api.solving.child import summarize
from benchmarks.service_processes import mlp_request, wait_for
from planner.planning import make_plan
from planner.request import Request

SCRIPTED_SOLVER = (sys.executable, "-P", str(Path(__file__).with_name("scripted_solver.py")))


def settings_in(folder, **overrides):
    defaults = {"port": 0, "token": None, "solvers": 0, "database_url": f"sqlite:///{folder}/service.db"}
    return Settings(**{**defaults, **overrides})


@contextmanager
def serving(folder, **overrides):
    """An HTTP client, which also holds the server's `service` and `url`."""
    server = Server(settings_in(folder, **overrides), SCRIPTED_SOLVER)
    thread = threading.Thread(target=server.run, args=[[server.listener]])
    thread.start()
    try:
        wait_for(lambda: server.started)
        with httpx.Client(base_url=server.url, timeout=120) as http:
            http.service, http.url = server.service, server.url
            yield http
    finally:
        server.should_exit = True
        thread.join()


@cache
def local_plan(width=32, cluster="cpu:2"):
    return make_plan(Request.model_validate(mlp_request(width, cluster=cluster)))


def finish(service, attempt, plan, reusable=True):
    compressed = zlib.compress(plan.model_dump_json(exclude={"measurements"}).encode())
    service.plans.finish(attempt, summarize(plan), compressed, reusable=reusable)


def store_plan(service, plan=None):
    """Does a solver's part, and returns the plan's id."""
    plan = plan or local_plan()
    service.jobs.submit("plan", b"{}", uuid.uuid4().hex, release=RELEASE)
    finish(service, service.plans.claim(RELEASE).attempt, plan)
    return plan.id


def problem(response, status):
    """The detail of a response that must be a problem document."""
    assert response.status_code == status, response.text[:500]
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json()["status"] == status
    return response.json()["detail"]
