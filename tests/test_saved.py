"""What earlier releases saved still opens. The files in `saved/` are never written again."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import shardwright
from api.messages import Worker
from api.service import Service
from tests.api.harness import settings_in

SAVED = Path(__file__).with_name("saved")


@pytest.mark.parametrize("path", sorted(SAVED.glob("graph-*.json")), ids=lambda path: path.name)
def test_a_saved_graph_is_planned(path):
    assert shardwright.verify(shardwright.plan(graph=json.loads(path.read_text()), cluster="cpu:2")).ok


@pytest.mark.parametrize("path", sorted(SAVED.glob("plan-*.json")), ids=lambda path: path.name)
def test_a_saved_plan_keeps_its_id_and_runs(path):
    plan = shardwright.load_plan(path)
    assert plan.id == json.loads(path.read_text())["id"]
    assert shardwright.verify(plan).ok


@pytest.mark.parametrize("path", sorted(SAVED.glob("database-*.sql")), ids=lambda path: path.name)
def test_a_saved_database_gives_its_plan_and_its_waiting_run(path, tmp_path):
    with closing(sqlite3.connect(tmp_path / "service.db")) as connection:
        connection.executescript(path.read_text())
    service = Service(settings_in(tmp_path))
    worker = Worker(id="a" * 32, name="worker", kind="cpu", device="cpu", device_count=1, memory_bytes=2**30)
    with closing(service.database):
        lease = service.runs.lease(worker)
        assert lease.run.steps == 2
        assert shardwright.verify(service.plans.load(lease.plan_id)).ok
