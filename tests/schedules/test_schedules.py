import asyncio
import json
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.service import RPCStatusCode
from temporalio.worker import Worker

from resilience import (
    ResiliencePlugin,
    SettingsError,
    SetupError,
    configure,
    job,
    schedule,
    settings,
)
from resilience.jobs.client.schedule_overview import overview
from resilience.jobs.scheduling.declaration import declared
from resilience.jobs.scheduling.sync import owned, sync
from tests.calling import refuse
from tests.waiting import eventually, until


@pytest.fixture
def runs():
    return []


@pytest.fixture
async def tick(runs, client, queue):
    @job(timeout=5)
    async def tick(context, step: int = 1) -> int:
        runs.append(context)
        if len(runs) == context.parameters.get("fails_at"):
            raise ValueError
        return (context.previous_result or 0) + step

    yield tick
    for name in ("s", "tick"):  # or they would go on firing under other tests
        await asyncio.gather(
            client.get_schedule_handle(f"{queue}/{name}").delete(), return_exceptions=True
        )


def declare(**keys):
    configure(schedules={"s": {"run": "tick", **keys}})


async def test_runs_see_their_schedule_and_outlive_a_failure(working, tick, runs):
    declare(every="1s", input=10, parameters={"fails_at": 2})
    async with working(tick):
        await eventually(lambda: len(runs) >= 4, 40)
    assert [run.previous_result for run in runs[:4]] == [None, 10, 10, 20]
    assert {(run.schedule, run.scheduled_at.microsecond) for run in runs} == {("s", 0)}


@pytest.mark.parametrize("overlap", ["skip", "queue", "allow"])
async def test_a_downtime_becomes_one_run(working, client, queue, tick, runs, overlap):
    declare(every="1s", overlap=overlap)
    await sync(client, declared(queue, {"tick": tick}))

    async def piled_up():
        info = (await client.get_schedule_handle(f"{queue}/s").describe()).info
        return info.num_actions + info.num_actions_skipped_overlap >= 5

    await eventually(piled_up)
    back = datetime.now(UTC)
    async with working(tick):
        await eventually(lambda: any(run.scheduled_at > back for run in runs))
    assert sum(run.scheduled_at < back for run in runs) in ((0, 1) if overlap == "allow" else (1,))


async def test_a_custom_trigger_goes_from_firing_to_firing(working, tick, runs):
    tick = schedule(trigger=lambda last: last + timedelta(seconds=3))(tick)
    for count in (1, 3):  # the second worker takes over from the first
        async with working(tick):
            await eventually(lambda: len(runs) >= count, 40)  # noqa: B023
    gaps = [(b.scheduled_at - a.scheduled_at).total_seconds() for a, b in pairwise(runs)]
    assert all(gap > 0 and gap % 3 == 0 for gap in gaps)


async def test_a_worker_runs_jobs_while_temporal_cant_answer_for_its_schedules(
    jobs, working, client, tick, logs
):
    declare(run="tick", at="2:30")
    with pytest.MonkeyPatch.context() as patch:
        refuse(patch, client, "describe_schedule", RPCStatusCode.UNAVAILABLE)
        async with working(tick, ping := job(name="ping")(lambda: "pong")):
            assert await (await jobs.run(ping)).result(30) == "pong"
            assert not logs.named("schedules.synced")
            patch.undo()
            assert (await eventually(lambda: logs.named("schedules.synced"), 60))[0]["created"] == 1


@workflow.defn
class Own:
    @workflow.run
    async def run(self, n: int) -> int:
        return n + 1


async def test_a_users_workflow_can_be_scheduled(jobs, working, client, queue, tick):
    declare(run="Own", at="2:30", input=1)
    async with working(workflows=[Own]):
        await eventually(lambda: state_of(jobs, "active"))
        await client.get_schedule_handle(f"{queue}/s").trigger()
        status = await eventually(lambda: last_run(jobs))
    assert (await jobs.status(status.last_id)).result == 2


async def state_of(jobs, state):
    return [s for s in await overview(jobs, None) if s.state == state]


async def last_run(jobs):
    return next(
        (
            s
            for s in await overview(jobs, None)
            if s.last_outcome not in (None, "QUEUED", "RUNNING")
        ),
        None,
    )


async def test_an_undeclared_schedule_runs_nothing_and_says_why(
    jobs, working, client, queue, tick, runs
):
    declare(at="2:30")
    await sync(client, declared(queue, {"tick": tick}))
    configure(schedules={})
    async with working(tick):
        await client.get_schedule_handle(f"{queue}/s").trigger()

        async def failed():
            status = await last_run(jobs)
            return status and status.last_outcome.startswith("FAILED") and status

        assert "no worker declares" in (await eventually(failed)).last_outcome
    assert runs == []


