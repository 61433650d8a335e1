import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from resilience import (
    InvalidInput,
    JobCancelled,
    JobConflict,
    JobContext,
    JobFailed,
    JobNotFound,
    Jobs,
    JobStalled,
    SetupError,
    SyncJobs,
    Transient,
    configure,
    job,
)
from resilience._internal.sync_bridge import maybe_await, pause
from tests.jobs.making import every_kind, job_of
from tests.waiting import eventually, until


class Order(BaseModel):
    n: int
    cents: Decimal = Decimal("1.50")


@job
async def echo(order: Order) -> Order:
    """Give it back."""
    return order


async def insert(db, n=1):
    await maybe_await(db.execute("INSERT INTO t VALUES (%s)", [n]))


@every_kind
async def test_each_attempt_has_a_fresh_transaction(jobs, working, rows, logs, kind):
    @job_of(kind)
    async def charge(order: Order, db, context: JobContext) -> Order:
        await insert(db, context.attempt)
        if context.attempt < 3:
            raise ConnectionError
        return order

    async with working(charge):
        assert await (await jobs.run(charge, {"n": 7})).result() == Order(n=7)
    assert rows() == [3]
    assert [(e["event"], e["job"], e["attempt"]) for e in logs] == [
        ("retry.scheduled", "charge", 1),
        ("retry.scheduled", "charge", 2),
        ("retry.recovered", "charge", 3),
    ]


@every_kind
@pytest.mark.parametrize(("error", "runs"), [(KeyError, 1), (Transient, 3)])
async def test_a_failure_has_its_real_cause(jobs, working, kind, error, runs):
    attempts = []

    @job_of(kind, max_retries=2)
    async def doomed(secret: str, context):
        attempts.append(context.attempt)
        raise error(f"no {secret} here")

    async with working(doomed):
        handle = await jobs.run(doomed, "hunter2")
        with pytest.raises(JobFailed, match=r"no \*\*\* here") as raised:
            await handle.result()
    status = await handle.status()
    assert (status.state, status.error.type) == ("FAILED", error.__name__)
    assert (raised.value.error_type, attempts) == (error.__name__, list(range(1, runs + 1)))


@every_kind
async def test_an_outage_and_a_lost_reply_commit_once(jobs, working, proxy, rows, logs, kind):
    configure(postgres={"url": proxy.url})

    @job_of(kind, max_retries=1)
    async def charge(db):
        await insert(db)

    proxy.refuse()
    async with working(charge):
        handle = await jobs.run(charge)

        async def waiting():
            return (await handle.status()).attempt == 2

        await eventually(waiting)
        proxy.heal()
        proxy.drop_next_commit_reply(containing=b"INSERT INTO t")
        await handle.result()
    assert rows() == [1]
    assert logs.named("outage.ended")


@every_kind
async def test_an_attempt_that_times_out_is_stopped_and_retried(jobs, working, rows, logs, kind):
    @job_of(kind, timeout="300ms")
    async def slow(db, context):
        await insert(db, context.attempt)
        if context.attempt == 1:
            await maybe_await(db.execute("SELECT pg_sleep(600)"))

    async with working(slow):
        await (await jobs.run(slow)).result()
    assert rows() == [2]
    assert "past its timeout of 300ms" in logs.named("retry.scheduled")[0]["error"]


@every_kind
async def test_a_cancelled_job_stops_and_can_be_retried(jobs, working, rows, kind):
    contexts = []

    @job_of(kind)
    async def long(db, context) -> str:
        contexts.append(context)
        await insert(db)
        if len(contexts) == 1:
            await pause(600, is_async="async" in kind)
        return "done"

    async with working(long):
        handle = await jobs.run(long)
        await eventually(lambda: contexts)
        await handle.cancel()
        with pytest.raises(JobCancelled):
            await handle.result(timeout=9)
        assert (contexts[0].cancelled, rows()) == (True, [])
        again = await handle.retry()
        assert (await again.result(), rows()) == ("done", [1])
        assert (await handle.retry()).id == again.id == f"{handle.id}-retry-1"
        with pytest.raises(JobConflict, match="SUCCEEDED"):
            await again.retry()


async def test_sync_code_that_heeds_the_flag_commits_nothing(jobs, working, rows):
    @job
    def export(db, context):
        db.execute("INSERT INTO t VALUES (1)")
        context.progress(1, 4, "pages")
        context.cancellation.wait()

    async with working(export):
        handle = await jobs.run(export)

        async def progress():
            return (await handle.status()).progress

        assert vars(await eventually(progress)) == {"done": 1, "total": 4, "message": "pages"}
        await handle.cancel()
        with pytest.raises(JobCancelled):
            await handle.result()
    assert rows() == []


async def test_a_job_that_commits_as_it_is_cancelled_has_succeeded(jobs, working, rows):
    @job(timeout=5)
    async def charge(db, context):
        await jobs.cancel(context.id)
        await insert(db)

    async with working(charge):
        await (await jobs.run(charge)).result()
    assert rows() == [1]


async def test_a_delayed_job_waits_and_can_be_cancelled(jobs, working):
    async with working(echo):
        soon = await jobs.run(echo, Order(n=1), delay="1s")
        never = await jobs.run(echo, Order(n=2), delay="1h")
        assert (await never.status()).state == "QUEUED"
        await never.cancel()
        with pytest.raises(JobCancelled):
            await never.result()
        await soon.result()
    status = await soon.status()
    assert status.finished_at - status.created_at >= timedelta(seconds=1)


