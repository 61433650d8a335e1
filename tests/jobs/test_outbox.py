import asyncio

import psycopg
import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from resilience import JobCancelled, JobConflict, JobFailed, JobNotFound, SyncJobs, configure, job
from tests.waiting import eventually


@job(timeout=5)
async def record(n: int, db, context) -> int:
    if n < 0 and "retry" not in context.id:
        raise ValueError("negative")
    await db.execute("INSERT INTO t VALUES (%s)", [n])
    return n


@pytest.fixture
def states(sql):
    return lambda: dict(sql("SELECT id, state FROM resilience.jobs"))


async def test_a_job_runs_if_and_only_if_its_transaction_commits(jobs, working, url, rows, states):
    async with working(record), await psycopg.AsyncConnection.connect(url) as connection:
        lost = await jobs.enqueue(record, 1, connection=connection)
        await connection.rollback()
        kept = await jobs.enqueue(record, 2, connection=connection)
        await connection.commit()
        assert await kept.result() == 2
        await eventually(lambda: states() == {kept.id: "SUCCEEDED"})
    assert rows() == [2]
    with pytest.raises(JobNotFound):
        await lost.status()


async def test_enqueue_needs_no_temporal(jobs, working, url, stack, rows, queue):
    stack.temporal.crash()
    try:
        with SyncJobs.connect() as sync_jobs, psycopg.connect(url) as connection:
            for _ in range(2):
                sync_jobs.enqueue(record, 1, connection=connection, id=queue)
            with pytest.raises(JobConflict):
                sync_jobs.enqueue(record, 2, connection=connection, id=queue)
        assert (await jobs.status(queue)).state == "CREATED"
    finally:
        stack.temporal.start()
    async with working(record):
        assert await jobs.handle(queue).result() == 1
    assert rows() == [1]


@pytest.mark.parametrize("claimed", [False, True])
async def test_a_job_cancelled_in_the_outbox_never_runs(jobs, working, rows, sql, claimed):
    handle = await jobs.enqueue(record, 1)
    sql("UPDATE resilience.jobs SET claimed = %s", [claimed])
    await handle.cancel()
    async with working(record):
        with pytest.raises(JobCancelled):
            await handle.result()
    assert rows() == []


async def test_a_reconciler_that_died_after_the_start_starts_nothing_twice(
    jobs, working, rows, sql, states
):
    async with working(record):
        handle = await jobs.enqueue(record, 1)
        await eventually(lambda: states()[handle.id] == "SUCCEEDED")
        sql("UPDATE resilience.jobs SET state = 'CREATED', finished_at = NULL, check_at = now()")
        await eventually(lambda: states()[handle.id] == "SUCCEEDED")
    assert rows() == [1]


async def forget(client, id):
    request = DeleteWorkflowExecutionRequest(
        namespace=client.namespace, workflow_execution=WorkflowExecution(workflow_id=id)
    )
    await client.workflow_service.delete_workflow_execution(request)

    async def is_gone():
        try:
            await client.get_workflow_handle(id).describe()
        except RPCError:
            return True

    await eventually(is_gone, 120)


@pytest.mark.slow
async def test_the_archive_outlives_temporal_and_is_pruned(jobs, working, client, rows, states):
    async with working(record):
        good, bad = await jobs.enqueue(record, 1), await jobs.enqueue(record, -1)
        await eventually(lambda: states() == {good.id: "SUCCEEDED", bad.id: "FAILED"})
        await asyncio.gather(forget(client, good.id), forget(client, bad.id))
        assert (await good.result(), (await good.status()).result) == (1, 1)
        with pytest.raises(JobFailed, match="ValueError: negative"):
            await bad.result()
        assert [status.id async for status in jobs.list(state="FAILED")] == [bad.id]
        assert await (await bad.retry()).result() == -1
    configure(jobs={"retention": "100ms"})
    async with working(record):
        await eventually(lambda: not states())


async def test_an_id_that_run_has_used_is_a_conflict(jobs, working, rows, queue, logs):
    async with working(record):
        await (await jobs.run(record, 1, id=queue)).result()
        with pytest.raises(JobConflict):
            await (await jobs.enqueue(record, 2, id=queue)).result()
    assert (rows(), len(logs.named("outbox.conflict"))) == ([1], 1)


def test_sync_and_async_queries_can_share_a_connections_prepared_statements(configured, url):
    with SyncJobs.connect() as jobs, psycopg.connect(url) as connection:
        handle = jobs.enqueue(record, 1)
        states = {handle.status().state for _ in range(8)}
        jobs.enqueue(record, 2, connection=connection)
        assert states | {handle.status().state for _ in range(8)} == {"CREATED"}
