"""Where an attempt waits for its turn: in its slot while that harms nobody, and else in Temporal."""

import asyncio
import heapq
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, islice
from math import inf
from time import monotonic

from resilience.attempts.attempt import Attempt, Deferred, Outcome, Proceed

RETURNS_PER_SECOND = 50
"""How fast deferred attempts return: slow enough to leave the worker free for other jobs."""
RECALLED_AT_ONCE = 50
"""How many are called back early together, once what they wait for has room."""
SHORT_WAIT = 1.0
"""How long any attempt may wait in a queue that is moving."""


class Pacer:
    """Spaces out the returns of deferred attempts, so that their load is the same for any number."""

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self.last = -inf
        self._clock = clock
        self._mutex = threading.Lock()

    def reserve(self) -> float:
        """The delay until the next free moment."""
        with self._mutex:
            now = self._clock()
            self.last = max(self.last + 1 / RETURNS_PER_SECOND, now + 1)
            return self.last - now


class FairQueue:
    """A limit on how many attempts run at once, for one event loop.

    The next place goes to the group that has the fewest, and within it to the oldest work. A group
    is a job's name or a map's id, so a backlog of one does not starve another.
    """

    def __init__(
        self, limit: int, what: str, *, in_order: bool = False, one_each: bool = False
    ) -> None:
        self.limit = limit
        self.what = what
        self.in_order = in_order
        """Whether new work must not overtake older work that was deferred."""
        self.running = 0
        self.moved_at = -inf
        self.deferred: dict[object, tuple[float, float]] = {}
        """By work: how old it is, and when it is overdue here and so has gone to another worker."""
        self._one_each = one_each  # a group that has no place gets one beyond the limit
        self._shares = Counter[str]()
        self._waiting: dict[str, list[tuple[float, int, asyncio.Future[None]]]] = {}
        self._order = count()

    def try_acquire(self, group: str) -> bool:
        is_owed = self._one_each and group not in self._shares
        if free := is_owed or (self.running < self.limit and not self._waiting):
            self._take(group)
        return free

    async def acquire(self, group: str, since: float, timeout: float) -> bool:
        """Wait for a place, ahead of the work that began after `since`. False if none came."""
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting.setdefault(group, []), (since, next(self._order), turn))
        self.admit()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if timeout == inf else timeout):
                    await turn
        except BaseException:
            if turn.done() and not turn.cancelled():
                self.release(group)
            raise
        return not turn.cancelled()

    def release(self, group: str) -> None:
        self.running -= 1
        self._shares[group] -= 1
        if not self._shares[group]:
            del self._shares[group]
        self.admit()

    def admit(self) -> None:
        """Give the free places to waiters."""
        while self._waiting:
            group = min(self._waiting, key=self._shares.__getitem__)
            if self.running >= self.limit and not (self._one_each and group not in self._shares):
                return
            *_, turn = heapq.heappop(waiters := self._waiting.pop(group))
            if waiters:  # it goes to the end, so groups with equal shares take turns
                self._waiting[group] = waiters
            if not turn.cancelled():
                self._take(group)
                turn.set_result(None)

    def has_older(self, group: str, since: float, at_least: int) -> bool:
        """Whether that many of the group, waiting or deferred, began before `since`."""
        now = monotonic()
        older = sum(s < since and not t.done() for s, _, t in self._waiting.get(group, ()))
        deferred = (
            1 for began, overdue in self.deferred.values() if began < since and overdue > now
        )
        return older + sum(islice(deferred, at_least)) >= at_least

    def is_unused(self) -> bool:
        self.deferred = {key: each for key, each in self.deferred.items() if each[1] > monotonic()}
        return not (self.running or self._waiting or self.deferred)

    def seconds_at_a_standstill(self) -> float:
        return monotonic() - self.moved_at if self._waiting else 0

    def _take(self, group: str) -> None:
        self.running += 1
        self._shares[group] += 1
        self.moved_at = monotonic()


class Admission:
    """One worker's slots. At most a third of each kind hold attempts that only wait."""

    def __init__(self, slots: dict[str, int] | None = None) -> None:
        self._slots = slots or {}
        self._pacer = Pacer()
        self._running = defaultdict[str, set[Attempt]](set)
        self._waiting = defaultdict[str, set[Attempt]](set)
        self._peaks = Counter[str]()

    async def occupy(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        """The stage that counts an attempt's slot."""
        assert attempt.slot
        kind = attempt.slot.kind
        self._running[kind].add(attempt)
        self._peaks[kind] = max(self._peaks[kind], len(self._running[kind]))
        try:
            return await proceed()
        finally:
            self._running[kind].discard(attempt)
            self.stop_waiting(attempt)

    def may_wait(self, attempt: Attempt) -> bool:
        """Whether there is room for it to wait for long. If so, it has that room until it stops."""
        if attempt.slot is None:
            return True
        waiting = self._waiting[attempt.slot.kind]
        if len(waiting) < self.room(attempt.slot.kind):
            waiting.add(attempt)
        return attempt in waiting

    def stop_waiting(self, attempt: Attempt) -> None:
        attempt.waiting_for = None
        if attempt.slot:
            self._waiting[attempt.slot.kind].discard(attempt)

    def time_to_wait(self, attempt: Attempt) -> float:
        if attempt.slot is None:
            return inf
        left = attempt.slot.max_wait - (monotonic() - attempt.started)
        return max(left, 0) if self.may_wait(attempt) else 0

    def defer(self, attempt: Attempt, what: str) -> Deferred:
        is_paced = attempt.slot is not None and attempt.slot.kind != "local"
        return Deferred("Waiting", f"waiting for {what}", self._pacer.reserve() if is_paced else 0)

    async def through(
        self,
        queues: Sequence[FairQueue],
        group: str,
        since: float,
        attempt: Attempt,
        proceed: Proceed,
    ) -> Outcome:
        """The stage that holds a place in each queue. `since` is when the work was first due."""
        held = []
        try:
            for queue in queues:
                # Jobs keep their order whatever their names. Each map takes turns with them.
                its_group = "" if queue.in_order and attempt.slot else group
                if not await self._acquire(queue, its_group, since, attempt):
                    deferred = self.defer(attempt, queue.what)
                    if queue.in_order and attempt.slot:
                        overdue = monotonic() + deferred.delay + 2 * SHORT_WAIT
                        queue.deferred[attempt.workflow_id] = since, overdue
                    return deferred
                held.append((queue, its_group))
            self.stop_waiting(attempt)
            return await proceed()
        finally:
            for queue, its_group in held:
                queue.release(its_group)

    async def _acquire(self, queue: FairQueue, group: str, since: float, attempt: Attempt) -> bool:
        slot = attempt.slot
        if slot and queue.in_order:
            queue.deferred.pop(attempt.workflow_id, None)
            if queue.has_older(group, since, max(self.room(slot.kind), 1)):
                return False
        if queue.try_acquire(group):
            return True
        attempt.waiting_for = queue.what
        if slot is None:
            return await queue.acquire(group, since, inf)
        # In short steps, since a worker that shuts down must not wait for its waiters.
        is_moving = queue.seconds_at_a_standstill() < SHORT_WAIT / 2
        while (is_moving or self.time_to_wait(attempt)) and not attempt.is_stopping():
            self.may_wait(attempt)
            if await queue.acquire(group, since, SHORT_WAIT):
                return True
            is_moving = False
        return False

    def room(self, kind: str) -> int:
        """Without the plugin, a worker has at least as many slots as we have seen in use."""
        return (self._slots.get(kind, max(self._peaks[kind], 2)) + 1) // 3
