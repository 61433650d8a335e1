"""A circuit breaker, and the stage that makes attempts wait while it is open."""

import random
from collections.abc import Awaitable, Callable
from itertools import islice
from math import inf
from time import monotonic

from resilience._internal.sync_bridge import pause
from resilience.attempts.admission import Admission, Pacer
from resilience.attempts.attempt import Attempt, Deferred, Outcome, Proceed
from resilience.attempts.pipeline import outcome_of
from resilience.policy.faults import is_cancellation, is_database_error
from resilience.policy.policy import Policy

SPREAD = 0.25
"""Attempts that waited go on within this many seconds, so that they don't all connect at once."""


class CircuitBreaker:
    """Whether a resource is down. It does no I/O, and reads only the clock that it is given."""

    def __init__(self, max_wait: float, clock: Callable[[], float] = monotonic) -> None:
        self._max_wait = max_wait
        self._clock = clock
        self.pacer = Pacer(clock)
        self.created_at = clock()
        self.down_since: float | None = None
        self.recovered_at = -inf

    @property
    def is_open(self) -> bool:
        """Whether the resource is down, and still worth waiting for."""
        down_since = self.down_since
        return down_since is not None and self._clock() - down_since < self._max_wait

    def record_failure(self) -> bool:
        """Returns whether an outage has just begun."""
        if begins := self.down_since is None:
            self.down_since = self._clock()
        return begins

    def record_success(self) -> float | None:
        """Returns the length of the outage that has just ended, if one has."""
        if (down_since := self.down_since) is None:
            return None
        self.recovered_at, self.down_since = self._clock(), None
        return self.recovered_at - down_since

    def seconds_since_recovery(self, moment: float, *, after_outage: bool) -> float:
        """How long before `moment` the last outage was over, and its last deferred attempt due.

        `after_outage` says that there was one, though it may have ended before we were created.
        """
        earliest = self.created_at if after_outage else -inf
        return max(moment - max(self.recovered_at, self.pacer.last, earliest), 0)


class OutageWait:
    """The stage that lets attempts outlast an outage. No state passes from one to the next."""

    def __init__(
        self,
        breaker: CircuitBreaker,
        probe: Callable[[Exception, bool], Awaitable[None]],
        admission: Admission,
    ) -> None:
        self.breaker = breaker
        self.users: set[str] = set()
        """The names of the work that needs the database, or has failed on it."""
        self._probe = probe
        self._admission = admission

    def holds_back(self, name: str, policy: Policy) -> bool:
        return self.breaker.is_open and name in self.users and policy.max_attempts > 1

    async def __call__(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        if self.holds_back(attempt.name, attempt.policy) and (
            deferred := await self._wait(attempt)
        ):
            return deferred
        try:
            return await proceed()
        except Exception as error:
            if is_cancellation(error) or attempt.policy.max_attempts == 1:
                raise
            return await self._after_failure(attempt, error)

    async def _wait(self, attempt: Attempt) -> Deferred | None:
        breaker, slot = self.breaker, attempt.slot
        can_run = False
        # A local activity can't heartbeat, and would hold up its workflow's task.
        if slot and slot.kind != "local" and self._admission.may_wait(attempt):
            attempt.waiting_for = "the database"
            while breaker.is_open and not slot.is_stopping() and _waited(attempt) < slot.max_wait:
                slot.keep_alive()
                await pause(0.1, is_async=attempt.is_async)
            if not breaker.is_open:
                await pause(random.uniform(0, SPREAD), is_async=attempt.is_async)
                can_run = _waited(attempt) < slot.can_run_after
            self._admission.stop_waiting(attempt)
        if can_run or attempt.number >= attempt.caller.max_attempts:
            return None
        delay = breaker.pacer.reserve() if breaker.is_open and slot else 0
        if delay and attempt.caller.max_attempts < inf:  # attempts are scarce, so spend them slowly
            number = attempt.number
            delay = max(delay, attempt.policy.delay(number), attempt.caller.interval(number))
        return Deferred("DatabaseOutage", "waiting for the database", delay)

    async def _after_failure(self, attempt: Attempt, error: Exception) -> Outcome:
        breaker, policy = self.breaker, attempt.policy
        if on_database := is_database_error(error) and policy.retries(error):
            self.users.add(attempt.name)
            await self._probe(error, attempt.is_async)
            if breaker.is_open:
                return outcome_of(attempt, error, delay=breaker.pacer.reserve())
        # Only an outage takes the count past the policy's, perhaps on a worker that is gone.
        after_outage = attempt.number > policy.max_attempts
        overlapped = (
            attempt.name in self.users and monotonic() - attempt.elapsed < breaker.recovered_at
        )
        if breaker.down_since is not None or not (on_database or overlapped or after_outage):
            return outcome_of(attempt, error)
        due = attempt.started - (attempt.slot.queued_for if attempt.slot else 0)
        seconds = breaker.seconds_since_recovery(due, after_outage=after_outage)
        number = attempt_by_the_clock(policy, error, seconds, at_most=attempt.number)
        return outcome_of(attempt, error, counted_as=(number, min(attempt.elapsed, seconds)))


def _waited(attempt: Attempt) -> float:
    return monotonic() - attempt.started


def attempt_by_the_clock(policy: Policy, error: BaseException, seconds: float, at_most: int) -> int:
    """The attempt that a job would be at, had it been failing for `seconds`.

    Waiting runs Temporal's count up, so after an outage the budget starts again, by the clock.
    """
    for number, delay in enumerate(islice(policy.nominal_delays(error), at_most - 1), 1):
        seconds -= max(delay, 1)  # a default server's timers take a second at least
        if seconds < 0:
            return number
    return at_most
