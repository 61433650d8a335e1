"""A commit that a synchronous standby has not confirmed is visible, but a failover would lose it."""

import asyncio

import pytest

from resilience import AsyncDatabase
from tests.waiting import eventually, until

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def require_standby(sql):
    def require(names):
        sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        sql("SELECT pg_reload_conf()")
        until(lambda: sql("SHOW synchronous_standby_names") == [(names,)])

    yield require
    require("")


async def work(connection):
    await connection.execute("INSERT INTO t VALUES (1)")


@pytest.mark.parametrize("operation", ["once", "enqueue"])
async def test_a_repeat_waits_for_the_standby(jobs, sql, rows, require_standby, operation):
    async with AsyncDatabase() as db:
        call = {
            "once": lambda id: db.once(id, work),
            "enqueue": lambda id: jobs.enqueue("x", id=id),
        }[operation]
        await call("migrate")
        require_standby("absent")
        first = asyncio.create_task(call("k"))
        [(pid,)] = await eventually(lambda: sql(WAITING))
        sql("SELECT pg_terminate_backend(%s, 5000)", [pid])
        second = asyncio.create_task(call("k"))
        await eventually(lambda: len(sql(WAITING)) == 2 or first.done() or second.done())
        assert not (first.done() or second.done())
        require_standby("")
        await asyncio.gather(first, second)
    assert len(rows()) == (2 if operation == "once" else 0)
