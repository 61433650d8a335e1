from datetime import timedelta

import pytest
from pydantic import BaseModel
from temporalio import workflow

from resilience import JobConflict, JobNotFound, bookmark
from tests.waiting import eventually


class Approval(BaseModel):
    by: str


@workflow.defn
class Approving:
    @workflow.run
    async def run(self, timeout: float = 600) -> Approval | None:
        await bookmark("first")
        try:
            return await bookmark("approval", Approval, timeout=timeout)
        except TimeoutError:
            return None


@pytest.fixture
async def worker(working):
    async with working(workflows=[Approving]):
        yield


async def waits_at(handle, name, problem=None):
    async def shown():
        status = await handle.status()
        return status.bookmarks == (name,) and (not problem or problem in (status.problem or ""))

    await eventually(shown)


async def test_the_first_payload_wins_even_if_early(jobs, working):
    handle = await jobs.run(Approving)
    for name in ("ann", "bob"):
        await handle.resume("approval", Approval(by=name))
    async with working(workflows=[Approving]):
        await waits_at(handle, "first")
        await handle.resume("first")
        assert await handle.result() == Approval(by="ann")
    with pytest.raises(JobConflict, match="already succeeded"):
        await handle.resume("approval", Approval(by="cy"))
    with pytest.raises(JobNotFound):
        await jobs.resume("nobody", "approval")


async def test_an_invalid_payload_is_reported_and_spends_nothing(jobs, worker):
    handle = await jobs.run(Approving)
    await handle.resume("first")
    await waits_at(handle, "approval")
    await handle.resume("approval", {"who": "ann"})
    await waits_at(handle, "approval", problem="by: Field required")
    await handle.resume("approval", {"by": "ann"})
    assert await handle.result() == Approval(by="ann")


async def test_a_delayed_payload_arrives_when_it_is_due(jobs, worker):
    handle = await jobs.run(Approving)
    await handle.resume("first", delay="1s")
    await handle.resume("approval", Approval(by="default"), delay="1h")
    await waits_at(handle, "approval")
    await handle.resume("approval", Approval(by="ann"))
    assert await handle.result() == Approval(by="ann")
    status = await handle.status()
    assert status.finished_at - status.created_at >= timedelta(seconds=1)


async def test_a_bookmark_times_out(jobs, worker):
    handle = await jobs.run(Approving, 0.05)
    await handle.resume("first")
    assert await handle.result() is None


async def test_an_answer_beats_a_default_that_fell_due_before_either_was_read(jobs, worker):
    handle = await jobs.run(Approving)
    await handle.resume("approval", Approval(by="default"), delay="2s")
    await handle.resume("approval", Approval(by="ann"))
    await handle.resume("first", delay="2.5s")
    assert await handle.result() == Approval(by="ann")
