"""`fake_jobs`. No server is configured here, unless a test asks for one."""

import asyncio
import threading
from unittest.mock import MagicMock

import psycopg
import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession

from resilience import (
    InvalidInput,
    JobCancelled,
    JobConflict,
    JobContext,
    JobFailed,
    Jobs,
    JobStalled,
    RetryLater,
    SyncJobs,
    Transient,
    configure,
    idempotency_key,
    job,
)
from resilience.api import create_app
from resilience.testing import StartedJob, fake_jobs


class Order(BaseModel):
    id: int


@pytest.fixture
def sync():
    with SyncJobs.connect() as jobs:
        jobs.handle("made-before-the-block")
        yield jobs


def test_it_records_and_validates_as_the_real_client_does(sync):
    @job(priority=2)
    def charge(order: Order) -> int:
        return order.id

    with fake_jobs() as fake:
        for _ in range(2):
            handle = sync.enqueue(charge, {"id": 7}, id="one", delay="1h")
        assert fake.started == [StartedJob("charge", "one", Order(id=7), 3600, 2)]
        with pytest.raises(JobConflict):
            sync.run(charge, Order(id=8), id="one")
        with pytest.raises(InvalidInput):
            sync.run(charge, {"id": "x"})
        assert handle.status().state == "QUEUED"
        assert [status.state for status in fake.drain()] == ["SUCCEEDED"]
        assert (handle.result(), fake.drain()) == (7, [])
        assert [status.id for status in sync.list(state="succeeded")] == ["one"]


def test_drain_retries_at_once_in_the_tests_thread_and_runs_children(sync):
    seen = []

    @job
    async def child(n: int) -> None:
        seen.append(n)

    @job(initial_delay="1h", max_retries=1)
    def parent(context: JobContext) -> None:
        seen.append((threading.get_ident(), idempotency_key("x"), context.last_checkpoint))
        sync.run(child, 1)
        sync.run(parent, delay="1d")
        context.checkpoint(5)
        if len(seen) < 3:
            raise RetryLater("1d") if len(seen) == 1 else Transient

    with fake_jobs() as fake:
        handle = sync.run(parent)
        fake.drain()
        assert handle.status().attempt == 2
    key = seen[0][1]
    assert seen == [(threading.get_ident(), key, at) for at in (None, 5, 5)] + [1]
    assert [each.name for each in fake.started] == ["parent", "child", "parent"]


async def test_async_code_awaits_it_and_jobs_share_its_loop():
    loop, heard = asyncio.get_running_loop(), []

    @job
    def inner(a: int, b: int = 1) -> int:
        return a + b

    @job(on_give_up=lambda error, work: heard.append(work.arguments))
    async def outer(n: int, context: JobContext) -> int:
        assert asyncio.get_running_loop() is loop and context.shared == "shared"
        return 10 // await (await jobs.run(inner, {"a": n})).result()

    with fake_jobs(shared="shared") as fake:
        jobs = Jobs.connect()
        good, bad, unwanted = [await jobs.run("outer", n) for n in (1, -1, 2)]
        await unwanted.cancel()
        await fake.drain()
        assert await good.result() == 5
        with pytest.raises(JobFailed, match="ZeroDivisionError"):
            await bad.result()
        with pytest.raises(JobCancelled):
            await unwanted.result()
        assert await (again := await unwanted.retry()).result() == 3
        assert (await unwanted.status()).retried_as == again.id
        with pytest.raises(JobStalled):
            await (await jobs.run("nobody")).result()
    assert heard == [{"n": -1}]


def test_maps_and_schedules(sync):
    @job
    def invert(n: int) -> float:
        return 1 / n

    with fake_jobs() as fake:
        handle = sync.map(invert, [2, 0], id="map")
        assert [(each.id, each.input) for each in fake.started] == [("map[0]", 2), ("map[1]", 0)]
        assert sync.map(invert, [2, 0], id="map").wait().failed == 1
        assert [each.result for each in handle.results()] == [0.5]
        assert [each.index for each in handle.retry().failures()] == [1]
        sync.schedule("ada", invert, 7, every="1h")
        assert fake.schedules["ada"].input == 7
        assert sync.unschedule("ada") and not fake.schedules


def test_db_is_a_real_transaction_or_the_one_that_is_given(sync, url, rows):
    configure(postgres={"url": url})

    @job
    def write(n: int, db: psycopg.Connection, context: JobContext) -> None:
        db.execute("INSERT INTO t VALUES (%s)", [n])
        if n == context.attempt == 1:
            raise Transient

    for _ in range(2):
        with fake_jobs():
            sync.run(write, 1, id="same").result()
    with psycopg.connect(url) as own, fake_jobs(db=own) as fake:
        sync.enqueue(write, 2, connection=own)
        assert fake.drain()[0].state == "SUCCEEDED"
        own.rollback()
    assert rows() == [1, 1]


def test_waiting_for_a_job_runs_it_in_the_tests_thread(sync):
    @job
    def thread(n: int) -> int:
        return threading.get_ident()

    with fake_jobs():
        assert sync.run(thread, 1).result() == threading.get_ident()
        assert [each.result for each in sync.map(thread, [1]).results()] == [threading.get_ident()]


def test_the_router_needs_no_server_either():
    app = create_app([job(name="greet", http=True)(lambda name: f"hello {name}")])
    with fake_jobs() as fake, TestClient(app, "http://localhost") as http:
        first, second = (http.post("/v1/jobs/greet", json=name).json()["id"] for name in "ab")
        assert [each.input for each in fake.started] == ["a", "b"]
        fake.drain()
        assert http.get(f"/v1/jobs/{first}").json()["result"] == "hello a"
        page = http.get("/v1/jobs?state=succeeded&limit=1").json()
        rest = http.get("/v1/jobs", params={"cursor": page["next_cursor"]}).json()
    assert [each["id"] for each in page["jobs"] + rest["jobs"]] == [second, first]


async def test_enqueue_takes_a_mock_of_a_session():
    with fake_jobs() as fake:
        await Jobs.connect().enqueue("charge", 7, connection=MagicMock(spec=AsyncSession))
    assert [each.name for each in fake.started] == ["charge"]


async def test_a_client_that_was_made_at_import_time_follows_the_settings_of_its_first_use():
    jobs = Jobs.connect()
    for name in ("first", "second"):
        configure(temporal={"address": f"{name}.invalid:1", "task_queue": name})
        async with jobs:
            host = (await jobs.temporal_client()).service_client.config.target_host
            assert (jobs.task_queue, host) == (name, f"{name}.invalid:1")
