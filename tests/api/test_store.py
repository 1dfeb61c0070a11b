"""The stores, on both databases."""

import io
import sqlite3
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import func, select, text, update

from api.admission import RELEASE
from api.messages import JobProgress, RunReport, RunRequest, Setback, Worker
from api.problems import Problem
from api.service import Service
from api.store import tables
from api.store.database import Database
from api.store.jobs import Attempt, LeaseLostError, QueueFullError
from api.store.retention import DAY_S, delete_expired
from api.store.tensors import CHUNK_BYTES
from planner.errors import InvalidInputError, ShardwrightError
from tests.api.harness import finish, local_plan, settings_in, store_plan


@pytest.fixture(params=["sqlite", "postgresql"])
def service(request, tmp_path):
    url = {"database_url": request.getfixturevalue("postgres_url")} if request.param == "postgresql" else {}
    service = Service(settings_in(tmp_path, max_attempts=2, max_queued_jobs=20, **url))
    yield service
    service.database.close()


def age(service, column, seconds):
    service.database.write(update(column.table).values({column: column - seconds}))


def rows(service, table):
    return service.database.read(select(func.count()).select_from(table))[0][0]


def submit(service, key="key"):
    return service.jobs.submit("plan", b"payload", key, release=RELEASE)


def announce(service, gpus=0):
    kind = "cuda" if gpus else "cpu"
    worker = Worker(id=uuid.uuid4().hex, name="box", kind=kind, device=kind, device_count=gpus or 1, memory_bytes=1)
    service.runs.announce(worker)
    return worker


def lease(service, worker):
    taken = service.runs.lease(worker)
    return taken and Attempt(taken.job_id, taken.attempt)


def save_tensors(service, file_id, elements=4):
    data = safetensors.numpy.save({"w": np.arange(elements, dtype=np.float32)})
    with tempfile.TemporaryFile() as file:
        file.write(data)
        service.tensors.save(file_id, file, len(data))
    return data


def report(outputs="0" * 32):
    figures = {"steps": 1, "losses": [1.0], "step_time_s": 0.5, "peak_memory_bytes": 7, "verification": None}
    predicted = {"predicted_step_time_s": 0.4, "predicted_peak_memory_bytes": 6}
    return RunReport(**figures, device="cpu", backend="gloo", **predicted, outputs=outputs)


def test_migrations_give_the_declared_tables_and_can_run_again(service):
    plan_id = store_plan(service)
    service.database.migrate()
    with service.database.transaction() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []
    assert service.plans.load(plan_id) == local_plan()


def test_a_newer_releases_database_is_refused(service):
    service.database.write(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(ShardwrightError, match="newer release"):
        service.database.migrate()


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:", "mysql://user:hunter2@localhost/db", "hunter2"])
def test_unusable_database_urls_are_refused_without_their_password(url):
    with pytest.raises(InvalidInputError, match="SHARDWRIGHT_DATABASE_URL") as caught:
        Database(url)
    assert "hunter2" not in str(caught.value)


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "service.db").write_text("my notes\n" * 100)
    with pytest.raises(ShardwrightError, match="not a database"):
        Service(settings_in(tmp_path))
    assert (tmp_path / "service.db").read_text() == "my notes\n" * 100


def test_a_new_sqlite_file_that_another_replica_is_opening_is_waited_for(tmp_path):
    other = sqlite3.connect(tmp_path / "new.db", check_same_thread=False)
    other.execute("BEGIN IMMEDIATE")
    threading.Timer(0.2, other.close).start()
    database = Database(f"sqlite:///{tmp_path}/new.db")
    assert database.read(text("PRAGMA journal_mode")) == [("wal",)]
    database.close()


def test_an_sqlite_without_returning_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(ShardwrightError, match=r"3\.35 or later"):
        Database(f"sqlite:///{tmp_path}/new.db")


