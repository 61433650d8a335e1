"""What holds for psycopg in a job holds through each database client, and in an activity."""

import asyncio
import threading
from contextlib import nullcontext, suppress

import pytest

from resilience import AsyncDatabase, SyncJobs, Transient, resilient
from resilience._internal.sync_bridge import maybe_await, run_blocking
from tests.postgres.twins import entered
from tests.promises.clients import ANNOTATIONS, through
from tests.promises.hosts import ACTIVITIES, CANCELLED, DURABLE, JOBS
from tests.waiting import eventually

LOCKED = ["job", "step", "map item", "batched job"]
END_SESSION = "SELECT pg_terminate_backend(pg_backend_pid())"
LOCKS = "SELECT FROM pg_locks WHERE locktype = 'advisory'"
OTHERS = "datname = current_database() AND pid <> pg_backend_pid()"


@through(hosts=8)
async def test_work_commits_once_when_the_reply_is_lost(orm, proxy, rows):
    async def body(_, db):
        await orm.insert(db)
        return "it's \\ 100% done; é"

    await orm.use(proxy.url)
    proxy.drop_next_commit_reply(containing=b"INSERT INTO t")
    assert await orm.run(body) == "it's \\ 100% done; é"
    assert (rows(), proxy.dropped_commit_replies) == ([1], 1)


@through(hosts=3)
async def test_a_lost_connection_is_retried_and_a_bug_is_not(orm, host, rows, logs):
    began = []

    async def body(n, db):
        began.append(await orm.insert(db, n))
        if len(began) == 1:
            await orm.value(db, END_SESSION)
        await orm.value(db, f"SELECT 1 / {n}")

    assert await orm.run(body, 1) is None
    assert "division by zero" in (await (await host.start(0))).message
    assert (rows(), len(began), len(logs.named("retry.scheduled"))) == ([1], 3, 1)


@through(on=DURABLE, hosts=1)
async def test_work_that_swallows_a_lost_connection_is_tried_again(orm, host, rows):
    began = []

    async def body(_, db):
        began.append(await orm.insert(db))
        with suppress(Exception):
            async with entered(orm.savepoint(db), host.is_async):
                await orm.value(db, END_SESSION if len(began) == 1 else "SELECT 1")
        await orm.insert(db, 2)

    assert (await orm.run(body), rows(), len(began)) == (None, [1, 2], 2)


@through(hosts=1)
async def test_work_that_swallows_a_failed_statement_commits_nothing(orm, rows):
    async def body(_, db):
        await orm.insert(db)
        with suppress(Exception):
            await orm.value(db, "SELECT 1 / 0")

    assert ("aborted" in (await orm.run(body)).message, rows()) == (True, [])


@through(hosts=1)
async def test_a_commit_sent_as_text_is_refused(orm, rows):
    async def body(_, db):
        await orm.insert(db)
        await orm.value(db, "COMMIT")

    assert ("must not commit" in (await orm.run(body)).message, rows()) == (True, [])


@through(on=[kind for kind in DURABLE if kind != "batched job"], hosts=1)
async def test_an_outage_fails_nothing(orm, host, proxy, rows, logs):
    await orm.use(proxy.url)
    await orm.serve(lambda n, db: orm.insert(db, n), max_retries=1)
    await (await host.start(1))
    proxy.refuse()
    proxy.reset()
    outcome = await host.start(2)
    await eventually(lambda: logs.named("outage.started") and logs.named("retry.scheduled"))
    await asyncio.wait([outcome], timeout=0.5)  # the policy alone would give up after 10 ms
    proxy.heal()
    assert (await outcome, rows()) == (None, [1, 2])


