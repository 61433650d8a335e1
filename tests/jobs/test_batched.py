"""`@job(batch=True)`. `tests/promises` also runs each promise on it."""

import asyncio
from collections import Counter
from uuid import UUID, uuid4

import httpx
import pytest
from pydantic import BaseModel, Field
from temporalio.api.common.v1 import Payload
from temporalio.client import Client

from resilience import (
    JobCancelled,
    JobConflict,
    JobContext,
    JobFailed,
    Progress,
    RetryLater,
    Transient,
    configure,
    job,
)
from resilience.api import create_app
from resilience.jobs.messages import ROWS
from resilience.jobs.outbox.lanes import Lanes
from resilience.jobs.request import Submission
from resilience.jobs.runtime import rows as batching
from resilience.jobs.target import NO_INPUT
from tests.waiting import eventually


@job(batch=True, http=True)
async def record(n: int, db) -> int:
    await db.execute("INSERT INTO t VALUES (%s)", [n])
    return n


@pytest.fixture
def workflows(client, queue):
    async def by_type():
        return Counter(
            [w.workflow_type async for w in client.list_workflows(f"TaskQueue = '{queue}'")]
        )

    return by_type


async def test_many_share_an_activity_and_each_keeps_its_id_and_result(
    jobs, working, rows, workflows, queue, stack
):
    handles = [await jobs.enqueue(record, n, id=f"{queue}-{n}") for n in range(500)]
    other = await Client.connect(stack.temporal.address)
    async with working(record), working(record, client=other):
        assert [await handle.result(60) for handle in handles] == list(range(500))
        assert await (await jobs.run(record, 7, id=f"{queue}-7")).result() == 7
        with pytest.raises(JobConflict):
            await jobs.run(record, 8, id=f"{queue}-7")
        status = await jobs.status(f"{queue}-9")
        assert (status.state, status.result, status.attempt) == ("SUCCEEDED", 9, 1)
        assert await jobs.handle(f"{queue}-9", record).result() == 9
    assert rows() == list(range(500))
    assert (await eventually(workflows)).keys() == {ROWS}
    assert len([status async for status in jobs.list(limit=None)]) == 500


async def test_over_http_and_by_name(jobs, working, rows):
    transport = httpx.ASGITransport(create_app([record]))
    async with working(record), httpx.AsyncClient(transport=transport) as http:
        id = (await http.post("http://localhost/v1/jobs/record", json=1)).json()["id"]
        assert await jobs.handle(id).result() == 1
        assert (await http.get(f"http://localhost/v1/jobs/{id}")).json()["result"] == 1
        with pytest.raises(JobFailed, match="InvalidInput"):
            await (await jobs.enqueue("record", "x")).result()


async def test_slow_failing_and_waiting_jobs_hold_no_other_back(jobs, working, workflows):
    configure(resources={"tenant": {"concurrency": 1}})

    @job(batch=True, initial_delay="1h", uses="tenant:{tenant}")
    async def work(kind: str, tenant: str, context: JobContext) -> None:
        if kind == "slow":
            context.progress(1, 2)
            await asyncio.Event().wait()
        errors = {
            "retries": Transient("down"),
            "later": RetryLater("1h"),
            "fails": ValueError("\0"),
        }
        if kind in errors:
            raise errors[kind]

    async def enqueue(kind, tenant=None):
        return await jobs.enqueue(work, {"kind": kind, "tenant": tenant or uuid4().hex})

    async def shows(handle, problem):
        status = await handle.status()
        return problem in (status.problem or "") and status

    slow, *behind = [await enqueue("slow", "one") for _ in range(200)]
    retries, later, fails, quick = [
        await enqueue(k) for k in ("retries", "later", "fails", "quick")
    ]
    delayed = await jobs.enqueue(work, {"kind": "quick", "tenant": "x"}, delay="1h")
    async with working(work):
        await quick.result(30)
        with pytest.raises(JobFailed, match="ValueError"):
            await fails.result()
        status = await eventually(lambda: shows(retries, "attempt 1 of work failed with Transient"))
        assert (status.state, status.attempt) == ("RUNNING", 1)
        await eventually(lambda: shows(later, "tried again in 3600 s"))
        for handle in (behind[0], behind[-1]):
            await eventually(lambda h=handle: shows(h, "its turn at tenant"))
        assert (await slow.status()).progress == Progress(1, 2)
        assert (await delayed.status()).state == "QUEUED"
        running = [each async for each in jobs.list(state="running", limit=None)]
        assert {slow.id, retries.id} <= {each.id for each in running}
        for handle in (retries, later, delayed, behind[0], behind[-1], slow):
            await handle.cancel()
            with pytest.raises(JobCancelled):
                await handle.result(10)
    assert (await workflows()).keys() == {ROWS}


