"""One resource, or one key of it, as one process sees it: its breaker, pace, limits and line."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import blake2b
from math import ceil, inf
from time import monotonic
from typing import Protocol, cast
from uuid import uuid4

from resilience._internal.sync_bridge import await_future, pause
from resilience.attempts.admission import RECALLED_AT_ONCE
from resilience.attempts.breaker import CircuitBreaker
from resilience.attempts.line import Line
from resilience.attempts.pacing import FORGET_AFTER, Throttle
from resilience.settings.tables import ResourceTable, fold
from resilience.telemetry import events

THRESHOLD = 3
LOOK_EVERY = 0.5
"""How often a waiter checks whether it must stop."""
ASK_EVERY = 0.1
"""How often the head of a line asks for a place that other processes have."""
SHORT_LINE = 12
"""Deferred attempts are called back while the line is shorter than this, or than a second."""
BOOK_AHEAD = 1.0
STALE_AFTER = 0.4
"""A turn under a rate that has not been used by then is given up, or late calls would bunch."""


class Limits(Protocol):
    """The limits that all processes share."""

    def take_place(self, name: str, size: int, holder: str) -> Future[bool]: ...

    def release_place(self, name: str, holder: str) -> None: ...

    def book_turns(
        self, name: str, step: float, count: int, ahead: float
    ) -> Future[tuple[bool, float]]:
        """Whether they are booked, as they are if the first is within `ahead`; and when that is."""


@dataclass(eq=False)
class Ticket:
    """An attempt's turn at a resource."""

    resource: Resource
    began: float = field(default_factory=monotonic)
    is_trial: bool = False
    place: str | None = None
    has_place: bool = False
    is_unused: bool = True
    """Whether no call inside the attempt has yet been made on its turn."""
    outer: Ticket | None = None
    """That of the attempt which this call is inside."""
    is_borrowed: bool = False
    """Whether it has the place of `outer`, which serves one call at a time."""
    is_lent: bool = False
    borrowers: Line = field(default_factory=Line)
    holders: int = 1
    """The attempt, and any thread or call of its own that may outlive it."""