@through(hosts=1)
async def test_connections_from_before_a_restart_cost_no_attempt(orm, host, url, sql, rows):
    await orm.use(url, **{"CONN_MAX_AGE": None} if orm.name == "django" else {})
    await orm.run(lambda n, db: orm.insert(db, n), 1, max_retries=0)
    sql(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {OTHERS}")
    assert (await (await host.start(2)), rows()) == (None, [1, 2])


@through(on=["activity", "job", "map item", "batched job"], hosts=1)
async def test_a_cancellation_commits_nothing(orm, host, rows):
    began = []

    async def body(_, db):
        began.append(await orm.insert(db))
        await host.sleep(600)

    await orm.serve(body)
    outcome = await host.start()
    await eventually(lambda: began)
    await host.cancel()
    assert (await outcome, len(began), rows()) == (CANCELLED, 1, [])


@through(on=JOBS, hosts=1)
async def test_a_timeout_stops_a_statement_and_frees_the_receipt(orm, rows):
    began = []

    async def body(_, db):
        began.append(await orm.insert(db, len(began)))
        await orm.value(db, f"SELECT pg_sleep({600 * (len(began) == 1)})::text")

    assert (await orm.run(body, timeout="1s"), rows()) == (None, [1])


@through([name for name in ANNOTATIONS if name != "django"])
async def test_what_an_attempt_leaves_running_can_never_write(orm, host, rows):
    second_began, errors, strays = threading.Event(), [], []

    async def stray(db):
        while not second_began.is_set():
            await host.sleep(0.01)
        try:
            await orm.insert(db, -1)
        except Exception as error:
            errors.append(error)

    async def body(_, db):
        if not strays:
            await orm.insert(db, -2)
            if host.is_async:
                strays.append(asyncio.create_task(stray(db)))
            else:
                strays.append(threading.Thread(target=run_blocking, args=[stray(db)]))
                strays[0].start()
            raise ConnectionError
        second_began.set()
        while not errors:
            await host.sleep(0.01)
        await orm.insert(db)

    assert (await orm.run(body), rows()) == (None, [1])


@pytest.mark.parametrize("fails", [True, False])
@pytest.mark.parametrize("host", ["async job"], indirect=True)
@pytest.mark.parametrize("orm", [n for n, kinds in ANNOTATIONS.items() if kinds[1]], indirect=True)
async def test_statements_that_are_still_queued_at_the_end_commit_nothing_twice(orm, rows, fails):
    tasks = []

    async def body(_, db):
        if tasks:
            await asyncio.gather(*tasks, return_exceptions=True)
            return await orm.insert(db)
        await orm.insert(db, 2)
        tasks.append(asyncio.create_task(orm.value(db, "SELECT pg_sleep(0.2)::text")))
        tasks.extend(asyncio.create_task(orm.insert(db, 3)) for _ in range(3))
        await asyncio.sleep(0.05)
        if fails:
            raise Transient
        return None

    outcome = await orm.run(body)
    await asyncio.gather(*tasks, return_exceptions=True)
    if fails:
        assert (outcome, rows()) == (None, [1])
    elif outcome is None:  # it waited for them
        assert rows() == [2, 3, 3, 3]
    else:
        assert ("still using its connection" in outcome.message, rows()) == (True, [])


LEFT_BEHIND = """
    SELECT current_setting('search_path') = 'tenant' OR to_regclass('staging') IS NOT NULL
        OR coalesce(current_setting('app.tenant', true), '') = '7'
        OR EXISTS (SELECT FROM pg_listening_channels())
        OR EXISTS (SELECT FROM pg_prepared_statements WHERE from_sql)
        OR EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())
"""
LEAVES = [
    *("SET search_path = tenant", "SET app.tenant = 7", "CREATE TEMP TABLE staging ()"),
    *("LISTEN news", "PREPARE mine AS SELECT 1", "SELECT pg_advisory_lock(1)::text"),
]


@through(hosts=1)
async def test_session_state_does_not_reach_the_next_attempt(orm, host, url):
    async def body(n, db):
        found = await orm.value(db, LEFT_BEHIND)
        for statement in LEAVES:
            await orm.value(db, statement)
        return [found, await orm.value(db, "SELECT pg_backend_pid()")]

    await orm.use(url, **{"CONN_MAX_AGE": 60} if orm.name == "django" else {})
    first = await orm.run(body, 1)
    assert await (await host.start(2)) == first == [False, first[1]]


@through(hosts=1)
async def test_a_new_column_fails_no_work(orm, host, sql, rows):
    sql("INSERT INTO t VALUES (1)")

    async def body(_, db):
        return [await orm.value(db, "SELECT * FROM t") for _ in range(7)][-1]

    assert await orm.run(body, 1) == 1
    sql("ALTER TABLE t ADD COLUMN note text")
    assert await (await host.start(2)) == 1


@through(hosts=1)
@pytest.mark.parametrize("savepoint", [False, True])
async def test_a_retried_helper_does_not_write_twice(orm, host, rows, savepoint):
    bodies, errors = [], [ConnectionError()]

    async def record(db):
        async with entered(orm.savepoint(db), host.is_async) if savepoint else nullcontext():
            await orm.insert(db)
            if errors:
                raise errors.pop()

    async def body(_, db):
        bodies.append(await orm.insert(db, 0))
        helper = record if host.is_async else lambda db: run_blocking(record(db))
        await maybe_await(resilient(helper)(db))

    assert await orm.run(body) is None
    assert (rows(), len(bodies)) == ([0, 1], 1 if savepoint else 2)


@through(on=DURABLE, hosts=1)
async def test_isolation_sets_the_level(orm):
    show = "SELECT current_setting('transaction_isolation')"
    assert (
        await orm.run(lambda _, db: orm.value(db, show), isolation="serializable") == "serializable"
    )


@through(on=DURABLE, hosts=1)
async def test_enqueue_joins_the_transaction_as_its_first_statement(orm, host, jobs, sql):
    began = []

    async def body(_, db):
        began.append(True)
        with SyncJobs.connect() as blocking:
            enqueue = (jobs if host.is_async else blocking).enqueue
            await maybe_await(
                enqueue("child", len(began), connection=orm.connection(db), delay="1h")
            )
        if len(began) == 1:
            raise Transient

    assert await orm.run(body) is None
    assert sql("SELECT input FROM resilience.jobs WHERE name = 'child'") == [("2",)]


@through(on=["map item"])
async def test_more_items_than_connections_each_commit_once(orm, host, jobs, url, sql, rows, logs):
    async def body(n, db):
        await orm.insert(db, n)
        return await orm.value(db, f"SELECT count(*) FROM pg_stat_activity WHERE {OTHERS}")

    await orm.use(url, {"pool_size": 3})
    await orm.serve(body)
    handle = await jobs.map(host.work, range(60))
    assert max([item.result async for item in handle.outcomes()]) < 2 * 3 + 4
    assert (rows(), logs) == (list(range(60)), [])


@through(on=ACTIVITIES, hosts=1)
async def test_activities_wait_for_a_connection_and_spend_no_retry(orm, host, url, rows, logs):
    async def body(n, db):
        await orm.insert(db, n)
        await host.sleep(0.15)

    small = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.05} if " on " in orm.name else {}
    await orm.use(url, {"pool_size": 1, "pool_timeout": "50ms"}, **small)
    await orm.serve(body)
    assert await asyncio.gather(*[await host.start(n) for n in range(3)]) == [None] * 3
    assert (rows(), logs.named("retry.scheduled")) == ([0, 1, 2], [])


