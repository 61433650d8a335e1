"""Running jobs must survive an upgrade, so today's code replays the histories in `histories/`.

Each scenario below is also run and replayed afresh. The shapes that take a dead worker or an outage
are kept by the tests of those faults.
"""

from contextlib import suppress

import pytest
from temporalio.client import Client

from resilience import JobFailed, Jobs, RetryLater, Transient, configure, job
from resilience.devserver import temporal_server
from resilience.jobs.map.shards import shard_id
from resilience.jobs.map.uploading import manifest_of
from resilience.testing import LocalStack
from tests.jobs import orders
from tests.jobs.replaying import HISTORIES, WORKFLOWS, keep_history, replay
from tests.jobs.test_bookmarks import Approving
from tests.waiting import eventually


def body(failures: int, context) -> int:
    if failures < 0:
        raise ValueError("permanent")
    if context.attempt <= failures:
        raise Transient
    return context.attempt


ordinary = job(name="ordinary")(lambda failures, context: body(failures, context))
quick = job(name="quick", timeout=5)(lambda failures, context: body(failures, context))
batched = job(name="batched", batch=True)(lambda failures, context: body(failures, context))


@job(priority=1, fairness="tenant:{tenant}")
def several(tenant: int, note: str = "") -> None: ...


@job
def checkpoints(context) -> None:
    if (page := context.last_checkpoint or 0) < 2:
        context.checkpoint(page + 1)
        raise Transient if page else RetryLater(0.01)


@job(timeout=5)
def later(context) -> None:
    if not context.last_checkpoint:
        context.checkpoint(True)
        raise RetryLater(0.01)


@job
def hangs(n: int, context) -> None:
    context.progress(1)
    context.cancellation.wait()


JOBS = [ordinary, quick, batched, several, checkpoints, later, hangs, *orders.JOBS]


@pytest.fixture(autouse=True)
def unit():
    steps = [{"job": "quick", "continue_on_error": True}, {"job": "ordinary"}]
    configure(units={"unit": {"steps": steps}})


async def cancelled(jobs):
    handle = await jobs.run(ordinary, 0, delay="1h")
    await handle.cancel()
    return handle


async def retried(jobs):
    handle = await jobs.run(quick, -1)
    with suppress(JobFailed):
        await handle.result()
    return await handle.retry()


async def resumed(jobs):
    handle = await jobs.run(Approving)
    await handle.resume("first", delay=0.5)
    await handle.resume("approval", {"by": "ann"})
    return handle


async def mapped(jobs, shard):
    handle = await jobs.map(ordinary, [0, 1, -1] * 4)
    await handle.wait()
    manifest = await manifest_of(jobs._backend, handle.id)
    return jobs.handle(shard_id(manifest.prefix, 0) if shard else handle.id)


async def cancelled_map(jobs, shard):
    handle = await jobs.map(hangs, [0])
    manifest, client = await manifest_of(jobs._backend, handle.id), await jobs.temporal_client()
    first = client.get_workflow_handle(shard_id(manifest.prefix, 0))

    async def is_running():
        return (await first.describe()).raw_description.pending_activities

    await eventually(is_running)
    await handle.cancel()
    await handle.wait()
    return jobs.handle(first.id if shard else handle.id)


async def cancelled_while_running(jobs, *target):
    handle = await jobs.run(*target)
    running = handle if target[0] is hangs else await first_of_type(jobs, "charge")

    async def has_begun():
        return (await running.status()).attempt

    await eventually(has_begun)
    await handle.cancel()
    return handle


async def first_of_type(jobs, name):
    client = await jobs.temporal_client()
    query = f"TaskQueue = '{jobs.task_queue}' AND WorkflowType = '{name}'"
    found = await eventually(lambda: anext(aiter(client.list_workflows(query)), None))
    return jobs.handle(found.id)


async def batch(jobs):
    await (await jobs.enqueue(batched, 1)).result()
    return await first_of_type(jobs, "resilience.rows")


