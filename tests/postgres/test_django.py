"""What is particular to Django. `tests/promises/test_clients.py` has the rest."""

import asyncio
import sys
import time

import pytest
from asgiref.sync import sync_to_async
from django.db import close_old_connections, connection, transaction

from resilience import SetupError, SyncJobs, Transient, job, resilient
from resilience._internal.sync_bridge import run_blocking
from tests.promises.clients import Client, django_configured, through
from tests.waiting import eventually

on_a_job = through(["django"], on=["job"])
on_both = through(["django"], on=["job", "activity"])
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'django'"
POOL = {"pool": {"min_size": 1, "max_size": 1}}
NAMED = {"application_name": "django"}


def value(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


@on_both
@pytest.mark.parametrize("is_down", [False, True])
async def test_callbacks_run_once_when_the_reply_is_lost(orm, host, proxy, rows, is_down):
    called = []

    async def body(_, db):
        await orm.insert(db)
        transaction.on_commit(lambda: called.append(value("SELECT count(*) FROM t")))
        with transaction.atomic():
            transaction.on_commit(lambda: called.append("rolled back"))
            transaction.set_rollback(True)
        if is_down:
            proxy.refuse()

    await orm.use(proxy.url)
    proxy.drop_next_commit_reply(containing=b"INSERT INTO t")
    await orm.serve(body)
    outcome = await host.start()
    await eventually(lambda: proxy.dropped_commit_replies)
    await asyncio.wait([outcome], timeout=0.5)
    proxy.heal()
    assert (await outcome, rows(), called) == (None, [1], [1])


@on_a_job
async def test_only_the_attempt_that_commits_has_its_callbacks_run(orm, logs):
    began, called = [], []

    async def body(*_):
        began.append(True)
        transaction.on_commit(lambda: 1 / 0)
        transaction.on_commit(lambda: called.append(len(began)))
        if len(began) == 1:
            raise Transient

    assert (await orm.run(body), called) == (None, [2])
    assert [e["error_type"] for e in logs.named("on_commit.failed")] == ["ZeroDivisionError"]


@on_a_job
async def test_code_that_expects_to_be_outermost_runs_unchanged(orm, rows):
    async def body(_, db):
        with transaction.atomic(durable=True):
            await orm.insert(db)
        close_old_connections()
        await orm.insert(db, 2)

    assert (await orm.run(body), rows()) == (None, [1, 2])


@on_a_job
async def test_a_rollback_of_the_whole_is_no_success(orm, rows):
    async def body(_, db):
        await orm.insert(db)
        transaction.set_rollback(True)

    assert ("set_rollback" in (await orm.run(body)).message, rows()) == (True, [])


@on_a_job
@pytest.mark.parametrize(
    "options", [{"CONN_MAX_AGE": None}, {"OPTIONS": POOL}], ids=["age", "pool"]
)
async def test_a_reused_connection_has_djangos_own_settings(orm, host, url, sql, options):
    sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET timezone = 'Asia/Tokyo'")

    async def body(*_):
        zone = value("SHOW timezone")
        return [zone, value("SELECT set_config('timezone', 'CET', false) || pg_backend_pid()")]

    await orm.use(url, **options)
    try:
        first = await orm.run(body, 1)
        assert await (await host.start(2)) == first == ["UTC", first[1]]
    finally:
        connection.close_pool()


@pytest.mark.parametrize("host", ["sync job", "async job", "sync activity"], indirect=True)
@pytest.mark.parametrize("max_age", [0, None])
async def test_work_that_is_not_atomic_keeps_to_the_budget_and_survives_a_restart(
    host, url, sql, max_age, logs
):
    def count():
        time.sleep(0.05)
        return value(f"SELECT count(*) {OTHERS}"), time.sleep(0.05)

    async def body(*_):
        return (await sync_to_async(count)() if host.is_async else count())[0]

    with django_configured():
        client = Client("django", host)
        await client.use(url, {"pool_size": 2}, CONN_MAX_AGE=max_age, OPTIONS=NAMED)
        await host.serve(body, max_retries=0)
        for _ in range(2):
            # A backend that has been closed may be listed for a moment longer.
            assert max(await asyncio.gather(*[await host.start(n) for n in range(12)])) <= 4
            sql(f"SELECT pg_terminate_backend(pid, 5000) {OTHERS}")
        await host.aclose()


@on_a_job
async def test_a_direct_call_is_atomic_and_closes_nothing(orm, rows):
    def work(n: int) -> None:
        run_blocking(orm.insert(None, n))
        value(f"SELECT 1 / {n}")

    def in_a_test():
        with transaction.atomic():
            for decorated in (job(atomic=True)(work), resilient(atomic=True)(work)):
                decorated(1)
                with pytest.raises(Exception, match="division by zero"):
                    decorated(0)
            assert value("SELECT count(*) FROM t") == 2
            transaction.set_rollback(True)
        connection.close()

    await asyncio.to_thread(in_a_test)
    assert rows() == []


@on_a_job
async def test_what_cannot_be_atomic_stops_the_worker(orm, working):
    async def awaited(): ...
    def plain(): ...

    with pytest.raises(SetupError, match="atomic needs a plain `def`"):
        working(job(atomic=True)(awaited))
    with pytest.raises(SetupError, match="'reports', which is not in Django's DATABASES"):
        working(job(atomic="reports")(plain))
    with pytest.raises(SetupError, match="not both"):
        job(atomic=True)(lambda db: None)


async def test_atomic_without_django_says_what_to_set(working):
    with pytest.raises(SetupError, match="set DJANGO_SETTINGS_MODULE"):
        working(job(name="work", atomic=True)(lambda: None))


def test_settings_that_cannot_be_loaded_stop_the_worker(served):
    served.environment["DJANGO_SETTINGS_MODULE"] = "nowhere"
    refused = served.run("worker")
    assert (refused.returncode, "No module named 'nowhere'" in refused.stderr) == (2, True)


@on_a_job
async def test_parents_that_wait_for_children_leave_them_a_connection(
    orm, url, jobs, working, rows
):
    @job(atomic=True)
    def child(n: int) -> None:
        run_blocking(orm.insert(None, n))

    @job(max_retries=0)
    def parent(n: int) -> None:
        value("SELECT 1")
        with SyncJobs.connect() as blocking:
            blocking.run(child, n).result()

    await orm.use(url, {"pool_size": 1})
    async with working(parent, child):
        await asyncio.gather(*[(await jobs.run(parent, n)).result(30) for n in range(2)])
    assert rows() == [0, 1]


def test_the_test_database_has_our_schema_and_each_test_finds_it_empty(served):
    served.copy_application("django")
    served.write(
        "test_shop.py",
        """
        import pytest
        from django.db import connection
        from resilience import SyncJobs, job

        @job
        def charge(): ...

        @pytest.mark.parametrize("round", range(2))
        @pytest.mark.django_db(transaction=True)
        def test_it(round):
            with connection.cursor() as cursor:
                cursor.execute("SELECT count(*) FROM resilience.jobs")
                assert cursor.fetchall() == [(0,)]
            SyncJobs.connect().enqueue(charge, connection=connection)
        """,
    )
    del served.environment["RESILIENCE_POSTGRES__URL"]
    result = served.run("-m", "pytest", "--ds=mysite.settings", command=[sys.executable])
    assert "2 passed" in result.stdout, result.stdout


def test_a_test_starts_no_job_on_the_local_worker_which_keeps_our_database(served, sql):
    served.copy_application("django")
    del served.environment["RESILIENCE_TEMPORAL__ADDRESS"]
    served.environment["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
    served.write(
        "activities.py",
        """
        from resilience import job

        @job(atomic=True)
        def charge(n: int): ...
        """,
    )
    served.write(
        "test_shop.py",
        """
        import pytest
        from activities import charge
        from resilience import SetupError, SyncJobs

        @pytest.mark.parametrize("call, input", [("run", 1), ("enqueue", 1), ("map", [1])])
        def test_it(call, input):
            with pytest.raises(SetupError, match="fake_jobs"):
                getattr(SyncJobs.connect(), call)(charge, input)

        @pytest.mark.parametrize("call, rest", [("cancel", ()), ("resume", ["b"]), ("unschedule", ())])
        def test_changing(call, rest):
            with pytest.raises(SetupError, match="fake_jobs"):
                getattr(SyncJobs.connect(), call)("real", *rest)
        """,
    )
    served.worker("--local-temporal")
    assert served.run("run", "charge", "7", "--wait").returncode == 0
    assert sql("SELECT count(*) FROM resilience.receipts") == [(1,)]
    result = served.run("-m", "pytest", command=[sys.executable])
    assert "6 passed" in result.stdout, result.stdout


def test_enqueue_on_another_kind_of_database_says_so(served):
    result = served.python("""
        from django.conf import settings
        from django.db import connection
        from resilience import SyncJobs

        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3"}})
        SyncJobs.connect().enqueue("charge", connection=connection)
    """)
    assert "enqueue needs PostgreSQL" in result.stderr
