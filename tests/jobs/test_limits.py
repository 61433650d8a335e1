"""What is within the documented limits works, and a job's status is true."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import ScheduleBackfill, ScheduleOverlapPolicy
from temporalio.service import RPCError

from resilience import (
    JobCancelled,
    JobFailed,
    JobNotFound,
    RawJson,
    Transient,
    configure,
    job,
)
from resilience.jobs.map import protocol
from resilience.jobs.map.shards import shard_id
from resilience.jobs.map.uploading import manifest_of
from resilience.telemetry.redaction import MAX_MESSAGE
from tests.jobs.making import every_kind, job_of
from tests.waiting import eventually

LARGE = "x" * 1_048_500


@pytest.fixture
async def schedule(client, queue):
    yield (handle := client.get_schedule_handle(f"{queue}/s"))
    await handle.delete()


def test_a_shards_results_fit_in_a_history_even_if_escaping_doubles_them():
    assert 2 * protocol.MAX_ITEMS * protocol.MAX_RESULT < 0.8 * 50 * 2**20
    assert 12 * protocol.MAX_BRIEF_ITEMS * MAX_MESSAGE < 0.8 * 50 * 2**20  # if every item fails


async def test_a_map_waits_for_a_worker_that_has_its_job(jobs, working, client):
    async def deferrals():
        shard = client.get_workflow_handle(shard_id(manifest.prefix, 0))
        pending = (await shard.describe()).raw_description.pending_activities
        return pending and pending[0].attempt > 11

    async with working(job(name="other")(lambda: None)):
        handle = await jobs.map("double", range(3))
        manifest = await manifest_of(jobs._backend, handle.id)
        await eventually(deferrals, 60)
    async with working(job(name="double")(lambda n: 2 * n)):
        assert (await handle.wait(60)).succeeded == 3


async def test_a_map_is_retried_after_its_successes_have_expired(jobs, working, client):
    broken = {15}

    @job
    async def send(n: int) -> float:
        return 1 / (n not in broken)

    async def expire(number):
        id = shard_id((await manifest_of(jobs._backend, handle.id)).prefix, number)
        execution = WorkflowExecution(workflow_id=id)
        request = DeleteWorkflowExecutionRequest(namespace="default", workflow_execution=execution)
        await client.workflow_service.delete_workflow_execution(request)
        with pytest.raises(RPCError, match="not found"):
            await eventually(lambda: is_gone(id), 120)

    async def is_gone(id):
        return not await client.get_workflow_handle(id).describe()

    async with working(send):
        handle = await jobs.map(send, range(16))
        await handle.wait(30)
        await expire(0)
        broken.clear()
        assert [item.index async for item in handle.failures()] == [15]
        with pytest.raises(JobNotFound, match="no longer retains"):
            [item async for item in handle.results()]
        again = await (await handle.retry()).wait(30)
    assert (again.total, again.succeeded) == (1, 1)


@pytest.mark.parametrize("overlap", ["skip", "allow"])
async def test_a_schedule_passes_on_a_result_at_the_limit(working, schedule, overlap):
    seen = []

    @job
    async def echo(text: str, context) -> str:
        seen.append(context.previous_result == text)
        return text

    configure(schedules={"s": {"run": "echo", "every": "2s", "input": LARGE, "overlap": overlap}})
    async with working(echo):
        await eventually(lambda: seen.count(True) >= 2, 60)
    assert seen[0] is False


async def test_a_backfill_runs_every_firing(working, schedule):
    days = set()

    @job
    async def close_day(context) -> None:
        days.add(context.scheduled_at.date())

    configure(schedules={"s": {"run": "close_day", "at": "3:00", "overlap": "allow"}})
    end = datetime.now(UTC).replace(hour=0, minute=0)
    async with working(close_day):
        await eventually(lambda: exists(schedule))
        await schedule.backfill(
            ScheduleBackfill(end - timedelta(3), end, ScheduleOverlapPolicy.ALLOW_ALL)
        )
        await eventually(lambda: days >= {(end - timedelta(n)).date() for n in (1, 2, 3)}, 40)


async def exists(schedule):
    return not isinstance(
        (await asyncio.gather(schedule.describe(), return_exceptions=True))[0], RPCError
    )


async def test_max_elapsed_holds_when_a_large_input_makes_the_workflow_continue_as_new(
    jobs, working
):
    @job(max_elapsed="8s", max_retries=1000, initial_delay="300ms", strategy="constant")
    async def upload(blob: str) -> None:
        raise Transient("the store is down")

    async with working(upload):
        with pytest.raises(JobFailed, match="the store is down"):
            await (await jobs.run(upload, LARGE)).result(60)


async def test_a_unit_with_a_large_input_outlasts_the_history_limit(jobs, working, client):
    calls = []

    def step(name, fails):
        async def body(blob: str, context) -> dict[str, str]:
            calls.append(name)
            if context.attempt <= fails:
                raise Transient("not yet")
            return {name: "a,\nb"}

        return job(name=name, max_retries=min(fails, 8) - (name == "b"), strategy="constant")(body)

    steps = [{"job": "a"}, {"job": "b", "continue_on_error": True}, {"job": "c"}]
    configure(units={"u": {"steps": steps}})
    async with working(step("a", 0), step("b", 1), step("c", 8)):
        handle = await jobs.run("u", LARGE)
        result = await handle.result(90)
    error = {"type": "Transient", "message": "not yet"}
    assert result == {"a": {"a": "a,\nb"}, "b": {"error": error}, "c": {"c": "a,\nb"}}
    assert calls == ["a", "b", *"c" * 9]
    described = await client.get_workflow_handle(handle.id).describe()
    assert described.raw_info.history_size_bytes < 7 * 2**20


async def test_a_terminated_job_has_failed_and_the_list_shows_why(jobs, client):
    handle = await jobs.run("anything")
    await client.get_workflow_handle(handle.id).terminate(reason="too large")
    with pytest.raises(JobFailed, match="too large") as raised:
        await handle.result(20)
    assert not isinstance(raised.value, JobCancelled)

    async def listed():
        return [status.error.type async for status in jobs.list(state="FAILED")]

    assert await eventually(listed) == ["TerminatedError"]
    assert [status async for status in jobs.list(state="CANCELLED")] == []


@every_kind
async def test_the_status_in_a_backoff_has_the_attempt_and_the_error(jobs, working, kind):
    @job_of(kind, initial_delay="1m")
    async def pay() -> None:
        raise ConnectionError("the bank hung up " + "é" * 500)

    async def in_backoff():
        return (status := await handle.status()).problem and "failed" in status.problem and status

    async with working(pay):
        handle = await jobs.run(pay)
        status = await eventually(in_backoff)
    assert (status.step, status.attempt) == ("pay", 1)
    assert status.problem.startswith(
        "attempt 1 of pay failed with ConnectionError: the bank hung up"
    )


async def test_raw_json_is_sent_as_it_is(jobs, working):
    @job
    async def double(n: int) -> int:
        return 2 * n

    async with working(double):
        assert await (await jobs.run(double, RawJson("21"))).result(30) == 42
        handle = await jobs.map(double, [RawJson("4", index=7)])
        assert [(item.index, item.result) async for item in handle.outcomes()] == [(7, 8)]
