import pytest

from resilience import JobFailed
from tests.jobs.replaying import keep_history

JOBS = """
    import os, pathlib, time
    from resilience import job

    @job(timeout="10m")
    def slow(db, context) -> int:
        db.execute("INSERT INTO t VALUES (%s)", [context.attempt])
        if context.attempt == 1:
            os._exit(9)
        return context.attempt

    @job(timeout="5s", max_retries=1)
    def poison():
        os._exit(9)
"""


async def test_a_killed_workers_job_continues_elsewhere(served, jobs, client, rows):
    served.write("activities.py", JOBS)
    first = served.worker()
    handle = await jobs.run("slow")
    assert first.wait(30) == 9
    second = served.worker()
    assert (await handle.result(timeout=60), rows()) == (2, [2])
    assert second.events("retry.scheduled")[0]["error_type"] == "WorkerLost"
    await keep_history("worker-lost", client, handle.id)


@pytest.mark.slow
async def test_a_job_that_kills_every_worker_is_given_up(served, jobs, client):
    served.write("activities.py", JOBS)
    handle = await jobs.run("poison")
    for _ in range(3):  # its local attempt, then the two that are counted
        assert served.start("worker").wait(60) == 9
    served.worker()
    with pytest.raises(JobFailed, match="WorkerLost: its worker died"):
        await handle.result(timeout=60)
    await keep_history("quick-loses-every-worker", client, handle.id)