class Resource:
    """Lets attempts through one at a time, from any thread or task."""

    def __init__(self, name: str, key: str, table: ResourceTable, limits: Limits | None) -> None:
        self.name, self.key, self.table = name, key, table
        self.breaker = CircuitBreaker(table.outage_wait, threshold=THRESHOLD)
        self.throttle, self.line = Throttle(), Line()
        self._inner_line = Line()
        """For calls inside attempts that have had their turn, which must not wait behind new ones."""
        self.mutex = threading.RLock()
        self.users = 0
        """The attempts that wait for it or use it."""
        self._limits = cast(Limits, limits)  # a table with no limit never needs them
        self._places = self._turns_at_recall = 0
        self._turns = deque[float]()

    @property
    def row(self) -> str:
        """The name of its shared limits. It is stored, and the key may be private."""
        digest = blake2b(self.key.encode(errors="surrogatepass"), digest_size=12).hexdigest()
        return f"{fold(self.name)}:{digest}" if self.key else fold(self.name)

    @property
    def is_well(self) -> bool:
        return self.breaker.down_since is None and self.throttle.pace == inf

    @property
    def pause(self) -> float:
        return max(self.throttle.paused_until - monotonic(), 0)

    @property
    def waiting_for(self) -> str:
        if self.breaker.down_since is not None:
            return f"{self.name}, which is unavailable"
        return f"its turn at {self.name}" + (
            ", which is throttled" if self.throttle.pace < inf else ""
        )

    def can_be_forgotten(self) -> bool:
        with self.mutex:
            is_stale = monotonic() - self.breaker.failed_at > FORGET_AFTER
            is_quiet = (self.breaker.down_since is None or is_stale) and self.throttle.pace == inf
            return is_quiet and not (self.users or self.line.has_deferred())

    def seconds_a_turn(self) -> float:
        return max(self.line.seconds_a_turn(), 1 / (self.table.rate or inf), 1 / self.throttle.pace)

    def room(self) -> int:
        """How many deferred attempts it wants back, to keep a line that moves from running out."""
        with self.mutex:
            if self.is_well and not (self.table.has_limits or self.pause):
                return RECALLED_AT_ONCE
            if self.breaker.is_open or self.pause or self.line.turns == self._turns_at_recall:
                return 0
            in_a_second = ceil(1 / max(self.seconds_a_turn(), 1 / SHORT_LINE))
            if (room := max(in_a_second, 2) - len(self.line)) > 0:
                self._turns_at_recall = self.line.turns
            return room

    async def enter(
        self,
        since: float,
        keep_waiting: Callable[[], bool],
        *,
        is_async: bool,
        outer: Ticket | None = None,
    ) -> Ticket | None:
        """Wait for a turn, behind the work that began before `since`. None if it stopped waiting."""
        ticket, has_turn = Ticket(self, outer=outer), False

        async def wait_in(line: Line, ask: Callable[[Ticket, bool], Awaitable[float]]) -> bool:
            wait = inf
            with self.mutex:
                waiter = line.join(since, is_async=is_async)
            try:
                while True:
                    waiter.sleep_again()
                    wait = await ask(ticket, is_async) if waiter is line.head else inf
                    if wait <= 0 or not keep_waiting():
                        return wait <= 0
                    await waiter.wait(min(wait, LOOK_EVERY))
            finally:
                with self.mutex:
                    line.leave(waiter, had_turn=wait <= 0)

        try:
            if outer is None or await wait_in(outer.borrowers, self._borrow_or_take_place):
                has_turn = await wait_in(self._inner_line if outer else self.line, self._ask)
            return ticket if has_turn else None
        finally:
            if not has_turn:
                self.release(ticket)

    def pass_on(self, outer: Ticket) -> Ticket | None:
        """An attempt's turn and place, for the first call inside it."""
        with self.mutex:
            is_first, outer.is_unused = outer.is_unused, False
            ticket = Ticket(self, outer.began, outer=outer)
            return ticket if is_first and self._borrow(ticket) else None

    async def renew_turn(self, ticket: Ticket, *, is_async: bool) -> bool:
        """Take another turn under the rate, if this one is stale. False if none is to be had soon."""
        rate = self.table.rate
        if not rate or monotonic() - ticket.began < max(STALE_AFTER, 1 / rate):
            return True
        booking = self._limits.book_turns(self.row, 1 / rate, 1, 3 * BOOK_AHEAD)
        is_booked, due = await await_future(booking, is_async=is_async)
        if is_booked:
            await pause(due - monotonic(), is_async=is_async)
        return is_booked

    def hold(self, ticket: Ticket) -> bool:
        """Keep its place until one more `release`. False if it has been given up already."""
        with self.mutex:
            ticket.holders += ticket.holders > 0
            return ticket.holders > 0

    def release(self, ticket: Ticket) -> None:
        with self.mutex:
            self.breaker.trials -= ticket.is_trial
            ticket.is_trial = ticket.is_unused = False
            self._let_go(ticket)

    def _let_go(self, ticket: Ticket) -> None:
        ticket.holders -= 1
        if not ticket.holders:
            if ticket.place:
                self._limits.release_place(self.row, ticket.place)
            self._places -= ticket.has_place
            if ticket.outer and ticket.is_borrowed:
                ticket.outer.is_lent = False
                self._let_go(ticket.outer)
        self._wake(*([ticket.outer.borrowers] if ticket.outer else []))

    def record_success(self) -> None:
        with self.mutex:
            self.throttle.record_success()
            if (duration := self.breaker.record_success()) is None:
                return
            self.throttle.start_ramp()
            self._wake()
        events.breaker_closed(self.name, duration)

    def record_failure(self, describe: Callable[[], str]) -> None:
        with self.mutex:
            has_opened = self.breaker.record_failure()
        if has_opened:
            events.breaker_opened(self.name, describe)

    def record_refusal(self, began: float, retry_after: float | None) -> None:
        with self.mutex:
            is_first = self.throttle.record_refusal(began, retry_after)
            duration = self.breaker.record_success()  # it is up, since it has answered
        if duration is not None:
            events.breaker_closed(self.name, duration)
        events.throttled(self.name, is_first=is_first)

    async def _ask(self, ticket: Ticket, is_async: bool) -> float:
        """Take the turn and return 0, or return how long to wait before asking again."""
        with self.mutex:
            if self.breaker.is_open or self.pause:
                self.line.restart_clock()
            trial_in = self.breaker.seconds_to_next_trial() if self.breaker.is_open else 0
            wait = max(trial_in, self.throttle.seconds_to_wait())
        if wait > 0 or (wait := await self._ask_for_place(ticket, is_async)):
            return wait
        if wait := await self._ask_for_turn(is_async):
            return wait
        with self.mutex:
            if self.breaker.is_open:
                if (wait := self.breaker.seconds_to_next_trial()) > 0:
                    return wait
                self.breaker.begin_trial()
                ticket.is_trial = True
            self.throttle.take()
        ticket.began = monotonic()
        return 0

    def _borrow(self, ticket: Ticket) -> bool:
        with self.mutex:
            if (outer := ticket.outer) and not outer.is_lent and self.hold(outer):
                outer.is_lent = ticket.is_borrowed = True
            return ticket.is_borrowed

    async def _borrow_or_take_place(self, ticket: Ticket, is_async: bool) -> float:
        return 0 if self._borrow(ticket) else await self._ask_for_place(ticket, is_async)

    async def _ask_for_place(self, ticket: Ticket, is_async: bool) -> float:
        size = self.table.concurrency
        if size is None or ticket.has_place or ticket.is_borrowed:
            return 0
        if self._places >= size:
            return inf  # one of ours will end, and wake us
        ticket.place = ticket.place or uuid4().hex
        taking = self._limits.take_place(self.row, size, ticket.place)
        if not await await_future(taking, is_async=is_async):
            return ASK_EVERY
        with self.mutex:
            ticket.has_place, self._places = True, self._places + 1
        return 0

    async def _ask_for_turn(self, is_async: bool) -> float:
        """Under a high rate, one query books the turns of several waiters."""
        if not (rate := self.table.rate):
            return 0
        with self.mutex:
            while self._turns and self._turns[0] < monotonic() - STALE_AFTER:
                self._turns.popleft()
        if not self._turns:
            count = min(ceil(rate / 20), len(self.line) + len(self._inner_line))
            booking = self._limits.book_turns(self.row, 1 / rate, count, BOOK_AHEAD)
            is_booked, first = await await_future(booking, is_async=is_async)
            if not is_booked:
                return max(first - monotonic() - BOOK_AHEAD, ASK_EVERY)
            self._turns.extend([first + number / rate for number in range(count)])
        with self.mutex:  # the head of the other line takes turns too
            if (wait := self._turns[0] - monotonic() if self._turns else ASK_EVERY) > 0:
                return wait
            self._turns.popleft()
        return 0

    def _wake(self, *others: Line) -> None:
        for line in (*others, self._inner_line, self.line):
            if line.head:
                line.head.admit()