async def test_sync_writes_only_changes_and_keeps_a_pause(stack, client, queue, tick):
    async def synced(client=client, **options):
        return (await sync(client, declared(queue, {"tick": tick}), **options))["s"]

    handle = client.get_schedule_handle(f"{queue}/s")
    declare(cron="0 30 2 L * ?", timezone="Europe/Berlin", start_delay="40d")
    others = [await Client.connect(stack.temporal.address) for _ in range(3)]
    assert "created" in await asyncio.gather(*map(synced, others))
    await handle.pause(note="by hand")
    assert await synced() == "unchanged"
    described = await handle.describe()
    assert described.info.next_action_times[0] > datetime.now(UTC) + timedelta(days=39)
    assert described.info.last_updated_at is None

    declare(on={"minute": 11}, enabled=False)
    assert [await synced(dry_run=True), await synced(), await synced()] == [
        "updated",
        "updated",
        "unchanged",
    ]
    described = await handle.describe()
    assert (described.schedule.state.note, described.info.next_action_times) == ("by hand", [])
    assert described.schedule.state.paused
    assert [name async for name, _ in owned(client, "another-queue")] == []


def test_settings_overrule_code_and_the_environment_overrules_both(project, monkeypatch):
    nightly = schedule("nightly-run", at="2:30", parameters={"a": 1})(job(name="x")(lambda: None))
    project.write("settings.toml", "[schedules.nightly-run]\nevery = '1d'\nparameters = { b = 2 }")
    monkeypatch.setenv("RESILIENCE_SCHEDULES__NIGHTLY_RUN__TIMEZONE", "Asia/Kolkata")
    [found] = declared("q", {"x": nightly})
    assert found.table.parameters == {"a": 1, "b": 2}
    firing = found.trigger.next_after(datetime(2027, 1, 1, tzinfo=UTC))
    assert firing == datetime(2027, 1, 1, 18, 30, tzinfo=UTC)
    assert settings.current().origin("schedules", "nightly-run", "timezone").origin == "environment"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"run": "tock", "every": 5}, "names tock, which this worker can't run; did you mean tick"),
        ({}, "needs one of cron, every"),
        ({"every": 5, "at": "8:00"}, "has both every and at"),
        ({"every": 1.5}, "whole number of seconds"),
        ({"cron": "0 0 25 * * ?"}, r"\[schedules.s\] cron is wrong: .*hour"),
        ({"every": 5, "timezone": "Berlin"}, "timezone is wrong"),
        ({"every": 5, "input": "x"}, "input is wrong"),
    ],
)
async def test_a_wrong_schedule_stops_the_worker(working, tick, keys, words):
    with pytest.raises(SettingsError, match=words):
        declare(**keys)
        working(tick)


def test_the_commands(served):
    def ask(*arguments):
        result = served.run("schedules", *arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    served.write("activities.py", "from resilience import job\n@job\ndef tick(): ...")
    served.write("settings.toml", "[schedules.a]\nrun = 'tick'\ncron = 'EVERY_DAY'")
    assert ask("sync", "--dry-run") == ask("sync") == {"a": "created"}
    ask("pause", "a")
    [listed] = ask()
    assert (listed["state"], listed["next"][0][10:]) == ("paused", "T00:00:00Z")
    served.write("settings.toml", "")
    until(lambda: ask("sync") == {"a": "undeclared"})
    assert ask("sync", "--prune") == {"a": "deleted"}
    assert served.run("schedules", "trigger", "a").returncode == 2
    assert ask("preview", "0 0 9 L 2 ? 2096", "--timezone", "Asia/Tokyo") == [
        "2096-02-29T09:00:00+09:00"
    ]


async def test_a_retry_keeps_its_schedule(jobs, working, client, queue, tick, runs):
    declare(at="2:30", parameters={"fails_at": 1})
    async with working(tick):
        await eventually(lambda: state_of(jobs, "active"))
        await client.get_schedule_handle(f"{queue}/s").trigger()
        await (await jobs.retry((await eventually(lambda: last_run(jobs))).last_id)).result()
    assert [(run.schedule, run.parameters) for run in runs] == [("s", {"fails_at": 1})] * 2


async def test_one_schedule_on_two_task_queues_is_refused(client, tick):
    plugin = ResiliencePlugin([schedule(at="2:30")(tick)])
    Worker(client, task_queue="first", plugins=[plugin])
    with pytest.raises(SetupError, match="two task queues"):
        Worker(client, task_queue="second", plugins=[plugin])
