import asyncio

import pytest
from temporalio.client import Client

from resilience import AsyncDatabase, job
from resilience._internal.sync_bridge import maybe_await, pause
from tests.jobs.making import job_of
from tests.postgres.twins import value
from tests.waiting import eventually

both_kinds = pytest.mark.parametrize("kind", ["async", "sync"])


@both_kinds
async def test_one_at_a_time_across_workers_spends_no_retries(
    jobs, working, stack, rows, logs, kind
):
    @job_of(kind, exclusive="customer:{customer}", max_retries=0)
    async def append(order: dict, db):
        count = await value(db, "SELECT count(*) FROM t")
        await maybe_await(db.execute("INSERT INTO t SELECT %s FROM pg_sleep(0.02)", [count]))

    other = await Client.connect(stack.temporal.address)
    slots = {"max_concurrent_activities": 4}
    async with working(append, **slots), working(append, client=other, **slots):
        handles = [await jobs.run(append, {"customer": 7, "n": n}) for n in range(16)]
        await asyncio.gather(*(handle.result() for handle in handles))
    assert (rows(), logs) == (list(range(16)), [])


async def test_waiters_leave_room_for_other_jobs(jobs, working):
    wait = job(name="wait", exclusive="customer:{n}")(lambda n: n)
    free = job(name="free")(lambda: "done")
    async with working(wait, free, max_concurrent_activities=4), AsyncDatabase() as db:
        async with db.lock("customer:1"):
            handles = [await jobs.run(wait, 1) for _ in range(8)]
            assert await (await jobs.run(free)).result(timeout=15) == "done"
            assert await (await jobs.run(wait, 2)).result(timeout=15) == 2

            async def told():
                return "waiting for its lock" in [(await h.status()).problem for h in handles]

            await eventually(told)
        assert await asyncio.gather(*(handle.result() for handle in handles)) == [1] * 8


@both_kinds
async def test_a_body_that_loses_its_lock_is_cancelled(jobs, working, rows, sql, logs, kind):
    @job_of(kind, exclusive="customer:{email}")
    async def charge(email: str, db, context):
        await maybe_await(db.execute("INSERT INTO t VALUES (%s)", [context.attempt]))
        if context.attempt == 1:
            sql("SELECT pg_terminate_backend(%s)", [db.info.backend_pid])
            await pause(600, is_async=kind == "async")

    async with working(charge):
        await (await jobs.run(charge, "ann@example.com")).result()
    assert rows() == [2]
    assert logs.named("retry.scheduled")[0]["error_type"] == "LockLost"
    assert "ann@" not in str(logs)
