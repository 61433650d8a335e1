import asyncio
import json
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest
from temporalio import workflow

from resilience import AsyncDatabase, JobConflict, JobNotFound, SyncJobs, Transient, configure, job
from resilience._internal.codec import codec_for
from resilience._internal.sync_bridge import maybe_await
from resilience.jobs import messages
from resilience.jobs.map import protocol, uploading
from resilience.jobs.map.shards import shard_id
from resilience.jobs.options import StartOptions
from resilience.jobs.status import MapProgress
from tests.jobs.making import job_of
from tests.jobs.replaying import keep_history
from tests.waiting import eventually, until


@job
async def record(n: int, db) -> int:
    await db.execute("INSERT INTO t VALUES (%s)", [n])
    return 2 * n


@pytest.mark.parametrize("kind", ["async", "sync"])
async def test_each_item_has_its_own_retries_and_outcome(jobs, working, rows, logs, kind):
    runs = Counter()

    @job_of(kind, max_retries=2)
    async def item(n: int, db, context) -> int:
        runs[n] += 1
        await maybe_await(db.execute("INSERT INTO t VALUES (%s)", [n]))
        if n == 3 and runs[n] == 1:
            raise ValueError("bad")
        if (n == 5 and context.attempt < 3) or (n == 7 and runs[n] <= 3):
            raise Transient
        return 2 * n

    async with working(item):
        handle = await jobs.map(item, iter([*range(100), "x", object(), "x" * 2**20]))
        assert await handle.wait() == MapProgress(103, 98, 5)
        results = {outcome.index: outcome.result async for outcome in handle.results()}
        assert results == {n: 2 * n for n in range(100) if n not in (3, 7)}
        failures = {outcome.index: outcome.error.type async for outcome in handle.failures()}
        assert failures == {3: "ValueError", 7: "Transient"} | dict.fromkeys(
            [100, 101, 102], "InvalidInput"
        )
        assert len(logs.named("retry.scheduled")) == 4

        again = await handle.retry()
        assert await again.wait() == MapProgress(5, 2, 3)
        assert {outcome.index async for outcome in again.results()} == {3, 7}
    assert rows() == list(range(100))
    assert {n: count for n, count in runs.items() if count > 1} == {3: 2, 5: 3, 7: 4}


async def test_slow_and_retrying_items_hold_no_others_back(jobs, working):
    @job(initial_delay="1h", max_delay="1h")
    async def item(n: int):
        if n == 0:
            await asyncio.Event().wait()
        if n == 1:
            raise Transient

    async with working(item):
        handle = await jobs.map(item, range(24), parallelism=1)
        streamed = set()
        async for outcome in handle.results():
            streamed.add(outcome.index)
            if len(streamed) == 22:
                break

        async def counted():
            return (await jobs.status(handle.id)).progress.done == 22

        await eventually(counted)
        await handle.cancel()
        assert await handle.wait() == MapProgress(24, 22, 0)
    assert (await jobs.status(handle.id)).state == "CANCELLED"


async def test_cancel_stops_it_and_retry_runs_the_rest(jobs, working, rows):
    gate = asyncio.Event()

    @job
    async def item(n: int, db):
        await db.execute("INSERT INTO t VALUES (%s)", [n])
        if n >= 4:
            await gate.wait()

    async with working(item):
        handle = await jobs.map(item, range(300), parallelism=1)
        await eventually(lambda: len(rows()) == 4)
        await handle.cancel()
        assert (await handle.wait()).succeeded == len([o async for o in handle.outcomes()]) == 4
        gate.set()
        assert await (await handle.retry()).wait() == MapProgress(296, 296, 0)
    assert rows() == list(range(300))


async def test_an_outage_and_lost_replies_cost_nothing(jobs, working, proxy, rows, logs):
    configure(postgres={"url": proxy.url})
    proxy.refuse()
    async with working(record, max_concurrent_activities=4):
        handle = await jobs.map(record, range(200))
        await eventually(lambda: logs.named("outage.started"))
        await asyncio.sleep(2)  # the outage, far longer than the policy's delays
        proxy.heal()
        for _ in range(5):
            proxy.drop_next_commit_reply(containing=b"INSERT INTO t")
        assert await handle.wait() == MapProgress(200, 200, 0)
    assert (rows(), proxy.dropped_commit_replies) == (list(range(200)), 5)