async def test_a_backlog_of_one_job_holds_up_no_other_job_nor_an_urgent_one(jobs, working, rows):
    ran = []

    @job(batch=True)
    async def slow(n: int) -> None:
        ran.append(n)
        await asyncio.sleep(0.2)

    for n in range(400):
        await jobs.enqueue(slow, n)
    async with working(slow, record, max_concurrent_activities=4):
        await eventually(lambda: ran)
        await (await jobs.enqueue(record, 1)).result()
        await (await jobs.enqueue(slow, -1, priority=1)).result()
    assert len(ran) < 100


class Stamped(BaseModel):
    key: UUID = Field(default_factory=uuid4)


async def test_a_retry_keeps_its_generated_defaults_checkpoint_and_delay(jobs, working):
    seen = []

    @job(batch=True, max_retries=1)
    def work(input: Stamped, context: JobContext) -> None:
        seen.append((input.key, context.attempt, context.last_checkpoint))
        context.checkpoint(len(seen))
        if len(seen) < 3:
            raise Transient

    async with working(work):
        handle = await jobs.enqueue("work", {}, delay=0.5)
        with pytest.raises(JobFailed):
            await handle.result()
        await (again := await handle.retry()).result()
        status = await handle.status()
    assert (status.attempt, status.retried_as) == (2, again.id)
    assert (status.finished_at - status.created_at).total_seconds() > 0.5
    assert seen == [(seen[0][0], 1, None), (seen[0][0], 2, 1), (seen[0][0], 1, 2)]


@pytest.mark.parametrize("why", ["headers", "claimed", "no retries"])
async def test_some_get_a_workflow_of_their_own(jobs, working, workflows, sql, why):
    @job(batch=True, max_retries=0 if why == "no retries" else 5)
    def work() -> int:
        return 7

    submission = Submission.of(work, NO_INPUT, {})
    submission.headers.update({"tenant": Payload(data=b"a")} if why == "headers" else {})
    await jobs._backend.enqueue(submission)
    sql("UPDATE resilience.jobs SET claimed = %s", [why == "claimed"])
    async with working(work):
        assert await jobs.handle(submission.id).result(20) == 7
        await eventually(lambda: sql("SELECT FROM resilience.jobs WHERE state = 'SUCCEEDED'"))
    assert (await workflows())["work"] == 1


async def test_a_shutdown_gives_rows_back_and_a_new_batch_takes_over(
    jobs, working, workflows, monkeypatch
):
    monkeypatch.setattr(batching, "CLAIM_FOR", 0.3)
    began, finish = [], asyncio.Event()

    @job(batch=True)
    async def work(n: int, context: JobContext) -> int:
        began.append(n)
        await finish.wait()
        return context.attempt

    handles = []
    async with working(work):
        for n in range(3):
            handles.append(await jobs.enqueue(work, n))
            await eventually(lambda n=n: n in began)
            await asyncio.sleep(0.4)
    finish.set()
    async with working(work):
        assert [await handle.result(20) for handle in handles] == [1, 1, 1]
    kinds = await workflows()
    assert kinds.keys() == {ROWS} and kinds[ROWS] > 2


@pytest.mark.slow
async def test_a_killed_workers_jobs_go_on_and_commit_once(served, jobs, rows, workflows):
    served.write(
        "activities.py",
        """
        import asyncio
        from resilience import job

        @job(batch=True)
        async def record(n: int, db) -> int:
            await db.execute("INSERT INTO t VALUES (%s)", [n])
            await asyncio.sleep(0.05)
            return n
        """,
    )
    handles = [await jobs.enqueue(record, n) for n in range(400)]
    worker = served.worker()
    await eventually(lambda: len(rows()) > 20)
    worker.kill()
    served.worker()
    assert [await handle.result(60) for handle in handles] == list(range(400))
    assert rows() == list(range(400))
    assert 0 < (await workflows())["record"] < 200


async def test_a_claim_whose_answer_is_lost_strands_no_row(
    jobs, working, rows, monkeypatch, workflows
):
    claim, lost = Lanes.claim, []

    async def losing_the_first(self, *args, **options):
        if (claimed := await claim(self, *args, **options)) and not lost:
            lost.append(claimed)
            raise ConnectionResetError
        return claimed

    monkeypatch.setattr(Lanes, "claim", losing_the_first)
    handle = await jobs.enqueue(record, 1)
    async with working(record):
        assert await handle.result(20) == 1
    assert (len(lost), rows(), (await handle.status()).attempt) == (1, [1], 1)
    assert "record" not in await workflows()
