"""The background queue's throughput against aiojobs and Starlette, and its memory."""

import asyncio
import gc
from functools import partial
from itertools import product
from time import perf_counter

import aiojobs
import psutil
from starlette.background import BackgroundTasks

from benchmarks.report import compare, in_turns
from resilience import BackgroundQueue


def note(done, n):
    done.append(n)


async def note_async(done, n):
    done.append(n)


async def note_later(done, n):
    await asyncio.sleep(0)
    done.append(n)


async def ours(function, concurrency, count, done):
    async with BackgroundQueue(concurrency=concurrency, max_size=count) as queue:
        for n in range(count):
            queue.submit(function, done, n)


async def with_aiojobs(function, concurrency, count, done):
    # Waiting for the last job costs aiojobs less than its own `wait_and_close` does.
    scheduler = aiojobs.Scheduler(limit=concurrency, pending_limit=count)
    for n in range(count):
        last = await scheduler.spawn(function(done, n))
    await last.wait()
    await scheduler.close()


async def with_starlette(count, done):
    tasks = BackgroundTasks()
    for n in range(count):
        tasks.add_task(note, done, n)
    await tasks()


def rate(contender, count):
    async def timed():
        done = []
        started = perf_counter()
        await contender(count, done)
        elapsed = perf_counter() - started
        assert sorted(done) == list(range(count))
        return count / elapsed

    gc.collect()
    return asyncio.run(timed())


def race(title, count, contenders):
    timers = {name: partial(rate, contender, count) for name, contender in contenders.items()}
    compare(f"{count:,} {title}", "items/s", in_turns(timers, rounds=5))


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


async def memory_when_finished():
    readings = []
    async with BackgroundQueue(max_size=1000) as queue:
        for batch in range(1000):
            done = []
            function = note if batch % 2 else note_async
            for item in reversed([queue.submit(function, done, n) for n in range(1000)]):
                await item
            assert len(done) == 1000
            if batch % 200 == 199:
                readings.append(f"{megabytes():.1f}")
    print(f"\nResident MB after each 200,000 finished items: {', '.join(readings)}")


async def memory_when_waiting():
    gate, done = asyncio.Event(), []
    async with BackgroundQueue(concurrency=1, max_size=100_000) as queue:
        queue.submit(gate.wait)
        before = megabytes()
        for n in range(100_000):
            queue.submit(note_async, done, n)
        print(f"{queue.size:,} waiting items: {megabytes() - before:.1f} MB")
        gate.set()
    assert len(done) == 100_000


# Memory first, before the races leave freed pages to reuse.
asyncio.run(memory_when_finished())
asyncio.run(memory_when_waiting())
for function, kind in ((note_async, "async items"), (note_later, "async items that yield")):
    for count, limit in product((200, 20_000), (1, 100)):
        contenders = {
            "resilience": partial(ours, function, limit),
            "aiojobs": partial(with_aiojobs, function, limit),
        }
        race(f"{kind}, {limit} at once", count, contenders)
for count in (200, 5000):
    contenders = {"resilience": partial(ours, note, 1), "Starlette": with_starlette}
    race("sync items, 1 at once", count, contenders)
