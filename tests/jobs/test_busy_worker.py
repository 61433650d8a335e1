"""A busy worker is not a dead one, and no kind of work starves another."""

import asyncio
import signal
import time
from pathlib import Path

import pytest

from resilience import JobCancelled, configure, job
from resilience.testing import LocalStack
from tests.jobs.replaying import keep_history
from tests.waiting import eventually

JOBS = """
    import asyncio, multiprocessing, os, time
    from resilience import job

    def note(n):
        with open("runs", "a") as file:
            print(n, file=file)

    @job(max_retries=0)
    async def held(n: int) -> int:
        note(n)
        while not os.path.exists(f"finish-{n}"):
            await asyncio.sleep(0.05)
        return 1 // n

    @job(max_retries=0, timeout="8s")
    async def neighbour() -> str:
        note("neighbour")
        for _ in range(30):
            await asyncio.sleep(0.1)
        return "done"

    @job(max_retries=0)
    async def blocking(seconds: float = 13) -> None:
        time.sleep(seconds)

    @job
    def crunch(n: int) -> None:
        end = time.thread_time() + 0.02
        while time.thread_time() < end:
            pass
        note(n)

    @job
    async def block(n: int) -> None:
        note(n)
        time.sleep(1)

    @job
    def spin(seconds: float) -> None:
        note(seconds)
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    @job(max_retries=0)
    def forking() -> int:
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        time.sleep(0.5)
        child.terminate()
        child.join(10)
        return child.exitcode
"""


def runs():
    return Path("runs").read_text().split() if Path("runs").exists() else []


@pytest.fixture
def worker(served):
    served.write("activities.py", JOBS)
    return served.worker()


async def test_a_job_that_blocks_the_loop_costs_no_heartbeat_and_no_timeout(worker, jobs):
    neighbour = await jobs.run("neighbour")
    await eventually(runs)
    blocking = await jobs.run("blocking")
    assert (await neighbour.result(60), await blocking.result(60)) == ("done", None)


async def test_a_job_that_times_out_before_a_blocked_worker_begins_it_runs_once(
    served, jobs, working
):
    """Another worker runs the workflows, so they notice the timeouts."""

    async def is_scheduled():
        return all([(await handle.status()).step for handle in handles])

    @job(max_retries=0)
    async def blocking(seconds: float) -> None: ...

    @job(max_retries=0)
    async def held(n: int) -> int: ...

    @job
    def crunch(n: int) -> None: ...

    served.write("activities.py", JOBS)
    async with working(blocking, held, crunch, no_remote_activities=True):
        handles = [await jobs.run(blocking, 18)]
        await eventually(is_scheduled)
        for n in range(1, 17):
            Path(f"finish-{n}").touch()
            handles.append(await jobs.run(held if n % 2 else crunch, n))
        await eventually(is_scheduled)
        served.start("worker")
        for handle in handles:
            await handle.result(90)
    assert sorted(map(int, runs())) == list(range(1, 17))


@pytest.mark.parametrize(("name", "count"), [("crunch", 5000), ("block", 80)])
async def test_a_busy_map_shows_its_progress_and_stops_when_cancelled(worker, jobs, name, count):
    async def progress():
        return (await handle.progress()).succeeded

    handle = await jobs.map(name, range(count))
    await eventually(progress, 60)
    await handle.cancel()
    with pytest.raises(JobCancelled):
        await jobs.handle(handle.id).result(60)
    assert await progress() <= len(runs()) == len(set(runs())) < count / 2


async def test_a_short_job_passes_long_ones_of_its_name_that_use_the_cpu(worker, jobs):
    for _ in range(4):
        await jobs.run("spin", 100)
    await eventually(runs)
    await (await jobs.run("spin", 0.01)).result(60)


async def test_a_childs_sigterm_ends_the_child_and_not_the_worker(worker, jobs):
    assert await (await jobs.run("forking")).result(60) == -signal.SIGTERM
    assert not worker.events("worker.stopping")