async def test_large_results_and_continuing_as_new(jobs, working, monkeypatch):
    monkeypatch.setattr(
        workflow.Info,
        "is_continue_as_new_suggested",
        lambda info: info.get_current_history_length() > 12,
    )
    echo = job(name="echo")(lambda n: "x" * (70_000 if n == 0 else 60_000))
    async with working(echo):
        handle = await jobs.map(echo, range(120), parallelism=2)
        assert await handle.wait() == MapProgress(120, 119, 1)
    assert sum([len(outcome.result) async for outcome in handle.results()]) == 119 * 60_000


async def test_an_id_starts_one_map_and_a_broken_iterator_none(jobs, working, rows, queue):
    def broken():
        yield from range(100, 200)
        raise OSError

    async with working(record):
        with pytest.raises(OSError):
            await jobs.map(record, broken(), id=queue)
        for _ in range(2):
            await (await jobs.map(record, range(20), id=queue)).wait()
        with pytest.raises(JobConflict):
            await jobs.map(record, range(21), id=queue)
        assert await (await jobs.map(record, [])).wait() == MapProgress(0)
    assert rows() == list(range(20))


async def test_the_sync_twin_reads_items_in_the_callers_thread(configured, working, rows):
    def use():
        me = threading.get_ident()
        with SyncJobs.connect() as jobs:
            handle = jobs.map(record, (n for n in range(250) if threading.get_ident() == me))
            return sum(outcome.result for outcome in handle.results()), handle.wait()

    async with working(record):
        assert await asyncio.to_thread(use) == (250 * 249, MapProgress(250, 250, 0))


POISONED = """
    import os
    from resilience import job

    @job
    def item(n: int, db):
        db.execute("INSERT INTO t VALUES (%s)", [n])
        if n == 3:
            os._exit(9)
"""


@pytest.mark.slow
async def test_an_item_that_kills_its_worker_fails_alone(served, jobs, client, rows, queue):
    served.write("activities.py", POISONED)
    served.write("items.jsonl", "0\n1\n\n2\n3\n4\n")
    workers = served.start("worker", "--processes", "2")
    until(lambda: len(workers.events("worker.started")) == 2, 60)
    command = ("run", "item", "--inputs", "items.jsonl", "--id", queue, "--json")
    running = asyncio.create_task(asyncio.to_thread(served.run, *command, timeout=170))
    problems = set()
    while not (await asyncio.wait([running], timeout=1))[0]:
        with suppress(JobNotFound):
            problems.add((await jobs.status(queue)).problem)
    result = running.result()
    assert "a shard has lost two workers, so it runs its items one by one" in problems
    assert (await jobs.status(queue)).problem is None
    [failure] = json.loads(result.stdout)["failures"]
    assert (result.returncode, failure["line"], failure["type"]) == (1, 5, "WorkerLost")
    assert rows() == [0, 1, 2, 4]
    workers.terminate()
    assert workers.wait(60) == 0
    manifest = await uploading.manifest_of(jobs._backend, queue)
    await keep_history("shard-loses-workers", client, shard_id(manifest.prefix, 0))


async def test_items_that_wait_for_a_lock_stall_no_other_map(jobs, working, rows, sql):
    wait = job(name="wait", exclusive="busy")(lambda n: n)
    async with working(wait, record, max_concurrent_activities=4), AsyncDatabase() as db:
        async with db.lock("busy"):
            waiting = await jobs.map(wait, range(8))
            await eventually(lambda: sql("SELECT FROM pg_locks WHERE NOT granted"))
            await (await jobs.map(record, range(8))).wait(timeout=15)
        assert await waiting.wait() == MapProgress(8, 8, 0)


@pytest.mark.parametrize("heard", [True, False])
async def test_shards_that_ended_before_their_map_knew_are_counted(
    jobs, working, client, rows, monkeypatch, heard
):
    """As when the workflow task that woke them is lost."""
    start = uploading._start

    async def run_the_shards_first(backend, submission):
        if submission.target.name != protocol.MAP:
            return await start(backend, submission)
        manifest = codec_for(protocol.Manifest).decode(submission.input)
        if heard:
            await start(backend, replace(submission, options=StartOptions(delay=2)))
        for number in range(manifest.shards):
            go = protocol.StartShard(submission.id, number, manifest.job, manifest.lineage)
            shard = await client.start_workflow(
                protocol.SHARD,
                id=shard_id(manifest.prefix, number),
                task_queue=backend.task_queue,
                start_signal=protocol.START_SHARD,
                start_signal_args=[messages.pack(go)],
            )
            await shard.result()
        return await start(backend, submission)

    monkeypatch.setattr(uploading, "_start", run_the_shards_first)
    async with working(record):
        assert await (await jobs.map(record, range(20))).wait(timeout=30) == MapProgress(20, 20, 0)
