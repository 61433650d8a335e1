"""A circuit breaker, and the stage that makes attempts wait while it is open."""

import random
from collections.abc import Awaitable, Callable
from itertools import islice
from math import inf
from time import monotonic

from resilience._internal.sync_bridge import pause
from resilience.attempts.admission import RECALLED_AT_ONCE, Admission, Pacer
from resilience.attempts.attempt import Attempt, Deferred, Outcome, Proceed
from resilience.attempts.pipeline import outcome_of
from resilience.policy.faults import is_cancellation, is_database_error
from resilience.policy.policy import Policy

SPREAD = 0.25
"""Attempts that waited go on within this many seconds, so that they don't all connect at once."""
MAX_GROWTH = 4
"""Work with few attempts comes back before an outage is this many times as old."""
TRIAL_EVERY = 0.55
SLOW_TRIAL = 1.5
"""Beside a trial that has had no answer for this long, another may begin. That time then doubles."""


class CircuitBreaker:
    """Whether a resource is down. It does no I/O, and reads only the clock that it is given.

    It opens after `threshold` failures in a row. The database's has a probe that finds it up again;
    any other lets trial attempts through.
    """

    def __init__(
        self, max_wait: float, clock: Callable[[], float] = monotonic, threshold: int = 1
    ) -> None:
        self._max_wait, self._threshold = max_wait, threshold
        self._clock = clock
        self.pacer = Pacer(clock)
        self.created_at = clock()
        self.down_since: float | None = None
        """The time of the first failure since the last success."""
        self.failed_at = self.recovered_at = -inf
        self.trials = 0
        """How many are under way."""
        self._failures = 0
        self._tried_at = -inf

    @property
    def is_worth_waiting_for(self) -> bool:
        down_since = self.down_since
        return down_since is not None and self._clock() - down_since < self._max_wait

    @property
    def has_tripped(self) -> bool:
        return self._failures >= self._threshold

    @property
    def is_open(self) -> bool:
        """Whether the resource is down, and still worth waiting for."""
        return self.has_tripped and self.is_worth_waiting_for

    def record_failure(self) -> bool:
        """Returns whether an outage has just begun."""
        self.failed_at = self._clock()
        if self.down_since is None:
            self.down_since = self.failed_at
        self._failures += 1
        if begins := self._failures == self._threshold:
            self._tried_at = self.failed_at
        return begins

    def record_success(self) -> float | None:
        """Returns the length of the outage that has just ended, if one has."""
        down_since, had_tripped = self.down_since, self.has_tripped
        self.down_since, self._failures = None, 0
        if down_since is None or not had_tripped:
            return None
        self.recovered_at = self._clock()
        return self.recovered_at - down_since

    def seconds_to_next_trial(self) -> float:
        gap = SLOW_TRIAL * 2.0 ** min(self.trials - 1, 20) if self.trials else TRIAL_EVERY
        return self._tried_at + gap - self._clock()

    def begin_trial(self) -> None:
        self._tried_at, self.trials = self._clock(), self.trials + 1

    def spread(self, delay: float, attempt: Attempt) -> float:
        """A wait for an activity whose workflow limits its attempts, and so counts each wait as one.

        The waits grow with the outage, so that the attempts that are left cover much of `max_wait`.
        """
        number, caller = attempt.number, attempt.caller
        if caller.max_attempts == inf:
            return delay
        age = max(self._clock() - self.down_since, 1) if self.down_since is not None else 0
        left = max(caller.max_attempts - number, 1)
        growth = min((self._max_wait / age) ** (1 / left), MAX_GROWTH) if age else 1
        return max(delay, attempt.policy.delay(number), caller.interval(number), age * (growth - 1))

    def seconds_since_recovery(self, moment: float, *, after_outage: bool) -> float:
        """How long before `moment` the last outage was over, and its last deferred attempt due.

        `after_outage` says that there was one, though it may have ended before we were created.
        """
        earliest = self.created_at if after_outage else -inf
        return max(moment - max(self.recovered_at, self.pacer.last, earliest), 0)


class OutageWait:
    """The stage that lets attempts outlast an outage."""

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
        self._failing_since: dict[str, float] = {}
        """When each piece of work that waited out the last outage first failed after it."""

    async def explains(self, error: Exception, *, is_async: bool) -> bool:
        """Whether a database error comes from an outage of `[postgres] url`."""
        await self._probe(error, is_async)
        return self.breaker.is_open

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
            while (
                breaker.is_open and not attempt.is_stopping() and _waited(attempt) < slot.max_wait
            ):
                slot.keep_alive()
                await pause(0.1, is_async=attempt.is_async)
            if not breaker.is_open:
                await pause(random.uniform(0, SPREAD), is_async=attempt.is_async)
                can_run = _waited(attempt) < slot.can_run_after and not slot.needs_new_attempt
            self._admission.stop_waiting(attempt)
        if can_run or attempt.number >= attempt.caller.max_attempts:
            return None
        delay = breaker.pacer.reserve() if breaker.is_open and slot else 0
        delay = delay and breaker.spread(delay, attempt)
        return Deferred("DatabaseOutage", "waiting for the database", delay, self._room)

    def _room(self) -> int:
        return 0 if self.breaker.is_open else RECALLED_AT_ONCE

    async def _after_failure(self, attempt: Attempt, error: Exception) -> Outcome:
        breaker, policy = self.breaker, attempt.policy
        if on_database := is_database_error(error) and policy.retries(error):
            self.users.add(attempt.name)
            if await self.explains(error, is_async=attempt.is_async):
                self._failing_since.clear()
                return outcome_of(
                    attempt, error, delay=breaker.spread(breaker.pacer.reserve(), attempt)
                )
        # Only an outage takes the count past the policy's, perhaps on a worker that is gone.
        after_outage = attempt.counted_number > policy.max_attempts
        overlapped = (
            attempt.name in self.users and monotonic() - attempt.elapsed < breaker.recovered_at
        )
        if breaker.down_since is not None or not (on_database or overlapped or after_outage):
            return outcome_of(attempt, error)
        due = attempt.started - (attempt.slot.queued_for if attempt.slot else 0)
        seconds = breaker.seconds_since_recovery(due, after_outage=after_outage)
        if overlapped and attempt.identity:  # it may be back late, as it is after a timeout
            seconds = min(seconds, due - self._failing_since.setdefault(attempt.identity.text, due))
        number = attempt_by_the_clock(policy, error, seconds, at_most=attempt.counted_number)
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
