"""A long job goes on from its checkpoint, and heartbeats less often."""

import asyncio
from datetime import date, timedelta

import pytest

from resilience import JobContext, JobFailed, RetryLater, Transient, configure, job
from resilience.temporal import heartbeats
from tests.calling import refuse
from tests.jobs.making import every_kind, job_of
from tests.waiting import eventually


@every_kind
@pytest.mark.parametrize("error", [Transient(), RetryLater("100ms"), ValueError()], ids=repr)
async def test_it_is_kept_over_attempts_waits_and_retry(jobs, working, kind, error):
    @job_of(kind)
    async def count(context: JobContext) -> int:
        seen.append(context.last_checkpoint)
        if len(seen) in (1, 2):
            context.checkpoint({"at": len(seen)})
        if len(seen) < 4:
            raise error
        return context.last_checkpoint["at"]

    seen = []
    async with working(count):
        handle = await jobs.run(count)
        for _ in range(3 * isinstance(error, ValueError)):
            with pytest.raises(JobFailed):
                await handle.result()
            handle = await handle.retry()
        assert await handle.result() == 2
    assert seen == [None, {"at": 1}, {"at": 2}, {"at": 2}]


@pytest.mark.parametrize("ending", ["cancel", "force", "timeout", "shutdown"])
async def test_it_is_kept_when_the_attempt_is_stopped(jobs, working, client, ending):
    @job(timeout="11s" if ending != "timeout" else "1s")
    async def long(context: JobContext) -> int:
        if not context.last_checkpoint:
            context.checkpoint(7)
            began.append(1)
            await asyncio.Event().wait()
        return context.last_checkpoint

    began = []
    async with working(long):
        handle = await jobs.run(long)
        await eventually(lambda: began)
        if ending == "force":
            await eventually(lambda: _has_heartbeat(client, handle.id))
        if ending in ("cancel", "force"):
            await handle.cancel(force=ending == "force")
            with pytest.raises(JobFailed, match="cancelled"):
                await handle.result()
            handle = await handle.retry()
        if ending != "shutdown":
            await handle.result()
    async with working(long):
        assert await handle.result() == 7
    assert began == [1]


async def test_it_outlives_a_killed_worker(served, jobs, client):
    served.write(
        "activities.py",
        """
        import time
        from resilience import job

        @job
        def long(context) -> int:
            if not context.last_checkpoint:
                context.checkpoint(7)
                time.sleep(100)
            return context.last_checkpoint
        """,
    )
    worker, handle = served.worker(), await jobs.run("long")

    await eventually(lambda: _has_heartbeat(client, handle.id))
    assert (await handle.status()).progress is None
    worker.kill()
    served.worker()
    assert await handle.result(60) == 7


async def _has_heartbeat(client, id):
    pending = await _pending(client, id)
    return pending and pending.heartbeat_details.payloads


async def _pending(client, id):
    described = await client.get_workflow_handle(id).describe()
    return next(iter(described.raw_description.pending_activities), None)


async def test_each_step_and_map_item_has_its_own(jobs, working):
    @job
    def step(context: JobContext, n: int = 1) -> list:
        if context.attempt == 1:
            context.checkpoint([n, context.last_checkpoint])
            raise Transient
        return context.last_checkpoint

    configure(units={"unit": {"steps": [{"job": "step"}, {"job": "step"}]}})
    async with working(step):
        assert await (await jobs.run("unit")).result() == {"step": [1, None], "step~2": [1, None]}
        results = [each.result async for each in (await jobs.map(step, [2, 3])).results()]
    assert sorted(results) == [[2, None], [3, None]]


async def test_it_is_refused_in_a_transaction(jobs, working):
    @job
    async def work(db, context: JobContext) -> None:
        context.checkpoint(1)

    async with working(work):
        with pytest.raises(JobFailed, match="outlive the rollback"):
            await (await jobs.run(work)).result()


@pytest.mark.parametrize("value", [date(2027, 1, 1), (1, 2), "x" * 70_000], ids=type)
def test_a_value_that_would_change_or_not_fit_is_refused(value):
    with pytest.raises(ValueError, match="the checkpoint"):
        JobContext().checkpoint(value)


async def test_a_long_job_keeps_up_its_heartbeats_if_its_timeout_cant_be_changed(
    jobs, working, client, monkeypatch
):
    monkeypatch.setattr(heartbeats, "LONG_AFTER", 1)
    requests = refuse(monkeypatch, client, "update_activity_options")

    @job
    async def long() -> None:
        await eventually(lambda: requests)
        await asyncio.sleep(13)  # past the timeout that it began with

    async with working(long):
        await (handle := await jobs.run(long)).result(60)
    history = await client.get_workflow_handle(handle.id).fetch_history()
    assert (len(requests), "TIMED_OUT" in history.to_json()) == (1, False)


@pytest.mark.parametrize("ending", ["return", "cancel"])
async def test_a_long_job_heartbeats_every_eleven_seconds(
    jobs, working, client, monkeypatch, ending
):
    monkeypatch.setattr(heartbeats, "LONG_AFTER", 1)
    finish, bodies, beats = asyncio.Event(), [], set()

    @job
    async def long(context: JobContext) -> int:
        bodies.append(1)
        while not finish.is_set():
            context.progress(len(beats))
            await asyncio.sleep(0.1)
        return len(bodies)

    async def has_slowed_down():
        pending = await _pending(client, handle.id)
        beats.add(pending.last_heartbeat_time.ToMilliseconds() if pending else 0)
        last = sorted(beats - {0})[-2:]
        return len(last) == 2 and last[1] - last[0] > 10_000 and pending

    async with working(long):
        handle = await jobs.run(long)
        pending = await eventually(has_slowed_down, 40)
        assert pending.activity_options.heartbeat_timeout.ToTimedelta() == timedelta(seconds=33)
        if ending == "return":
            finish.set()
            assert await handle.result() == 1
        else:
            await handle.cancel()
            with pytest.raises(JobFailed, match="cancelled"):
                await handle.result(30)
    assert (
        "TIMED_OUT" not in (await client.get_workflow_handle(handle.id).fetch_history()).to_json()
    )
