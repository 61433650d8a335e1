"""The same job through each of our interfaces, to its result: one at a time, and 50 at a time."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median
from time import perf_counter

import httpx

from benchmarks.contenders import our_paths as ours
from benchmarks.contenders.our_job import short, short_sync
from benchmarks.running import Arena, at_most
from resilience import SyncJobs
from resilience.api import create_app


def paths(jobs, sync, threads, http):
    def through(start, job):
        async def call(row):
            await (await start(job, row)).result()

        return call

    def posted(name):
        async def call(row):
            location = (await http.post(f"/v1/jobs/{name}", json=row)).headers["location"]
            pause = 0.02
            while (await http.get(location)).json()["state"] != "SUCCEEDED":
                await asyncio.sleep(pause := 1.5 * pause)

        return call

    async def in_a_thread(row):
        await asyncio.wrap_future(threads.submit(lambda: sync.run(short_sync, row).result()))

    return {
        "quick": through(jobs.run, short),
        "default": through(jobs.run, ours.ordinary),
        "SyncJobs": in_a_thread,
        "run_job": through(jobs.run, ours.Parent),
        "enqueue": through(jobs.enqueue, short),
        "batched": through(jobs.enqueue, ours.batched),
        "HTTP": posted("served"),
        "HTTP-batched": posted("served_batched"),
        "AsyncSession": through(jobs.run, ours.on_async_session),
        "Session": through(jobs.run, ours.on_session),
        "asyncpg": through(jobs.run, ours.on_asyncpg),
        "uses": through(jobs.run, ours.with_a_limit),
    }


async def measure(arena, calls, chosen):
    numbers = count()

    async def timed(call, note):
        started = perf_counter()
        await call((next(numbers), note))
        return (perf_counter() - started) * 1000

    for name, call in calls.items():
        if name not in (chosen or [name]):
            continue
        figures = []
        for note, alone, together in (("", 40, 300), (os.urandom(50_000).hex(), 15, 100)):
            p50 = median([await timed(call, note) for _ in range(alone)])
            started = perf_counter()
            await at_most(50, (timed(call, note) for _ in range(together)))
            figures.append(f"{p50:6.1f} ms {together / (perf_counter() - started):5.0f}/s")
        print(f"  {name:14} {'   '.join(figures)}", flush=True)
    assert arena.tally(next(numbers))[:2] == (0, 0), "rows are missing or duplicated"


async def main(chosen):
    os.environ["RESILIENCE_RESOURCES__LIMITED__CONCURRENCY"] = "20"
    print("\nEach path: p50 in ms and jobs a second, with no input to speak of and with 100 kB")
    async with Arena("our_paths") as arena:
        transport = httpx.ASGITransport(create_app([ours.served, ours.served_batched]))
        http = httpx.AsyncClient(transport=transport, base_url="http://localhost")
        sync = arena.enter_context(SyncJobs.connect(task_queue="bench"))
        threads = arena.enter_context(ThreadPoolExecutor(50))
        await measure(arena, paths(arena.client.jobs, sync, threads, http), chosen)
    async with Arena("our_django") as arena:
        await measure(arena, {"Django": lambda row: arena.client.run(*row)}, chosen)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
