"""What release 0.1.0 has stored, and has in flight, is finished once by this code."""

import sys
from collections import Counter

import pytest

from chaos.release import unpack_release
from resilience.devserver.programs import _from_conda_forge
from resilience.testing import LocalStack
from tests.production.application import succeeds, tool
from tests.project import Project
from tests.waiting import until

APPLICATION = """
    import asyncio, os, pathlib
    from datetime import date, timedelta
    from decimal import Decimal

    from pydantic import BaseModel
    from temporalio import activity, workflow

    from resilience import JobContext, Transient, bookmark, job, resilient, schedule

    class Order(BaseModel):
        id: str
        price: Decimal = Decimal("1.50")
        due: date = date(2027, 1, 2)
        note: str | None = None

    async def effect(db, id):
        await db.execute("INSERT INTO effects VALUES (%s, %s)", [id, os.environ["RELEASE"]])

    async def held(name):
        pathlib.Path(f"began-{name}").touch()
        while not os.path.exists("go"):
            await asyncio.sleep(0.05)

    @job
    async def charge(order: Order, db) -> str:
        await effect(db, order.id)
        return os.environ["RELEASE"]

    @job
    async def slow(order: Order, db) -> None:
        await effect(db, order.id)
        await held(order.id)

    @job(max_retries=1000, initial_delay="300ms", strategy="constant")
    async def flaky(order: Order, db) -> None:
        pathlib.Path(f"began-{order.id}").touch()
        if not os.path.exists("go"):
            raise Transient
        await effect(db, order.id)

    @job
    async def doomed(order: Order, db) -> None:
        if not os.path.exists("go"):
            raise ValueError("not yet")
        await effect(db, order.id)

    @job
    async def step(order: Order, db, context: JobContext) -> None:
        await effect(db, f"{order.id}/{context.parameters['part']}")
        if context.parameters["part"] == 2:
            await held(order.id)

    @job
    async def item(order: Order, db) -> None:
        await effect(db, order.id)
        if order.id.endswith("7"):
            await held("map")

    @job(exclusive="price:{price}")
    async def alone(order: Order, db) -> None:
        [turn] = await (await db.execute("SELECT count(*) FROM turns")).fetchone()
        await effect(db, order.id)
        await db.execute("INSERT INTO turns SELECT %s FROM pg_sleep(0.03)", [turn])

    @schedule(every="1s")
    @job
    async def tick(db, context: JobContext) -> None:
        await effect(db, f"tick/{context.scheduled_at}")

    @activity.defn
    @resilient
    async def double(order: Order) -> Order:
        return order.model_copy(update={"price": 2 * order.price})

    @workflow.defn(sandboxed=False)
    class Approve:
        @workflow.run
        async def run(self, order: Order) -> Order:
            options = {"start_to_close_timeout": timedelta(seconds=5)}
            order = await workflow.execute_activity(double, order, **options)
            order.id += await bookmark("approval", str)
            return await workflow.execute_activity(double, order, **options)
"""
SETTINGS = """
    [worker]
    modules = ["shop"]
    shutdown_grace = 1
    [units.unit]
    steps = [{ job = "step", parameters = { part = 1 } }, { job = "step", parameters = { part = 2 } }]
"""
PRELUDE = """
import contextlib, os
from resilience import Database, JobFailed, SyncJobs
from shop import *
jobs, db, queue = SyncJobs.connect(), Database(), os.environ["RESILIENCE_TEMPORAL__TASK_QUEUE"]
def run(job, id, start=jobs.run):
    return start(job, Order(id=id), id=f"{queue}-{id}")
def result(id, job=None):
    return jobs.handle(f"{queue}-{id}", job).result(timeout=90)
def once(connection) -> str:
    connection.execute("INSERT INTO effects VALUES ('once', %s)", [os.environ["RELEASE"]])
    return os.environ["RELEASE"]
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """A Python that has the release. It is the oldest that the release ran on."""
    source = unpack_release(tmp_path_factory.mktemp("release"))
    venv = tmp_path_factory.mktemp("venv")
    tool("uv", "venv", "--python", _from_conda_forge("python=3.11") / "python", venv)
    tool("uv", "pip", "install", "--compile-bytecode", "--python", venv, source)
    return venv / "bin/python"


class Release(Project):
    def __init__(self, name, served, python):
        super().__init__(served.folder)
        self.environment = served.environment | {"RELEASE": name}
        self._started, self._python = served._started, python

    def do(self, code):
        code = PRELUDE + code.replace("\n        ", "\n")
        return succeeds(self.run("-c", code, command=[self._python]))

    def start(self, *arguments):
        return super().start(*arguments, command=[self._python, "-m", "resilience"])


@pytest.fixture
def releases(served, released, sql):
    served.write("shop.py", APPLICATION)
    served.write("settings.toml", SETTINGS)
    sql("CREATE TABLE effects (id text, release text); CREATE TABLE turns (n int)")
    old, new = Release("old", served, released), Release("new", served, sys.executable)
    where = "import resilience; print(resilience.__file__)"
    venv = str(released.parent.parent)
    assert [venv in release.do(where) for release in (old, new)] == [True, False]
    return old, new


def effects(sql):
    counts = Counter(id for (id,) in sql("SELECT id FROM effects"))
    assert [id for id, count in counts.items() if count > 1] == []
    return {id for id in counts if not id.startswith("tick/")}


def test_what_the_release_left_in_flight_is_finished_once(releases, sql):
    old, new = releases
    worker = old.worker()
    old.do("""
        db.once("key", once)
        run(charge, "done", jobs.enqueue).result()
        with contextlib.suppress(JobFailed):
            run(doomed, "failed").result()
        run(slow, "running"), run(flaky, "retrying"), run("unit", "unit"), run(Approve, "waiting")
        jobs.map(item, [Order(id=f"item{n}") for n in range(20)], id=f"{queue}-map")
        while not jobs.status(f"{queue}-waiting").bookmarks: pass
    """)
    began = [old.folder / f"began-{name}" for name in ("running", "retrying", "unit", "map")]
    until(lambda: all(path.exists() for path in began), 60)
    until(lambda: sql("SELECT FROM effects WHERE id LIKE 'tick/%' AND release = 'old'"))
    worker.kill()
    old.do('run(charge, "outbox", jobs.enqueue)')

    new.write("go", "")
    worker = new.worker()
    assert worker.events("schedules.synced")[0]["unchanged"] == 1
    printed = new.do("""
        jobs.resume(f"{queue}-waiting", "approval", "!")
        jobs.retry(f"{queue}-failed").result()
        for id in ("running", "retrying", "unit", "map"): result(id)
        approved = result("waiting", Approve)
        print(db.once("key", once), result("done"), result("outbox"), approved.id, approved.price)
    """)
    assert printed.split() == ["old", "old", "new", "waiting!", "6.00"]
    until(lambda: sql("SELECT FROM effects WHERE id LIKE 'tick/%' AND release = 'new'"), 60)
    jobs = {"once", "done", "failed", "running", "retrying", "outbox", "unit/1", "unit/2"}
    assert effects(sql) == jobs | {f"item{n}" for n in range(20)}


@pytest.mark.parametrize("order", ["old first", "new first"])
def test_each_release_finds_the_others_receipts(releases, sql, order):
    """A new Temporal stands for one whose retention has passed."""
    first, second = releases if order == "old first" else releases[::-1]
    results = []
    for release in (first, second):
        with LocalStack() as forgetful:
            release.environment["RESILIENCE_TEMPORAL__ADDRESS"] = forgetful.temporal.address
            worker = release.worker()
            results.append(release.do('print(run(charge, "7").result())').strip())
            worker.kill()
    assert (results, effects(sql)) == ([order.split()[0]] * 2, {"7"})


def test_old_and_new_workers_share_a_queue(releases, sql):
    old, new = releases
    old.write("go", "")
    workers = [old.worker(), new.worker()]
    load = """
        name = os.environ["RELEASE"]
        handles = [
            run(job, f"{name}-{kind}{n}", start)
            for n in range(10)
            for kind, job, start in [
                ("run", charge, jobs.run), ("row", charge, jobs.enqueue), ("alone", alone, jobs.run)
            ]
        ]
        handles += [run("unit", f"{name}-unit"), run(Approve, f"{name}-approve")]
        handles[-1].resume("approval", "!")
        assert jobs.map(item, [Order(id=f"{name}-item{n}") for n in range(40)]).wait().succeeded == 40
        for handle in handles: handle.result(timeout=90)
    """
    for release in releases:
        release.do(load)
    until(lambda: sql("SELECT DISTINCT state FROM resilience.jobs") == [("SUCCEEDED",)], 60)
    assert len(effects(sql)) == 2 * (30 + 2 + 40)
    assert sql("SELECT n FROM turns ORDER BY n") == [(n,) for n in range(20)]
    assert sql("SELECT DISTINCT release FROM effects ORDER BY 1") == [("new",), ("old",)]
    for worker in workers:
        assert not worker.events("outbox.delayed") + worker.events("retry.gave_up")