async def scheduled(jobs):
    await jobs.schedule("made", ordinary, 0, at="3:00")
    await (await jobs.temporal_client()).get_schedule_handle(f"{jobs.task_queue}/made").trigger()
    return await first_of_type(jobs, "ordinary")


SCENARIOS = {
    "ordinary-retries": lambda jobs: jobs.run(ordinary, 2),
    "ordinary-fails": lambda jobs: jobs.run(ordinary, -1),
    "quick": lambda jobs: jobs.run(quick, 0),
    "quick-retries": lambda jobs: jobs.run(quick, 1),
    "unit": lambda jobs: jobs.run("unit", 1),
    "unit-fails": lambda jobs: jobs.run("unit", -1),
    "map": lambda jobs: mapped(jobs, shard=False),
    "shard": lambda jobs: mapped(jobs, shard=True),
    "cancelled": cancelled,
    "retried": retried,
    "resumed": resumed,
    "batch": batch,
    "by-name-with-priority": lambda jobs: jobs.run("several", {"tenant": 7, "note": "a"}),
    "checkpoints": lambda jobs: jobs.run(checkpoints),
    "quick-later": lambda jobs: jobs.run(later),
    "cancelled-while-running": lambda jobs: cancelled_while_running(jobs, hangs, 0),
    "map-cancelled": lambda jobs: cancelled_map(jobs, shard=False),
    "shard-cancelled": lambda jobs: cancelled_map(jobs, shard=True),
    "parent": lambda jobs: jobs.run(orders.Steps, orders.Order(5)),
    "parent-undoes": lambda jobs: jobs.run(orders.Steps, orders.Order(-1)),
    "parent-cancelled": lambda jobs: cancelled_while_running(
        jobs, orders.Steps, orders.Order(orders.HANGS)
    ),
    "scheduled": scheduled,
}


@pytest.mark.parametrize("shape", SCENARIOS)
async def test_a_fresh_history_replays(jobs, working, client, shape):
    async with working(*JOBS, workflows=WORKFLOWS):
        handle = await SCENARIOS[shape](jobs)
        with suppress(JobFailed):
            await handle.result(60)
    await keep_history(shape, client, handle.id)


@pytest.mark.parametrize(
    ("shape", "name", "workflow_type", "input"),
    [
        ("declared-schedule", "ordinary", "ordinary", 0),
        ("scheduled-workflow", "Steps", "resilience.schedule", {"cents": 5}),
    ],
)
async def test_a_declared_schedules_history_replays(
    jobs, working, client, shape, name, workflow_type, input
):
    configure(schedules={"often": {"run": name, "every": 1, "input": input}})
    async with working(*JOBS, workflows=WORKFLOWS):
        handle = await first_of_type(jobs, workflow_type)
        await handle.result(60)
    await client.get_schedule_handle(f"{jobs.task_queue}/often").delete()
    await keep_history(shape, client, handle.id)


async def test_histories_that_continue_as_new_replay(working, queue, monkeypatch):
    config = (*temporal_server._DYNAMIC_CONFIG, "limit.historyCount.suggestContinueAsNew=10")
    monkeypatch.setattr(temporal_server, "_DYNAMIC_CONFIG", config)
    async with LocalStack() as own:
        client = await Client.connect(own.temporal.address)
        async with working(*JOBS, client=client), Jobs.connect(client) as jobs:
            handles = {
                "ordinary": await jobs.run(ordinary, 1),
                "unit": await jobs.run("unit", 1),
                "map": jobs.handle((await jobs.map(ordinary, [0] * 40, parallelism=1)).id),
            }
            for handle in handles.values():
                await handle.result(60)
        for name, handle in handles.items():
            last = (await client.get_workflow_handle(handle.id).describe()).raw_info
            assert last.first_run_id != last.execution.run_id
            await keep_history(f"{name}-continues", client, handle.id, last.first_run_id)
            await keep_history(f"{name}-continued", client, handle.id)


@pytest.mark.parametrize("path", sorted(HISTORIES.glob("*.json")), ids=lambda path: path.stem)
async def test_a_saved_history_replays(path):
    await replay(path.read_text())