def test_a_plan_with_a_null_character_in_its_name_can_be_run(service):
    plan = local_plan()
    plan_id = store_plan(service, plan.model_copy(update={"graph": plan.graph.model_copy(update={"name": "a\0b"})}))
    service.runs.submit(plan_id, RunRequest(), None)
    assert service.database.read(select(tables.jobs.c.device_count).where(tables.jobs.c.kind == "run")) == [(2,)]


def test_racing_replicas_share_one_job_and_claim_each_once(service):
    other = Service(service.settings)
    with ThreadPoolExecutor(8) as pool:
        jobs = list(pool.map(lambda n: submit([service, other][n % 2], f"key{n // 4}"), range(40)))
        claims = list(pool.map(lambda n: [service, other][n % 2].plans.claim(RELEASE), range(40)))
    other.database.close()
    assert len({job.id for job in jobs}) == 10
    assert sorted(claim.attempt.job_id for claim in claims if claim) == sorted({job.id for job in jobs})


def test_a_full_queue_still_lets_callers_join_its_jobs(service):
    first, *_ = (submit(service, str(number)) for number in range(20))
    with pytest.raises(QueueFullError):
        submit(service, "one more")
    assert submit(service, "0").id == first.id
    assert rows(service, tables.jobs) == 20


def test_a_lapsed_holder_is_fenced_off(service):
    job, stale = submit(service), service.plans.claim(RELEASE)
    service.jobs.recover("plan")
    assert service.plans.claim(RELEASE) is None
    age(service, tables.jobs.c.lease_expires_at, 60)
    service.jobs.recover("plan")
    fresh = service.plans.claim(RELEASE)
    assert (fresh.attempt.number, fresh.payload) == (2, b"payload")
    for write in (
        lambda: service.jobs.heartbeat(stale.attempt, JobProgress()),
        lambda: service.jobs.fail(stale.attempt, Problem.of(422, "late")),
        lambda: finish(service, stale.attempt, local_plan()),
    ):
        with pytest.raises(LeaseLostError):
            write()
    finish(service, fresh.attempt, local_plan())
    assert service.jobs.cancel(job.id).state == "succeeded"
    assert rows(service, tables.payloads) == 0


def test_crashes_are_limited_and_shutdowns_are_not_counted(service):
    job = submit(service)
    for _ in range(3):
        service.jobs.give_back(service.plans.claim(RELEASE).attempt)
    for state in ("queued", "failed"):
        service.jobs.crashed(service.plans.claim(RELEASE).attempt, "it burned")
        assert service.jobs.get(job.id).state == state
    assert "it burned" in service.jobs.get(job.id).error.detail
    assert submit(service).id != job.id


def test_a_cancelled_job_takes_no_result(service):
    job, claim = submit(service), service.plans.claim(RELEASE)
    service.jobs.cancel(job.id)
    with pytest.raises(LeaseLostError):
        finish(service, claim.attempt, local_plan())
    assert (service.jobs.get(job.id).state, rows(service, tables.plans)) == ("cancelled", 0)


def test_another_release_takes_a_job_only_late_and_its_answer_is_not_reused(service):
    job = submit(service)
    assert service.plans.claim("another") is None
    age(service, tables.jobs.c.created_at, 60)
    finish(service, service.plans.claim("another").attempt, local_plan(), reusable=False)
    assert service.jobs.get(job.id).state == "succeeded"
    assert service.jobs.find("key") is None


def test_requests_that_share_a_plan_id_keep_their_own_reports(service):
    plan_id, job = store_plan(service), submit(service)
    finish(service, service.plans.claim(RELEASE).attempt, local_plan().model_copy(update={"warnings": ("mine",)}))
    assert service.plans.load(plan_id, service.jobs.get(job.id).result.variant).warnings == ("mine",)
    assert service.plans.load(plan_id) == local_plan()
    assert len(service.plans.page(10)) == 1