@through(on=LOCKED, hosts=1)
async def test_an_exclusive_job_waits_for_its_key_and_then_sees_the_last_commit(
    orm, host, url, sql, rows
):
    async def body(_, db):
        return await orm.value(db, "SELECT count(*) FROM t")

    await orm.serve(body, exclusive="key", isolation="repeatable read")
    async with AsyncDatabase(url) as database, database.lock("key") as lock:
        outcome = await host.start()
        await eventually(lambda: sql("SELECT FROM pg_locks WHERE NOT granted"))
        await lock.connection.execute("INSERT INTO t VALUES (1)")
    assert await outcome == 1
    await eventually(lambda: not sql(LOCKS))


@through(["session", "session on psycopg2", "asyncpg", "django"], on=LOCKED, hosts=1)
async def test_a_holder_that_loses_its_lock_is_stopped_and_commits_nothing(
    orm, host, sql, rows, logs
):
    holders = []

    async def body(_, db):
        await orm.insert(db, len(holders))
        holders.append(await orm.value(db, "SELECT pg_backend_pid()"))
        await host.sleep(600 * (len(holders) == 1))

    await orm.serve(body, exclusive=True)
    outcome = await host.start()
    await eventually(lambda: holders)
    sql("SELECT pg_terminate_backend(%s)", holders[:1])
    assert (await outcome, rows()) == (None, [1])
    assert [entry["error_type"] for entry in logs.named("retry.scheduled")] == ["LockLost"]
