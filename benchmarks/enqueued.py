"""A backlog of jobs, each enqueued by itself: from the worker's first row to its last outcome."""

import asyncio
import sys
import time

from benchmarks.contenders.our_enqueued import batched
from benchmarks.contenders.our_job import short
from benchmarks.report import compare, in_turns
from benchmarks.running import Arena, at_most

UNFINISHED = {
    "our_enqueued": "SELECT FROM resilience.jobs "
    "WHERE state = 'CREATED' OR state IN ('QUEUED', 'RUNNING') LIMIT 1",
    "procrastinate_queue": "SELECT FROM procrastinate_jobs WHERE task_name = 'job' "
    "AND status IN ('todo', 'doing') LIMIT 1",
}


async def drain(contender, count, start):
    """The worker is stopped while the backlog is made, and its start-up is not counted."""
    async with Arena(contender) as arena:
        await arena.stop_worker()
        began = time.time()
        await at_most(10, (start(arena.client, n) for n in range(count)))
        enqueuing = count / (time.time() - began)
        arena.start_worker()
        await arena.rows_reach(count)
        while arena.sql(UNFINISHED[contender]):
            await asyncio.sleep(0.02)
        ended, [(first,)] = time.time(), arena.sql("SELECT min(at) FROM rows")
        assert arena.tally(count)[:2] == (0, 0), "rows are missing or duplicated"
        return count / (ended - first.timestamp()), enqueuing


def ours(function, count, how="enqueue", note=""):
    def start(client, n):
        return getattr(client.jobs, how)(function, (n, note))

    return lambda: asyncio.run(drain("our_enqueued", count, start))


def procrastinate(count, note=""):
    def start(client, n):
        return client.app.tasks["job"].defer_async(n=n, note=note)

    return lambda: asyncio.run(drain("procrastinate_queue", count, start))


def race(title, runners, rounds):
    samples = in_turns(runners, rounds)
    for index, unit in enumerate(["drained a second", "enqueued a second"]):
        compare(title, unit, {name: [s[index] for s in runs] for name, runs in samples.items()})


def beside_procrastinate(count, rounds, size=0):
    runners = {"resilience": ours(batched, count, note="x" * size)}
    runners["Procrastinate"] = procrastinate(count, "x" * size)
    race(f"{count:,} batched jobs of {size:,} bytes", runners, rounds)


def beside_run(count):
    runners = {"resilience": ours(short, count), "through run": ours(short, count, "run")}
    race(f"{count:,} unbatched jobs", runners, 1)


CASES = {
    "batched": lambda: beside_procrastinate(10_000, 3),
    "batched-100kB": lambda: beside_procrastinate(1000, 1, 100_000),
    "batched-x10": lambda: race("100,000 batched jobs", {"resilience": ours(batched, 100_000)}, 1),
    "unbatched": lambda: beside_run(500),
    "unbatched-x10": lambda: beside_run(5000),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
