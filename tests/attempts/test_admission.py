import asyncio

from resilience import Policy
from resilience.attempts.admission import Admission, FairQueue
from resilience.attempts.attempt import Attempt, Deferred, Slot, Succeeded


async def order_of_admission(queue, waiters, *, release):
    admitted = []

    async def wait(group, since):
        await queue.acquire(group, since, 10)
        admitted.append((group, since))

    tasks = [asyncio.create_task(wait(*waiter)) for waiter in waiters]
    await asyncio.sleep(0)
    for group in release:
        queue.release(group)
    await asyncio.gather(*tasks)
    return admitted


async def test_the_group_with_the_fewest_places_goes_first_and_then_the_oldest():
    queue = FairQueue(3, "a place")
    assert [queue.try_acquire("large") for _ in range(4)] == [True, True, True, False]
    waiters = [("large", 2), ("large", 1), ("small", 9)]
    admitted = await order_of_admission(queue, waiters, release=["large"] * 3)
    assert admitted == [("small", 9), ("large", 1), ("large", 2)]


def test_every_group_may_be_owed_one_place():
    queue = FairQueue(1, "a place", one_each=True)
    assert [queue.try_acquire(group) for group in "aabb"] == [True, False, True, False]


async def test_a_waiter_that_is_cancelled_as_its_turn_comes_keeps_no_place():
    queue = FairQueue(1, "a place")
    queue.try_acquire("a")
    waiter = asyncio.create_task(queue.acquire("a", 0, 10))
    await asyncio.sleep(0)
    queue.release("a")
    waiter.cancel()
    await asyncio.wait([waiter])
    assert queue.is_unused()


async def succeed():
    return Succeeded(None)


def attempt(id):
    return Attempt("job", Policy(), workflow_id=id, slot=Slot("task", 60))


async def test_a_third_of_the_slots_wait_and_the_rest_are_deferred():
    admission, queue = Admission({"task": 6}), FairQueue(1, "a connection")
    queue.try_acquire("job")
    attempts = [attempt(str(n)) for n in range(5)]
    tasks = [
        asyncio.create_task(admission.through([queue], "job", 0, a, succeed)) for a in attempts
    ]
    deferred = await asyncio.gather(*tasks[2:])
    assert {outcome.reason for outcome in deferred} == {"waiting for a connection"}
    assert [each.waiting_for for each in attempts[:2]] == ["a connection"] * 2
    queue.release("job")
    assert await asyncio.gather(*tasks[:2]) == [Succeeded(None)] * 2


async def test_new_work_does_not_overtake_older_work_that_was_deferred():
    admission, queue = Admission({"task": 1}), FairQueue(1, "its lock", in_order=True)
    queue.try_acquire("job")
    assert isinstance(await admission.through([queue], "job", 1, attempt("old"), succeed), Deferred)
    queue.release("job")
    assert isinstance(await admission.through([queue], "job", 2, attempt("new"), succeed), Deferred)
    assert await admission.through([queue], "job", 1, attempt("old"), succeed) == Succeeded(None)
