"""Finding failed jobs, retrying them together, and ending one by force."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from temporalio import workflow

from resilience import InvalidInput, JobCancelled, JobFailed, Transient, job
from resilience.jobs.client import listing
from tests.waiting import eventually


async def listed(jobs, count, **filter):
    async def found():
        statuses = [status async for status in jobs.list(**filter)]
        return len(statuses) == count and [statuses]

    return (await eventually(found))[0]


@pytest.mark.parametrize("how", ["run", "enqueue"])
@pytest.mark.parametrize(("timeout", "retries"), [("1m", 2), ("5s", 2), ("5s", 0)])
async def test_a_failed_job_shows_its_error_attempt_and_retry(jobs, working, how, timeout, retries):
    @job(timeout=timeout, max_retries=2)
    def fail() -> None:
        raise Transient("down") if retries else ValueError("down")

    async with working(fail):
        handles = [await getattr(jobs, how)(fail)]
        for _ in range(2):
            with pytest.raises(JobFailed):
                await handles[-1].result()
            assert (await handles[-1].status()).retried_as is None
            handles.append(await handles[-1].retry())
        statuses = await listed(jobs, 3, state="failed")
    expected = {
        old.id: new and new.id for old, new in zip(handles, [*handles[1:], None], strict=True)
    }
    for status in [*statuses, await handles[0].status()]:
        assert (status.error.message, status.attempt) == ("down", retries + 1)
        assert status.retried_as == expected[status.id]


async def test_the_archive_keeps_the_attempt(jobs, working, sql):
    @job(max_retries=1)
    def fail() -> None:
        raise Transient

    async with working(fail):
        await jobs.enqueue(fail)
        await eventually(lambda: sql("SELECT FROM resilience.jobs WHERE state = 'FAILED'"))
    [status] = await listing.page(jobs._backend, listing.Filter([jobs.task_queue], ["fail"]), 9)
    assert status.attempt == 2


@pytest.mark.parametrize("how", ["run", "enqueue"])
async def test_since_and_until_bound_a_list_over_its_pages(jobs, how, monkeypatch):
    monkeypatch.setattr(listing, "PAGE", 2)
    ids, moments = [], []
    for _ in range(7):
        moments.append(datetime.now(UTC))
        await asyncio.sleep(0.01)
        ids.append((await getattr(jobs, how)("anything")).id)
        await asyncio.sleep(0.01)
    found = await listed(jobs, 5, since=moments[1], until=moments[6])
    assert [status.id for status in found] == ids[5:0:-1]
    await listed(jobs, 7, since="1h")
    await listed(jobs, 0, until="1h")
    with pytest.raises(InvalidInput, match="time zone"):
        jobs.list(since=datetime.now())


@workflow.defn
class Stubborn:
    @workflow.run
    async def run(self) -> None:
        while True:
            try:
                await workflow.wait_condition(lambda: False)
            except asyncio.CancelledError:
                if workflow.unsafe.is_read_only():
                    raise


async def test_force_ends_a_workflow_that_ignores_its_cancellation(jobs, working):
    async with working(workflows=[Stubborn]):
        handle = await jobs.run(Stubborn)
        await handle.cancel()
        await handle.cancel(force=True)
        with pytest.raises(JobCancelled):
            await handle.result()
        await handle.cancel(force=True)
        assert [status.id for status in await listed(jobs, 1, state="cancelled")] == [handle.id]


async def test_force_stops_a_maps_items(jobs, working):
    running = set()

    @job
    async def hang(n: int) -> None:
        running.add(n)
        try:
            await asyncio.Event().wait()
        finally:
            running.discard(n)

    async with working(hang):
        handle = await jobs.map(hang, range(20))
        await eventually(lambda: len(running) == 20)
        await jobs.cancel(handle.id, force=True)
        await eventually(lambda: not running)
        assert (await jobs.status(handle.id)).state == "CANCELLED"


JOBS = """
    import pathlib
    from temporalio import workflow
    from resilience import job, run_job

    @job
    def export(n: int) -> None:
        if n == 0 or not pathlib.Path("fixed").exists():
            raise ValueError

    @job
    def other() -> None:
        raise ValueError

    @workflow.defn
    class Parent:
        @workflow.run
        async def run(self) -> None:
            await run_job(export, 9)
"""


async def test_retry_failed_retries_each_once(served, jobs, queue):
    served.write("activities.py", JOBS)
    served.worker()
    for name, *input in [("export", 0), ("export", 1), ("export", 2), ("other",), ("Parent",)]:
        await jobs.run(name, *input, id=f"{queue}-{name}{input}")
    await jobs.map("export", [1], id=f"{queue}-map")
    await listed(jobs, 7, state="failed")
    served.write("fixed", "")

    def retry(*options):
        done = served.run("retry", "--failed", "--json", *options)
        assert done.returncode == 0, done.stderr
        found = {each["id"].removeprefix(f"{queue}-"): each for each in json.loads(done.stdout)}
        return [id for id, each in found.items() if each["retried_as"]], found, done.stderr

    retried, found, said = retry("--dry-run", "--since", "1d")
    assert (retried, len(found)) == ([], 5) and "skipped 1 part of a workflow" in said
    assert retry("--since", "2999-01-01")[1] == {}
    assert retry("--name", "export")[0] == ["export[0]", "export[1]", "export[2]", "map"]
    await listed(jobs, 8, state="failed")
    retried, _, said = retry()
    assert retried == ["other[]", "export[0]-retry-1"]
    assert "retried 2 of 2" in said and "skipped 4 already retried" in said
    assert "skipped 1 of your own workflows" in said
    assert retry("--name", "Parent")[0] == ["Parent[]"]
    for wrong in (["--since", "yesterday", "--failed"], ["--dry-run", "some-id"], []):
        assert served.run("retry", *wrong).returncode == 2
