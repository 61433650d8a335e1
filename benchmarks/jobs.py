"""Jobs a second, and the time that one takes. Arguments choose cases: `bulk latency`."""

import asyncio
import sys
import time
from functools import partial
from statistics import median

import psutil

from benchmarks.report import compare, in_turns
from benchmarks.running import Arena, at_most, cpu_seconds

ROUNDS = 3
NAMES = {
    "our_job": "quick job",
    "our_default_job": "default job",
    "our_standalone": "our standalone activity",
    "temporal_decorated": "decorated activity",
    "temporal": "Temporal",
    "standalone": "standalone activity",
    "dbos_queue": "DBOS",
    "procrastinate_queue": "Procrastinate",
}


async def timed(arena, count, work):
    """Items a second, and milliseconds of CPU for each, once the table shows that all was done."""
    started, cpu = time.time(), cpu_seconds()
    await work
    await arena.rows_reach(count)
    figures = count / (time.time() - started), (cpu_seconds() - cpu) / count * 1000
    assert arena.tally(count)[:2] == (0, 0), "rows are missing or duplicated"
    return figures


async def p50(arena, count=150, note=""):
    times = []
    for n in range(count):
        started = time.perf_counter()
        await arena.client.run(n, note)
        times.append(time.perf_counter() - started)
    assert arena.tally(count)[:2] == (0, 0)
    return [median(times) * 1000]


async def bulk(arena, count=10_000, note=""):
    async def through_to_the_outcomes():
        await arena.client.start(range(count), note)
        if arena.contender == "our_job":
            assert await arena.client.failed() == 0

    return await timed(arena, count, through_to_the_outcomes())


async def burst(arena, count=500, note=""):
    return await timed(
        arena, count, at_most(1000, (arena.client.run(n, note) for n in range(count)))
    )


async def overhead(arena, count=500):
    worker = psutil.Process(arena.worker.pid)
    before = sum(worker.cpu_times()[:2])
    _, everything = await timed(arena, count, at_most(20, map(arena.client.run, range(count))))
    return everything, (sum(worker.cpu_times()[:2]) - before) / count * 1000


def race(title, units, measure, contenders, rounds=ROUNDS, **options):
    async def once(contender):
        async with Arena(contender, **options) as arena:
            return await measure(arena)

    runners = {NAMES[each]: lambda each=each: asyncio.run(once(each)) for each in contenders}
    samples = in_turns(runners, rounds)
    for index, unit in enumerate(units):
        figures = {name: [s[index] for s in runs] for name, runs in samples.items()}
        for ours in (each for each in contenders if each.startswith("our") or "decorated" in each):
            compare(title, unit, figures, NAMES[ours])


RATE = ["a second", "ms of CPU each, all processes"]
QUEUES = ["dbos_queue", "procrastinate_queue"]
ON_TEMPORAL = ["our_job", "our_default_job", "our_standalone", "temporal", "standalone"]
CASES = {
    "bulk": lambda: race("10,000 items in bulk", RATE, bulk, ["our_job", "procrastinate_queue"]),
    "bulk-dbos": lambda: race(
        "2,000 items in bulk", RATE, partial(bulk, count=2000), ["our_job", "dbos_queue"], rounds=1
    ),
    "latency": lambda: race("One job at a time", ["ms, p50"], p50, [*ON_TEMPORAL, *QUEUES]),
    "eager": lambda: race(
        "One at a time, worker in the caller's process",
        ["ms, p50"],
        p50,
        ["our_job", "temporal"],
        together=True,
    ),
    "burst": lambda: race("500 jobs at once", RATE, burst, ON_TEMPORAL, rounds=2),
    "overhead": lambda: race(
        "A decorated activity, and a bare one",
        [RATE[1], "ms of the worker's CPU"],
        overhead,
        ["temporal_decorated", "temporal"],
    ),
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        CASES[case]()
