"""`idempotency_key`, and the ids of the jobs that a job starts."""

from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

import pytest
from temporalio import activity

from resilience import (
    AsyncDatabase,
    JobFailed,
    SetupError,
    SyncJobs,
    Transient,
    idempotency_key,
    job,
    resilient,
)
from resilience._internal.sync_bridge import maybe_await
from resilience.attempts.identity import Identity, running
from tests.calling import Calling
from tests.promises.hosts import ALL, on


@on(ALL)
async def test_a_key_is_the_same_over_attempts_and_differs_by_work_and_parts(host):
    seen = []

    async def body(*_):
        in_helper = resilient(lambda: resilient(idempotency_key)("charge"))()
        seen.append((idempotency_key("charge"), in_helper, idempotency_key("charge", 2)))
        if len(seen) == 1:
            raise Transient

    await host.run(body)
    await (await host.start())
    first, again, other = seen
    assert first == again and first[0] == first[1] == str(UUID(first[0]))
    assert len({*first, *other}) == 4


async def test_a_key_is_the_same_after_retry_and_differs_by_item(jobs, working):
    seen = []

    @job
    async def charge(n: int) -> None:
        seen.append(idempotency_key("charge"))
        raise KeyError

    async with working(charge):
        handle, items = await jobs.run(charge, 1), await jobs.map(charge, [1, 1])
        for _ in range(2):
            with pytest.raises(JobFailed):
                await handle.result()
            await items.wait()
            if len(seen) == 3:
                handle, items = await handle.retry(), await items.retry()
    assert (len(seen), len(set(seen)), set(seen[:3])) == (6, 3, set(seen[3:]))


async def test_an_activity_needs_no_decorator_for_a_key(client):
    seen = []

    @activity.defn
    async def charge() -> None:
        seen.append(resilient(idempotency_key)("charge"))
        assert len(seen) > 1

    async with Calling(client, charge) as worker:
        await worker.call("charge")
    assert (len(seen), len(set(seen))) == (2, 1)


def test_a_direct_call_of_a_job_has_keys_of_its_own_and_other_code_has_none():
    @job
    def charge() -> list[str]:
        with pytest.raises(SetupError, match="in a thread"), ThreadPoolExecutor() as threads:
            threads.submit(idempotency_key, "charge").result()
        return [idempotency_key("charge"), idempotency_key("charge")]

    assert len({*charge(), *charge()}) == 2
    with pytest.raises(SetupError, match="outside any job"):
        idempotency_key("charge")


def test_keys_and_ids_never_change():
    token = running.set(identity := Identity(lambda: "job:default:id:charge:0123"))
    key = idempotency_key("charge", 7)
    running.reset(token)
    assert (key, identity.child_id("mail", "7")) == (
        "e6673ab7-bf70-5bfd-a1b2-a17bb5c3129f",
        "mail-5124893fc2fc589799122fd08c3d711d",
    )


@pytest.mark.parametrize("start", ["run", "enqueue", "map"])
@pytest.mark.parametrize("host", ["sync job", "async map item", "async activity"], indirect=True)
async def test_a_retried_parent_starts_each_child_once(host, jobs, start):
    attempts = []

    async def body(*_):
        with SyncJobs.connect() as blocking:
            method = getattr(jobs if host.is_async else blocking, start)
            inputs = [[1], [1], [2]] if not attempts else [[2], [1], [1]]
            attempts.append({(await maybe_await(method("child", n))).id for n in inputs})
        if len(attempts) == 1:
            raise Transient

    assert await host.run(body) is None
    await (await host.start())
    first, again, other = attempts
    assert (len(first), first, first & other) == (3, again, set())


@pytest.mark.parametrize("start", ["run", "enqueue", "map"])
async def test_a_parents_retry_retries_the_child_that_failed(jobs, working, start):
    ran = []

    @job
    async def child(n: int) -> None:
        ran.append(n)
        assert n == 1 or ran.count(n) == 3

    @job
    async def parent() -> None:
        for n in (1, 2):
            handle = await getattr(jobs, start)(child, [n] if start == "map" else n)
            await jobs.handle(handle.id).result()

    async with working(parent, child):
        handle = await jobs.run(parent)
        for _ in range(2):
            with pytest.raises(JobFailed):
                await handle.result(30)
            handle = await handle.retry()
        await handle.result(30)
    assert ran == [1, 2, 2, 2]


async def test_a_retried_helper_starts_its_child_once_and_a_second_call_another(jobs, working):
    ids = []

    @resilient
    async def helper():
        ids.append((await resilient(jobs.run)("child")).id)
        if len(ids) < 3:
            raise Transient

    @job
    async def parent() -> None:
        await helper()
        await helper()

    async with working(parent):
        await (await jobs.run(parent)).result()
    assert ids[0] == ids[1] == ids[2] != ids[3]


async def test_a_child_is_not_taken_for_that_of_an_earlier_once(jobs, working, sql):
    async def enqueue(connection):
        await jobs.enqueue("child", connection=connection, delay="1h")

    @job
    async def parent(context) -> None:
        async with AsyncDatabase() as db:
            await db.once("first", enqueue)
            if context.attempt == 1:
                raise Transient
            await db.once("second", enqueue)

    async with working(parent):
        await (await jobs.run(parent)).result()
    assert sql("SELECT count(*) FROM resilience.jobs") == [(2,)]


async def test_a_timeout_stops_a_sync_parent_that_waits_for_its_child(jobs, working):
    ended = []

    @job(timeout="200ms", max_retries=0)
    def parent() -> None:
        with SyncJobs.connect() as blocking:
            try:
                blocking.run("child", delay="1h").result()
            finally:
                ended.append(True)

    async with working(parent):
        with pytest.raises(JobFailed, match="TimeoutError"):
            await (await jobs.run(parent)).result()
        assert ended
