"""`run_job` in a user's workflow, which runs in the sandbox."""

import asyncio

import pytest
from temporalio.worker import Replayer, Worker

from resilience import JobCancelled, JobFailed, ResiliencePlugin, run_job
from tests.jobs import orders
from tests.jobs.orders import JOBS, Order, Steps, Together, events
from tests.waiting import eventually


@pytest.fixture
async def worker(jobs, client, queue):
    """Each history that a test leaves must replay."""
    events.clear()
    options = {"workflows": [Steps, Together], "plugins": [ResiliencePlugin(JOBS)]}
    async with Worker(client, task_queue=queue, **options):
        yield
    histories = client.list_workflows(f"TaskQueue = '{queue}'").map_histories()
    await Replayer(**options).replay_workflows(histories)


async def test_it_returns_typed_results(jobs, worker):
    handle = await jobs.run(Steps, Order(cents=5))
    assert await handle.result() == "Receipt 5"
    assert events == ["reserve", "charge"]


async def test_a_failure_can_be_undone_and_fails_the_workflow_as_itself(jobs, worker):
    handle = await jobs.run(Steps, Order(cents=-1))
    with pytest.raises(JobFailed, match="Declined: no funds"):
        await handle.result()
    assert events == ["reserve", "charge", "release JobFailed Declined"]

    async def failed():
        found = [job async for job in jobs.list(state="failed")]
        return len(found) == 2 and found

    assert {job.parent_id for job in await eventually(failed)} == {None, handle.id}


async def test_each_run_after_continue_as_new_has_its_own_children(jobs, worker):
    await (await jobs.run(Steps, Order(cents=5, rounds=3))).result()
    assert events == ["reserve", "charge"] * 3


@pytest.mark.parametrize("force", [False, True])
async def test_it_is_cancelled_with_its_parent(jobs, worker, force):
    handle = await jobs.run(Steps, Order(cents=orders.HANGS))
    await eventually(lambda: "charge" in events)
    await handle.cancel(force=force)
    with pytest.raises(JobCancelled):
        await handle.result()
    await eventually(lambda: "stopped" in events)
    assert events[2:] == (["stopped"] if force else ["stopped", "release CancelledError"])


async def test_a_child_that_is_cancelled_alone_raises_job_cancelled(jobs, worker, queue):
    handle = await jobs.run(Steps, Order(cents=orders.HANGS, id=queue))
    await eventually(lambda: "charge" in events)
    await jobs.cancel(queue)
    with pytest.raises(JobFailed):
        await handle.result()
    assert events[-1] == "release JobFailed Cancelled"


async def test_a_timeout_cancels_the_job(jobs, worker):
    assert (
        await (await jobs.run(Steps, Order(cents=orders.HANGS, timeout=2))).result() == "too slow"
    )
    assert events[2] == "stopped"


async def test_a_job_that_succeeds_despite_the_cancellation_does_not_swallow_it(jobs, worker):
    handle = await jobs.run(Steps, Order(cents=5, is_late=True))
    await eventually(lambda: "late" in events)
    await handle.cancel()
    with pytest.raises(JobCancelled):
        await handle.result(20)
    assert "charge" not in events


async def test_a_wrong_input_or_a_used_id_fails_the_workflow(jobs, worker, queue):
    with pytest.raises(JobFailed, match="InvalidInput"):
        await (await jobs.run(Steps, Order(cents=5, is_wrong=True))).result(20)
    with pytest.raises(JobFailed, match="JobConflict"):
        await (await jobs.run(Steps, Order(cents=5, id=queue, rounds=2))).result(20)


def test_it_is_refused_outside_a_workflow():
    with pytest.raises(RuntimeError, match="Jobs"):
        asyncio.run(run_job(orders.reserve))


async def test_gathered_jobs_stop_before_the_undo(jobs, worker):
    handle = await jobs.run(Together)
    await eventually(lambda: events.count("charge") == 2)
    await handle.cancel()
    with pytest.raises(JobCancelled):
        await handle.result(30)
    assert events[2:] == ["stopped", "release together"]
