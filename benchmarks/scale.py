"""Our own rows again: ten times the items, larger inputs, the sync twins, and a million rows."""

import asyncio
import os
import sys
from statistics import median
from time import perf_counter

from benchmarks.contenders.our_job import short_sync
from benchmarks.jobs import bulk, burst, p50, timed
from benchmarks.running import Arena
from resilience import SyncJobs

MILLION_ROWS = """
    INSERT INTO resilience.jobs
        (namespace, id, name, task_queue, state, result, created_at, due_at, finished_at)
    SELECT 'default', 'old-' || n, 'job-' || n % 10, 'bench',
        CASE WHEN n % 50 = 0 THEN 'FAILED' ELSE 'SUCCEEDED' END, 'null', at, at, at
    FROM generate_series(1, 1000000) AS n, LATERAL (SELECT now() - n * interval '1 s') AS t (at)
"""


def text(size):
    return os.urandom(size // 2).hex()


async def sync_bulk(arena, count):
    def work():
        with SyncJobs.connect(task_queue="bench") as jobs:
            assert jobs.map(short_sync, ((n, "") for n in range(count))).wait().succeeded == count

    return await timed(arena, count, asyncio.to_thread(work))


async def million_rows(arena):
    async def milliseconds(call):
        times = []
        for _ in range(15):
            started = perf_counter()
            await call()
            times.append((perf_counter() - started) * 1000)
        return f"{median(times):.0f} ms"

    async def listed():
        assert len([status async for status in jobs.list(state="FAILED")]) == 100

    async def enqueued():
        await (await jobs.enqueue(short_sync, (1, ""))).result()

    jobs = arena.client.jobs
    await enqueued()
    empty = await milliseconds(enqueued)
    await asyncio.to_thread(arena.sql, MILLION_ROWS)
    arena.sql("ANALYZE resilience.jobs")
    status = await milliseconds(lambda: jobs.status("old-765432"))
    return (
        f"status {status}, list {await milliseconds(listed)}, "
        f"enqueue to result {await milliseconds(enqueued)} ({empty} with an empty table)"
    )


CASES = {
    "map": lambda arena: bulk(arena, 10_000),
    "map-x10": lambda arena: bulk(arena, 100_000),
    "map-1kB": lambda arena: bulk(arena, 10_000, text(1000)),
    "map-100kB": lambda arena: bulk(arena, 1000, text(100_000)),
    "map-sync": lambda arena: sync_bulk(arena, 10_000),
    "one-x10": lambda arena: p50(arena, 1500),
    "burst-x10": lambda arena: burst(arena, 5000),
    "million-rows": million_rows,
}


async def run(case):
    async with Arena("our_job") as arena:
        before, peak = arena.memory, 0
        measuring = asyncio.ensure_future(CASES[case](arena))
        while not (await asyncio.wait([measuring], timeout=0.5))[0]:
            peak = max(peak, arena.memory)
        figures = measuring.result()
        if not isinstance(figures, str):
            figures = (
                f"{figures[0]:,.0f} a second" if len(figures) == 2 else f"p50 {figures[0]:.1f} ms"
            )
        print(f"  {case:14} {figures}; worker {before:.0f} MB, at most {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    print("\nAt other scales")
    for case in sys.argv[1:] or CASES:
        asyncio.run(run(case))
