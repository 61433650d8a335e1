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


async def drain(contender, count, start, *, to_last_row=False):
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
        ended = arena.tally(count)[2] if to_last_row else ended
        return count / (ended - first.timestamp()), enqueuing


async def through_run(count):
    """A backlog in Temporal has had its starts already, so here the worker runs while they are made."""
    async with Arena("our_enqueued") as arena:
        began = time.time()
        await at_most(50, (arena.client.jobs.run(short, (n, "")) for n in range(count)))
        starting = count / (time.time() - began)
        await arena.rows_reach(count)
        return count / (arena.tally(count)[2] - began), starting


def ours(function, count, note="", **options):
    def start(client, n):
        return client.jobs.enqueue(function, (n, note))

    return lambda: asyncio.run(drain("our_enqueued", count, start, **options))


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
    runners = {
        "resilience": ours(short, count, to_last_row=True),
        "through run": lambda: asyncio.run(through_run(count)),
    }
    race(f"{count:,} unbatched jobs", runners, 1)


CASES = {
    "batched": lambda: beside_procrastinate(10_000, 3),
    "batched-100kB": lambda: beside_procrastinate(1000, 1, 100_000),
    "batched-x10": lambda: race("100,000 batched jobs", {"resilience": ours(batched, 100_000)}, 1),
    "unbatched": lambda: beside_run(300),
    "unbatched-x10": lambda: beside_run(3000),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
