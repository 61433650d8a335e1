import time

import pytest

from resilience import JobFailed
from resilience.jobs.messages import LINEAGE_MEMO, Lineage, pack
from tests.jobs.replaying import keep_history
from tests.waiting import eventually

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
    last = served.worker()
    with pytest.raises(JobFailed, match="WorkerLost: its worker died"):
        await handle.result(timeout=60)
    [gave_up] = await eventually(lambda: last.events("retry.gave_up"))
    assert gave_up["elapsed"] > 10
    await keep_history("quick-loses-every-worker", client, handle.id)


NEIGHBOURS = """
    import os, pathlib, time
    from resilience import job

    def wait_for(name):
        while not pathlib.Path(name).exists():
            time.sleep(0.02)

    @job
    def killer():
        pathlib.Path("killer-began").touch()
        wait_for("go")
        os._exit(9)

    @job
    def neighbour(db, context) -> int:
        db.execute("INSERT INTO t VALUES (1)")
        pathlib.Path("neighbour-began").touch()
        wait_for("go")
        time.sleep(1)
        return context.attempt
"""


async def start_as_suspect(client, queue, name):
    """As if it had lost two workers already, each of which would take this test 15 s."""
    lineage = Lineage(id := f"{queue}-{name}", time.time(), attempt=3, crashes=2)
    await client.start_workflow(name, id=id, task_queue=queue, memo={LINEAGE_MEMO: pack(lineage)})
    return id


@pytest.mark.slow
@pytest.mark.parametrize("order", [("killer", "neighbour"), ("neighbour", "killer")])
async def test_a_job_does_not_fail_with_the_one_that_kills_its_workers(
    served, jobs, client, queue, rows, order
):
    served.write("activities.py", NEIGHBOURS)
    worker, ids = served.worker(), {}
    for name in order:
        ids[name] = await start_as_suspect(client, queue, name)
        await eventually((served.folder / f"{order[0]}-began").exists)

    async def is_waiting():
        return "have lost two workers" in ((await jobs.status(ids[order[1]])).problem or "")

    await eventually(is_waiting)
    assert (await jobs.status(ids[order[0]])).progress is None
    served.write("go", "")
    assert worker.wait(30) == 9
    served.worker()
    assert (await jobs.handle(ids["neighbour"]).result(timeout=90), rows()) == (3, [1])
    if order[0] == "killer":
        with pytest.raises(JobFailed, match=r"WorkerLost: its worker died .* 3 attempts"):
            await jobs.handle(ids["killer"]).result(timeout=90)
        await keep_history("suspect-is-excused", client, ids["neighbour"])
