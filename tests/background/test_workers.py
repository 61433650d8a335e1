import asyncio
from contextvars import ContextVar

import pytest

from resilience import BackgroundQueue, ItemCancelled

owner = ContextVar("owner", default=None)


async def claim(n):
    assert owner.get() is None
    owner.set(n)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await asyncio.Event().wait()
    await asyncio.sleep(0)
    return owner.get()


async def test_items_share_no_context_or_timeout():
    async with BackgroundQueue(concurrency=3) as queue:
        assert await asyncio.gather(*(queue.submit(claim, n=n) for n in range(20))) == [*range(20)]


async def test_a_cancellation_does_not_reach_the_next_item():
    async def cancel_own_task():
        asyncio.current_task().cancel()

    async def cancel_own_item():
        item.cancel()

    async with BackgroundQueue(concurrency=1) as queue:
        queue.submit(cancel_own_task)
        first = queue.submit(claim, 1)
        item = queue.submit(cancel_own_item)
        assert (await queue.submit(claim, 2), await first) == (2, 1)
        with pytest.raises(ItemCancelled):
            await item


async def test_concurrency_is_reached_and_never_passed():
    running, counts = set(), []

    async def work(n):
        running.add(n)
        counts.append(len(running))
        await asyncio.sleep(0.001)
        running.remove(n)

    async with BackgroundQueue(concurrency=5) as queue:
        for n in range(50):
            queue.submit(work, n)
    assert (max(counts), len(counts)) == (5, 50)


async def test_items_that_never_await_leave_the_loop_its_turn():
    async def nothing():
        pass

    async with BackgroundQueue() as queue:
        for _ in range(10_000):
            queue.submit(nothing)
        await asyncio.sleep(0)
        assert queue.size > 0


async def test_the_queue_survives_the_cancelling_of_all_tasks():
    async with BackgroundQueue() as queue:
        before = asyncio.all_tasks()
        item = queue.submit(claim, 1)
        for task in asyncio.all_tasks() - before:
            task.cancel()
        assert await item == 1