@pytest.mark.slow
async def test_an_outage_of_temporal_loses_no_attempt(project, jobs):
    """One job ends in the outage, two after it, and so do a map's items."""
    with LocalStack() as own:
        project.environment = {"RESILIENCE_TEMPORAL__ADDRESS": own.temporal.address}
        project.write("settings.toml", "[worker]\nshutdown_grace = 3")
        project.write("activities.py", JOBS)
        worker = project.worker()
        configure(temporal={"address": own.temporal.address}, postgres={})
        async with type(jobs).connect(task_queue="resilience") as jobs:
            during, after, failing, moved = [await jobs.run("held", n) for n in (1, -1, 0, 4)]
            items = await jobs.map("held", [2, 3])
            await eventually(lambda: len(runs()) == 6)
            own.temporal.stop()
            for n in (1, 2):
                Path(f"finish-{n}").touch()
            await asyncio.sleep(12)  # past the heartbeat timeout
            own.temporal.start()
            assert await during.result(60) == 1
            await asyncio.sleep(8)  # past the time that a worker has to reconnect
            for n in (-1, 0):
                Path(f"finish-{n}").touch()
            assert await after.result(60) == -1
            with pytest.raises(Exception, match="ZeroDivisionError"):
                await failing.result(60)
            project.worker()
            worker.terminate()  # one item ends within the grace, and one job does not
            Path("finish-3").touch()
            assert (await items.wait(60)).succeeded == 2
            assert await asyncio.to_thread(worker.wait, 60) == 0
            Path("finish-4").touch()
            assert await moved.result(60) == 0
            assert sorted([item.index async for item in items.results()]) == [0, 1]
            for shape, handle in [("detached", after), ("detached-fails", failing)]:
                await keep_history(shape, await jobs.temporal_client(), handle.id)
    assert sorted(map(int, runs())) == [-1, 0, 1, 2, 3, 4, 4]
    assert "WorkerLost" not in worker.output


async def test_sync_jobs_that_only_wait_overlap_widely(jobs, working):
    inside = set()

    @job(timeout=30, max_retries=0)
    def meet(n: int, context) -> None:
        inside.add(n)
        while len(inside) < 40 and not context.cancelled:
            time.sleep(0.05)

    async with working(meet):
        assert (await (await jobs.map(meet, range(40))).wait(60)).succeeded == 40


async def test_jobs_that_wait_for_a_connection_say_so_and_leave_room(jobs, working, url):
    configure(postgres={"url": url, "pool_size": 1})
    finish = asyncio.Event()

    @job
    async def report(db) -> None:
        await finish.wait()

    @job
    async def ping() -> str:
        return "pong"

    async def told():
        problems = [(await handle.status()).problem for handle in handles]
        return problems.count("waiting for a database connection") == 9

    async with working(report, ping, max_concurrent_activities=6):
        handles = [await jobs.run(report) for _ in range(10)]
        assert await (await jobs.run(ping)).result(30) == "pong"
        await eventually(told, 40)
        finish.set()
        await asyncio.gather(*(handle.result(60) for handle in handles))


async def test_a_small_map_passes_a_large_one_that_fills_the_worker(jobs, working):
    finish, begun = asyncio.Event(), []

    @job
    async def wait(n: int) -> None:
        begun.append(n)
        if n >= 0:
            await finish.wait()

    async with working(wait, max_concurrent_activities=4):
        large = await jobs.map(wait, range(100))
        await eventually(lambda: len(begun) == 4)
        assert (await (await jobs.map(wait, [-1, -2, -3])).wait(40)).succeeded == 3
        finish.set()
        assert (await large.wait(60)).succeeded == 100


async def test_exclusive_jobs_on_one_key_run_in_order(jobs, working):
    finish, order = asyncio.Event(), []

    @job(exclusive=True)
    async def append(n: int) -> None:
        order.append(n)
        await finish.wait()

    async def all_wait():
        return all([(await handle.status()).problem for handle in handles])

    async with working(append):
        first = await jobs.run(append, 0)
        await eventually(lambda: order)
        handles = [await jobs.run(append, n) for n in range(1, 15)]
        await eventually(all_wait, 40)
        finish.set()
        await asyncio.gather(*(handle.result(60) for handle in [first, *handles]))
    assert order == list(range(15))


async def test_a_job_takes_its_turn_on_a_key_that_a_map_keeps_busy(jobs, working):
    order = []

    @job(exclusive=True)
    async def append(n: int) -> None:
        order.append(n)
        await asyncio.sleep(0.05)

    async with working(append):
        items = await jobs.map(append, range(1000))
        await eventually(lambda: order)
        await (await jobs.run(append, -1)).result(60)
        await items.cancel()
        await items.wait(60)
    assert order.index(-1) < 300


async def test_outbox_rows_stay_in_the_table_while_temporal_has_a_backlog(jobs, working, sql):
    finish, begun = asyncio.Event(), []

    @job
    async def wait() -> None:
        begun.append(1)
        await finish.wait()

    for _ in range(400):
        await jobs.enqueue(wait)
    async with working(wait, max_concurrent_activities=2):
        await eventually(lambda: begun, 40)
        await asyncio.sleep(5)
        [(left,)] = sql("SELECT count(*) FROM resilience.jobs WHERE state = 'CREATED'")
        finish.set()
    assert left >= 150