def test_a_run_waits_for_the_worker_that_has_not_declined_it(service):
    job = service.runs.submit(store_plan(service), RunRequest(), None)
    small, large = announce(service), announce(service)
    service.runs.set_back(lease(service, small), Setback(kind="declined", detail="too small\0"))
    service.runs.fail_hopeless()
    assert lease(service, small) is None
    service.runs.finish(lease(service, large), report())
    assert service.jobs.get(job.id).result.outputs_url == f"/v1/tensors/{'0' * 32}"
    assert [measured.step_time_s for measured in service.plans.load(job.plan_id).measurements] == [0.5]


def test_ranks_share_a_device_only_if_no_worker_with_more_gpus_takes_the_run(service):
    service.runs.submit(store_plan(service), RunRequest(), None)
    cpu, one, two, eight = (announce(service, gpus) for gpus in (0, 1, 2, 8))
    for taker, waiting in ((two, [cpu, one]), (eight, [cpu, one]), (one, [cpu]), (cpu, [])):
        assert not any(lease(service, worker) for worker in waiting)
        service.runs.set_back(lease(service, taker), Setback(kind="declined", detail="too small"))


def test_a_run_that_all_decline_fails_with_their_reasons_and_spares_the_next(service):
    plan_id = store_plan(service)
    job, workers = service.runs.submit(plan_id, RunRequest(), None), [announce(service), announce(service)]
    for worker, reason in zip(workers, ["one GPU", "two GPUs"], strict=True):
        service.runs.set_back(lease(service, worker), Setback(kind="declined", detail=reason))
    following = service.runs.submit(plan_id, RunRequest(), None)
    service.runs.fail_hopeless()
    assert "one GPU\ntwo GPUs" in service.jobs.get(job.id).error.detail
    assert service.jobs.get(following.id).state == "queued"


def test_a_run_waits_for_busy_workers_but_not_for_ever_for_absent_ones(service):
    job = service.runs.submit(store_plan(service), RunRequest(), None)
    service.runs.fail_hopeless()
    announce(service)
    age(service, tables.jobs.c.awaited_since, 1000)
    service.runs.fail_hopeless()
    assert service.jobs.get(job.id).state == "queued"
    age(service, tables.workers.c.seen_at, 1000)
    service.runs.fail_hopeless()
    assert "No worker came" in service.jobs.get(job.id).error.detail


def test_tensors_come_back_whole_across_chunks_and_an_interrupted_upload(service):
    data = save_tensors(service, "file", CHUNK_BYTES // 4 + 5)
    service.database.write(update(tables.tensor_files).values(complete=False))
    service.database.write(tables.tensor_chunks.delete().where(tables.tensor_chunks.c.position == 1))
    assert service.tensors.touch("file") is None
    save_tensors(service, "file", CHUNK_BYTES // 4 + 5)
    assert b"".join(service.tensors.chunks("file", service.tensors.touch("file"))) == data
    with pytest.raises(InvalidInputError, match="not a safetensors file"):
        service.tensors.save("pickle", io.BytesIO(b"PK\3\4" * 10), 40)


def test_retention_deletes_only_what_is_old_and_unused(service):
    unused, read, running = (store_plan(service, local_plan(width)) for width in (32, 40, 48))
    save_tensors(service, "a" * 32)
    save_tensors(service, "b" * 32)
    service.runs.submit(running, RunRequest(tensors="a" * 32), None)
    for column in (tables.plans.c.used_at, tables.jobs.c.finished_at, tables.tensor_files.c.used_at):
        age(service, column, 3 * DAY_S)
    delete_expired(service.database, service.plans, None)
    assert (rows(service, tables.plans), rows(service, tables.tensor_files)) == (3, 2)
    service.plans.document(read)
    delete_expired(service.database, service.plans, 2)
    assert {plan.id for _, plan in service.plans.page(10)} == {read, running}
    assert service.plans.document(unused) is None
    assert [rows(service, table) for table in (tables.documents, tables.jobs, tables.tensor_chunks)] == [2, 3, 1]
    assert service.tensors.touch("a" * 32)
