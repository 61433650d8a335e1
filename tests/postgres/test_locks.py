import asyncio
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from resilience import AsyncDatabase, Database, LockLost, LockTimeout
from resilience._internal.sync_bridge import maybe_await
from resilience.postgres import lease
from tests.postgres.twins import value
from tests.waiting import eventually, until


@pytest.fixture
def short_lease(monkeypatch):
    for name in lease.TIMEOUTS:
        monkeypatch.setitem(lease.TIMEOUTS, name, "1s")
    monkeypatch.setattr(lease, "PING_EVERY", 0.1)
    monkeypatch.setattr(lease, "ANSWER_TIMEOUT", 0.7)


async def test_work_is_committed_before_the_release(database, sql, locks):
    db = database()
    async with db.lock("k") as lock:
        await maybe_await(lock.connection.execute("CREATE TABLE t AS SELECT 1"))
        for rival in (db, database()):
            with pytest.raises(LockTimeout):
                async with rival.lock("k", timeout="20ms"):
                    pass
    assert (sql("TABLE t"), locks(), lock.lost) == ([(1,)], 0, False)


async def test_a_lost_lock_is_noticed_and_its_work_cannot_commit(database, kill, sql, logs):
    db = database()
    with pytest.raises(LockLost):
        async with db.lock("k") as lock:
            await maybe_await(lock.connection.execute("CREATE TABLE t ()"))
            kill(lock.connection)
            await eventually(lambda: lock.lost)
    assert sql("SELECT to_regclass('t')") == [(None,)]
    assert [entry["event"] for entry in logs] == ["lock.lost"]


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_loss_alone_fails_no_job(database, proxy, short_lease, logs, noticed):
    async with database(proxy.url).lock("k") as lock:
        proxy.go_silent()
        if noticed:
            await eventually(lambda: lock.lost)
    assert [entry["event"] for entry in logs] == ["lock.lost" if noticed else "lock.release_failed"]


async def test_cancel_on_loss_interrupts_the_body(database, kill):
    db = database(pool_size=1)
    with pytest.raises(LockLost, match="'k' was lost"):
        async with db.lock("k", cancel_on_loss=True) as lock:
            kill(lock.connection)
            await db.sleep(600)
    assert not asyncio.current_task().cancelling()
    async with db.lock("k", timeout=5):
        pass


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_live_holder_outlasts_its_lease(database, short_lease, locks, in_transaction):
    db = database()
    async with db.lock("k") as lock:
        if in_transaction:
            await value(lock.connection, "SELECT pg_sleep(0.3)")
        await db.sleep(2.5)
        assert (locks(), lock.lost) == (1, False)


def test_a_frozen_holder_frees_its_lock_within_the_lease(served, url, locks):
    served.write(
        "holder.py",
        """
        import time
        from resilience import Database

        with Database().lock("k"):
            print("held", flush=True)
            time.sleep(600)
        """,
    )
    holder = served.start("holder.py", command=[sys.executable])
    until(lambda: holder.output)
    holder.send_signal(signal.SIGSTOP)
    assert locks() == 1
    with Database(url) as db, db.lock("k", timeout="15s"):
        pass


@pytest.mark.parametrize("keys", [1, 12])
async def test_waiters_do_not_starve_the_holder(url, sql, keys):
    sql("CREATE TABLE t AS SELECT generate_series(0, 11) AS key, 0 AS n")

    async def add(key):
        async with db.lock(key), db.connection() as connection:
            n = await value(connection, f"SELECT n FROM t WHERE key = {key}")
            await connection.execute("UPDATE t SET n = %s WHERE key = %s", [n + 1, key])

    async with AsyncDatabase(url, pool_size=2) as db:
        await asyncio.gather(*(add(n % keys) for n in range(60)))
    assert sql("SELECT sum(n) FROM t") == [(60,)]


def test_threads_take_turns(url, sql):
    sql("CREATE TABLE t AS SELECT 0 AS n")

    def add(db):
        with db.lock("k") as lock:
            [n] = lock.connection.execute("TABLE t").fetchone()
            lock.connection.execute("UPDATE t SET n = %s", [n + 1])

    with Database(url, pool_size=1) as a, Database(url) as b, ThreadPoolExecutor(12) as threads:
        list(threads.map(add, [a, b] * 30))
    assert sql("TABLE t") == [(60,)]


async def test_a_holder_can_take_a_second_key_from_a_full_pool(database, locks):
    db = database(pool_size=1)
    async with db.lock("from"), db.lock("to", timeout=5):
        assert locks() == 2