async def test_an_id_starts_one_job(jobs, working, queue):
    async with working(echo):
        await (await jobs.run(echo, Order(n=1), id=queue)).result()
        assert await (await jobs.run(echo, {"n": 1}, id=queue)).result() == Order(n=1)
    for other in [(echo, Order(n=2)), ("other", Order(n=1))]:
        with pytest.raises(JobConflict):
            await jobs.run(*other, id=queue)


@every_kind
@pytest.mark.parametrize(
    ("result", "words"), [("x" * 2**20, "limit is"), (object(), "stored")], ids=["large", "odd"]
)
async def test_an_unusable_result_fails_once_and_commits_nothing(
    jobs, working, rows, kind, result, words
):
    runs = []

    @job_of(kind)
    async def odd(db):
        runs.append(await insert(db))
        return result

    async with working(odd):
        with pytest.raises(JobFailed, match=words):
            await (await jobs.run(odd)).result()
    assert (len(runs), rows()) == (1, [])


async def test_a_bad_input_is_refused_by_the_caller_or_the_worker(jobs, working):
    with pytest.raises(InvalidInput, match="n: Input should be a valid integer"):
        await jobs.run(echo, {"n": "hunter2"})
    with pytest.raises(InvalidInput, match="limit is 1,048,576"):
        await jobs.run("echo", "x" * 2**20)
    async with working(echo):
        with pytest.raises(JobFailed, match="n: Input should be a valid integer") as raised:
            await (await jobs.run("echo", {"n": "hunter2"})).result()
    assert "hunter2" not in str(raised.value.__cause__.failure)


async def test_an_unknown_name_is_reported_and_can_be_cancelled(jobs, working):
    async with working(echo):
        handle = await jobs.run("ecko")
        with pytest.raises(JobStalled, match="no job or workflow named ecko"):
            await handle.result()
        await handle.cancel()
    assert (await handle.status()).state == "CANCELLED"


async def test_status_says_when_no_worker_polls(jobs, queue):
    status = await (await jobs.run(echo, Order(n=1))).status()
    assert (status.state, status.problem) == ("QUEUED", f"no worker polls the task queue {queue}")
    for ask in (jobs.status, jobs.cancel, jobs.retry, lambda id: jobs.handle(id).result()):
        with pytest.raises(JobNotFound):
            await ask("nobody")


async def test_run_rides_out_a_temporal_restart(jobs, working, stack, logs):
    configure(retry={"max_retries": 1000, "max_delay": "1s"})  # however long the server takes
    stack.temporal.crash()
    starting = asyncio.create_task(jobs.run(echo, Order(n=1)))
    try:
        await eventually(lambda: logs.named("retry.scheduled"))
    finally:
        await asyncio.to_thread(stack.temporal.start)
    async with working(echo):
        assert await (await starting).result() == Order(n=1)


async def test_the_sync_client(configured, working):
    def use():
        with SyncJobs.connect() as jobs:
            handle = jobs.run(echo, Order(n=1))
            assert handle.result(timeout=30) == Order(n=1)
            assert handle.status().result == {"n": 1, "cents": "1.50"}
            return handle.id, until(lambda: [s.id for s in jobs.list(state="succeeded")])

    async with working(echo):
        id, listed = await asyncio.to_thread(use)
    assert listed == [id]


async def test_a_quick_job_starts_eagerly_on_its_workers_client(configured, working, client):
    quick = job(timeout=1, name="quick")(lambda: "done")
    async with working(quick) as worker, Jobs.connect(worker.client) as jobs:
        handle = await jobs.run(quick)
        assert await handle.result() == "done"
    assert (await client.get_workflow_handle(handle.id).describe()).history_length == 6


@asynccontextmanager
async def lifespan():
    yield "a client"


async def test_jobs_share_what_the_lifespan_yields(jobs, working):
    configure(worker={"lifespan": f"{__name__}:lifespan"})
    shared = job(name="shared")(lambda context: context.shared)
    async with working(shared):
        assert await (await jobs.run(shared)).result() == "a client"


async def test_a_job_stays_a_plain_function():
    assert await echo(Order(n=1)) == Order(n=1)
    JobContext().progress(1)


def test_a_module_can_prefix_its_jobs(project):
    code = """
        from resilience import job
        from resilience.jobs.definition import defined
        __job_prefix__ = "billing."
        job(lambda: 1, name="charge")
        print(*(job.name for job in defined.values()))
    """
    assert project.python(code).stdout == "billing.charge\n"


@pytest.mark.parametrize(
    ("define", "words"),
    [
        (lambda: [job(name="two")(lambda *a: 0)], "given by name"),
        (lambda: [job(name="a b")(lambda: 0)], "its name"),
        (lambda: [job(name="x", timeout="soon")(lambda: 0)], "timeout should be"),
        (lambda: [job(name="x", exclusive="{n")(lambda n: 0)], "should look like"),
        (lambda: [job(exclusive="{cent}")(typed)], "did you mean cents"),
        (lambda: [echo, job(name="echo")(lambda: 0)], "both named echo"),
    ],
)
async def test_a_wrong_definition_stops_the_worker(working, define, words):
    with pytest.raises(SetupError, match=words):
        working(*define())


def typed(order: Order): ...


@every_kind
async def test_a_cancellation_that_nobody_asked_for_is_a_failure(jobs, working, kind):
    @job_of(kind)
    async def stray():
        raise asyncio.CancelledError

    async with working(stray):
        with pytest.raises(JobFailed, match="CancelledError although it was not cancelled"):
            await (await jobs.run(stray)).result(timeout=20)
