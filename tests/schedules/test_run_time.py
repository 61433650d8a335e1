"""Schedules that no worker declares: made by `Jobs.schedule`, or by hand."""

import json
from datetime import time, timedelta

import pytest
from temporalio.client import (
    Schedule,
    ScheduleActionStartWorkflow,
    ScheduleIntervalSpec,
    ScheduleSpec,
)

from resilience import InvalidInput, JobConflict, JobContext, SyncJobs, job, schedule
from tests.waiting import eventually, until


@pytest.fixture
def seen():
    return []


@pytest.fixture
def report(seen):
    @job
    def report(customer: int, context: JobContext) -> int:
        seen.append((customer, context.schedule, context.previous_result))
        return customer

    return report


async def test_one_is_made_changed_and_deleted(jobs, working, report, seen):
    async with working(report):
        await jobs.schedule("report: ada/7", report, 7, every="1s")
        await eventually(lambda: (7, "report: ada/7", 7) in seen)
        await jobs.schedule("report: ada/7", "report", 8, cron="* * * * * ?", overlap="allow")
        await eventually(lambda: (8, "report: ada/7", 8) in seen)
        assert [await jobs.unschedule("report: ada/7") for _ in range(2)] == [True, False]


async def test_a_time_of_day_reaches_the_worker(jobs, working, client, report, seen, queue):
    await jobs.schedule("daily", report, 7, at=time(8), timezone="Asia/Tokyo", overlap="queue")
    async with working(report):
        await client.get_schedule_handle(f"{queue}/daily").trigger()
        assert await eventually(lambda: seen) == [(7, "daily", None)]


async def test_one_made_by_hand_starts_a_job(jobs, working, client, report, seen, queue):
    action = ScheduleActionStartWorkflow("report", 7, id=queue, task_queue=queue)
    spec = ScheduleSpec(intervals=[ScheduleIntervalSpec(timedelta(seconds=1))])
    handle = await client.create_schedule(f"by-hand-{queue}", Schedule(action, spec))
    async with working(report):
        await eventually(lambda: (7, handle.id, 7) in seen)
    await handle.delete()


@pytest.mark.parametrize(
    ("input", "keys", "message"),
    [
        ("x", {"every": "1h"}, "input of report"),
        (7, {}, "needs one of"),
        (7, {"cron": "often"}, "cron is wrong"),
        (7, {"evry": "1h"}, "did you mean every"),
        (7, {"every": "1h", "parameters": {}}, "can't have parameters"),
    ],
)
async def test_a_wrong_one_is_refused(jobs, report, input, keys, message):
    with pytest.raises(InvalidInput, match=message):
        await jobs.schedule("s", report, input, **keys)


async def test_a_declared_one_is_not_changed(jobs, working, report, client, queue):
    async with working(schedule(every="1h", input=1)(report)):
        await (await jobs.run(report, 1)).result()
    with pytest.raises(JobConflict, match="declared"):
        await jobs.schedule("report", report, 7, every="1h")
    with pytest.raises(JobConflict, match="declared"):
        await jobs.unschedule("report")


def test_the_commands_show_it_and_a_prune_leaves_it(served, configured):
    served.write("activities.py", "from resilience import job\n@job\ndef report(n: int): ...")
    with SyncJobs.connect() as jobs:
        jobs.schedule("ada", "report", 7, every="1h")

        def states():
            return [each["state"] for each in json.loads(served.run("schedules", "--json").stdout)]

        assert until(states) == ["active"]
        assert served.run("schedules", "sync", "--prune", "--json").stdout == "{}\n"
        assert served.run("schedules", "pause", "ada").returncode == 0
        jobs.schedule("ada", "report", 8, every="2h")
        assert states() == ["paused"]
        assert jobs.unschedule("ada")
