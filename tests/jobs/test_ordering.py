"""Queues, priority and fairness."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from temporalio import activity
from temporalio.service import RPCError
from temporalio.worker import Worker

from resilience import (
    InvalidInput,
    JobFailed,
    ResiliencePlugin,
    SetupError,
    configure,
    job,
    schedule,
)
from resilience.api import create_app
from resilience.cli.checkup import ordering
from resilience.jobs.definition import Job
from resilience.jobs.outbox.lanes import Lanes
from tests.waiting import eventually

ONE_SLOT = {"max_concurrent_activities": 1}


def where():
    info = activity.info()
    return [info.task_queue, info.priority.priority_key, info.priority.fairness_key]


@pytest.fixture
def side(queue):
    return f"{queue}-side"


@pytest.fixture
def report(side):
    @job(queue=side, priority=2, fairness="tenant:{tenant}", http=True)
    async def report(tenant: str) -> list:
        if tenant == "bad" and not report.seen:
            report.seen.append(1)
            raise ValueError
        return where()

    report.seen = []
    return report


@pytest.fixture
async def both(report, working, client, side):
    async with (
        working(report),
        Worker(client, task_queue=side, plugins=[ResiliencePlugin([report])]),
    ):
        yield


@pytest.mark.parametrize("how", ["run", "enqueue"])
async def test_a_jobs_options_hold_and_its_retry_keeps_them(jobs, both, report, side, how):
    start = getattr(jobs, how)
    assert await (await start(report, "a")).result() == [side, 2, "tenant:a"]
    failed = await start(report, "bad", priority=5)
    with pytest.raises(JobFailed):
        await failed.result()
    assert await (await failed.retry()).result() == [side, 5, "tenant:bad"]
    await eventually(lambda: _count(jobs.list(name="report"), 3))


async def _count(statuses, count):
    return len([status async for status in statuses]) == count


async def test_they_hold_by_name_in_a_map_and_over_http(jobs, both, report, side):
    assert await (await jobs.run("report", "a")).result() == [side, 2, "tenant:a"]
    one, mixed = await jobs.map(report, ["a"], priority=1), await jobs.map(report, ["a", "b"])
    assert [each.result async for each in one.results()] == [[side, 1, "tenant:a"]]
    assert [each.result async for each in mixed.results()] == [[side, 2, mixed.id]] * 2
    transport = httpx.ASGITransport(create_app([report]))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
        id = (await http.post("/v1/jobs/report?priority=1", json="c")).json()["id"]
        assert await jobs.handle(id).result() == [side, 2, "tenant:c"]
        assert (await http.get(f"/v1/jobs/{id}")).json()["state"] == "SUCCEEDED"
        assert [each["id"] for each in (await http.get("/v1/jobs")).json()["jobs"]] == [id]


async def test_a_key_that_temporal_would_refuse_becomes_a_digest(jobs, both, report):
    keys = [(await (await jobs.enqueue(report, t)).result())[2] for t in ("é" * 40, "\0", "\0\0")]
    assert len(set(keys)) == 3 and all(len(key) == 32 for key in keys)


async def test_a_schedule_fires_once_on_its_jobs_queue_and_a_step_goes_to_its_own(
    jobs, working, client, queue, side, report
):
    @job
    async def first() -> list:
        return where()

    schedule(every="1h", input="a")(report)
    configure(
        units={"unit": {"steps": [{"job": "first"}, {"job": "report"}]}},
        schedules={"nightly": {"run": "unit", "every": "1h", "input": "b"}},
    )
    helper = Worker(client, task_queue=side, plugins=[ResiliencePlugin([report])])
    async with working(first, report), helper:
        results = []
        for name in ("report", "nightly"):
            handle = client.get_schedule_handle(f"{queue}/{name}")
            await eventually(lambda h=handle: _triggered(h))
            [action] = await eventually(lambda h=handle: _actions(h))
            results.append(await jobs.handle(action.action.workflow_id).result(20))
        assert not await _triggered(client.get_schedule_handle(f"{side}/report"))
    assert results[0] == [side, 2, "tenant:a"]
    assert (results[1]["first"][0], results[1]["report"]) == (queue, [side, 2, "tenant:b"])


async def _triggered(handle):
    try:
        await handle.trigger()
    except RPCError:
        return False
    return True


async def _actions(handle):
    return (await handle.describe()).info.recent_actions


@pytest.mark.parametrize(("how", "backlog"), [("run", 60), ("enqueue", 600)])
@pytest.mark.parametrize("option", ["priority", "fairness"])
async def test_a_job_passes_a_backlog(jobs, working, how, backlog, option):
    ran = []

    @job(**{"fairness": "{tenant}"} if option == "fairness" else {})
    async def work(tenant: str) -> None:
        ran.append(tenant)
        await asyncio.sleep(0.2)

    start = getattr(jobs, how)
    for _ in range(backlog):
        await start(work, "large")
    async with working(work, **ONE_SLOT):
        await eventually(lambda: len(ran) > 3)
        handle = await start(work, "small", priority=1 if option == "priority" else None)
        before = len(ran)
        await handle.result(60)
    assert ran.index("small") - before < 25


async def test_the_outbox_takes_lanes_in_order_and_in_turn(jobs, queue):
    @job(fairness="{tenant}")
    def work(tenant: str) -> None: ...

    for tenant, priority in [("z", 5), *[("a", 3)] * 5, ("b", 3), ("b", 3), ("c", None), ("y", 1)]:
        await jobs.enqueue(work, tenant, priority=priority)

    lanes = Lanes(jobs._backend.table, queue, "work")

    async def claim(limit, **options):
        return "".join(json.loads(row["input"]) for row in await lanes.claim(limit, **options))

    assert await claim(9, last_priority=2) == "y"
    assert [await claim(1), await claim(1), await claim(1)] == ["a", "b", "c"]
    assert await claim(9) == "z"
    assert await claim(4) == "aab"
    assert await claim(9, each=1) == "a"


async def test_at_is_a_moment_with_a_zone(jobs):
    moment = datetime.now(UTC) + timedelta(hours=1)
    handle = await jobs.run("anything", at=moment)
    described = await (await jobs.temporal_client()).get_workflow_handle(handle.id).describe()
    assert abs(described.execution_time - moment) < timedelta(seconds=5)
    await jobs.run("anything", at=moment - timedelta(days=1))
    for wrong, message in [
        ({"at": datetime.now()}, "time zone"),
        ({"at": moment, "delay": 1}, "not both"),
        ({"priority": 0}, "from 1"),
        ({"priority": True}, "from 1"),
        ({"priority": 1.0}, "from 1"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            await jobs.enqueue("anything", **wrong)
    with pytest.raises(TypeError, match="prority is not an option"):
        await jobs.run("anything", prority=1)


@pytest.mark.parametrize("options", [{"priority": 9}, {"queue": ""}, {"fairness": "{tenat}"}])
def test_a_wrong_option_is_refused_before_a_job_runs(options):
    def work(tenant: int, n: int) -> None: ...

    with pytest.raises(SetupError, match=next(iter(options))):
        Job.of(job(**options)(work)).check()


def test_check_says_where_a_server_may_ignore_them(report):
    found = [
        (f.subject, f.verdict) for v in ("1.28.1", "1.31.0") for f in ordering([Job.of(report)], v)
    ]
    assert [verdict for _, verdict in found] == ["warning", "warning", "ok", "warning"]


JOBS = """
    import contextlib, os
    from temporalio import activity
    from resilience import job

    SIDE = os.environ["RESILIENCE_TEMPORAL__TASK_QUEUE"] + "-side"

    @contextlib.contextmanager
    def lifespan():
        print("entered the lifespan", flush=True)
        yield

    @job
    def plain() -> str:
        return activity.info().task_queue

    @job(queue=SIDE)
    def routed() -> list:
        return [activity.info().task_queue, activity.info().priority.priority_key]
"""


def test_the_worker_serves_the_queues_of_its_jobs_or_just_one(served, queue, side):
    served.write("activities.py", JOBS)
    served.environment["RESILIENCE_WORKER__LIFESPAN"] = "activities:lifespan"
    assert f"did you mean {side}?" in served.run("worker", "--queue", f"{side}s").stderr
    only = served.worker("--queue", side)
    assert json.loads(served.run("run", "routed", "--priority", "1", "--wait").stdout) == [side, 1]
    waiting = served.run("run", "plain").stdout.strip()
    assert f"no worker polls the task queue {queue}" in served.run("status", waiting).stdout
    only.terminate()
    assert only.wait() == 0
    worker = served.worker()
    assert json.loads(served.run("run", "routed", "--wait").stdout)[0] == side
    assert json.loads(served.run("run", "plain", "--wait").stdout) == queue
    assert worker.output.count("entered the lifespan") == 1
    assert "routed" in served.run("list").stdout
