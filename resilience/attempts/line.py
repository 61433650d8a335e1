"""The attempts that wait for one resource in one process, and those that were sent back to wait."""

import heapq
from bisect import bisect_left, insort
from itertools import count
from time import monotonic

from resilience._internal.sync_bridge import Waiter

MAX_DEFERRED = 200_000
"""Beyond this many, the youngest are forgotten, and return sooner than they need."""


class Line:
    """Oldest work first, for threads and tasks alike. Its owner holds a mutex around each call."""

    def __init__(self) -> None:
        self.head: Waiter | None = None
        """The one that is asking for a turn. It stays so, since it may hold part of one."""
        self._head_since = 0.0
        self._waiting: list[tuple[float, int, Waiter]] = []
        self._left: set[Waiter] = set()
        self._order = count()
        self._deferred: list[tuple[float, float]] = []
        """When each first was due, and when it is overdue here, and so has gone to another worker."""
        self._swept_at = 0.0
        self.turns, self._mean_wait = 0, 0.0

    def __len__(self) -> int:
        return len(self._waiting) - len(self._left) + (self.head is not None)

    def join(self, since: float, *, is_async: bool) -> Waiter:
        waiter = Waiter(is_async)
        if self.head is None:
            self.head, self._head_since = waiter, monotonic()
        else:
            heapq.heappush(self._waiting, (since, next(self._order), waiter))
        return waiter

    def leave(self, waiter: Waiter, *, had_turn: bool) -> None:
        if waiter is not self.head:
            self._left.add(waiter)
            return
        if had_turn:
            self._mean_wait, self.turns = self._mean_with_head(), self.turns + 1
            self._head_since = monotonic()
        self.head = None
        while self._waiting and self.head is None:
            *_, waiter = heapq.heappop(self._waiting)
            if waiter not in self._left and waiter.admit():
                self.head = waiter
            self._left.discard(waiter)

    def restart_clock(self) -> None:
        """The time until now says nothing about the length of a turn."""
        self._head_since = monotonic()

    def seconds_a_turn(self) -> float:
        """How long the head of the line has lately had to wait."""
        return max(self._mean_wait, self._mean_with_head() if self.head else 0)

    def note_return(self, since: float) -> int:
        """Returns how much older work is deferred."""
        self._sweep()
        index = bisect_left(self._deferred, (since,))
        if index < len(self._deferred) and self._deferred[index][0] == since:
            del self._deferred[index]
        return index

    def note_deferral(self, since: float, delay: float) -> None:
        insort(self._deferred, (since, monotonic() + delay + 2))
        del self._deferred[MAX_DEFERRED:]

    def has_deferred(self) -> bool:
        self._sweep()
        return bool(self._deferred)

    def _mean_with_head(self) -> float:
        waited = monotonic() - self._head_since
        return self._mean_wait + (waited - self._mean_wait) / min(self.turns + 1, 50)

    def _sweep(self) -> None:
        if (now := monotonic()) - self._swept_at > 1:
            self._deferred = [each for each in self._deferred if each[1] > now]
            self._swept_at = now
