"""One attempt of an activity. Temporal carries out what is decided about its failure."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic
from typing import Any, Self

from temporalio import activity
from temporalio.exceptions import ApplicationError, CancelledError

from resilience._internal.sync_bridge import run_blocking
from resilience.attempts.admission import WaitingRoom, rooms
from resilience.attempts.breaker import Outages, attempt_by_the_clock
from resilience.attempts.config import RetryConfig
from resilience.policy.faults import is_cancellation, is_database_error
from resilience.policy.policy import GiveUp, Policy, Retry, decide
from resilience.telemetry.redaction import attempt_arguments, searchable
from resilience.telemetry.retries import FailedAttempt, recovered
from resilience.temporal.failures import (
    MIN_DELAY,
    QUIET,
    Converted,
    HandedBack,
    as_application_error,
    standing_for,
)

_inside: ContextVar[bytes | None] = ContextVar("inside", default=None)


@dataclass
class ActivityAttempt:
    config: RetryConfig
    info: activity.Info
    arguments: object
    is_async: bool = True
    started: float = field(default_factory=monotonic)

    @classmethod
    def of_running(cls, config: RetryConfig, name: str | None, arguments: object) -> Self | None:
        """None if the function is not the running activity, but only called by it."""
        info = activity.info()
        if name not in (None, info.activity_type) or _inside.get() == info.task_token:
            return None
        return cls(config, info, arguments)

    @property
    def number(self) -> int:
        return self.info.attempt

    @property
    def elapsed(self) -> float:
        """Since the first attempt was scheduled. The server's clock is compared only with itself."""
        before = self.info.started_time - self.info.scheduled_time
        return max(before.total_seconds(), 0) + monotonic() - self.started

    def run_blocking(self, body: Callable[[], Any]) -> Any:
        async def call() -> Any:
            return body()

        self.is_async = False
        return run_blocking(self.run(call))

    async def run(self, body: Callable[[], Awaitable[Any]]) -> Any:
        room = rooms[self.info.task_queue][self.is_async]
        room.arrive(self.info.task_token)
        token, arguments = _inside.set(self.info.task_token), attempt_arguments.set(self.arguments)
        try:
            if self.config.needs_database:
                await self._wait_for_database(room)
            result = await body()
        except Exception as error:
            if self.passes_untouched(error):
                raise
            # An error from the cleanup after a shutdown must not end the job for good.
            failure = CancelledError() if activity.is_cancelled() else await self.hand_over(error)
        else:
            if self.number > 1:
                recovered(self.config.name, self.number, self.elapsed)
            return result
        finally:
            _inside.reset(token)
            attempt_arguments.reset(arguments)
            room.running.discard(self.info.task_token)
        raise failure  # outside the `except`, where the original would be an unsuppressed context

    def passes_untouched(self, error: Exception) -> bool:
        return isinstance(error, ApplicationError) or is_cancellation(error)

    def retry_after(self, converted: Converted, delay: float) -> ApplicationError:
        wait = timedelta(seconds=max(delay, MIN_DELAY))
        return as_application_error(
            converted.redacted, *converted.details, next_retry_delay=wait, category=QUIET
        )

    async def _wait_for_database(self, room: WaitingRoom) -> None:
        """Return when the body should run, or hand the attempt back to Temporal."""
        outages = Outages.current()
        if not (outages and outages.hold() and (policy := self.config.policy()).max_attempts > 1):
            return
        is_last = self._is_workflows_last
        if await room.wait(self.info, outages.hold, self.started, is_last=is_last) or is_last:
            return
        delay = outages.calendar.book() if outages.hold() else 0
        if self._workflow_limit and delay:  # attempts are scarce, so spend them slowly
            attempt = self.info.attempt
            delay = max(delay, policy.delay(attempt), self._workflow_interval(attempt))
        raise HandedBack("DatabaseOutage", "waiting for the database", delay)

    async def hand_over(self, error: Exception) -> ApplicationError:
        policy, converted = self.config.policy(), Converted.of(error, searchable(()))
        decision = (
            GiveUp("permanent")
            if converted.non_retryable
            else await self._decide(policy, error, converted.min_delay)
        )
        if isinstance(decision, Retry) and self._workflow_forbids_retry(converted.redacted.type):
            decision = GiveUp("retry_policy")
        failed = FailedAttempt(
            self.config.name,
            self.number,
            min(policy.max_attempts, self._workflow_limit or policy.max_attempts),
            error,
            converted.redacted,
            self.info.workflow_id,
        )
        if isinstance(decision, GiveUp):
            failed.failed_for_good(decision.reason, self.elapsed)
            # Where the workflow's own policy ends it, let Temporal say so in the failure.
            final = decision.reason != "retry_policy"
            failure = as_application_error(failed.redacted, *converted.details, non_retryable=final)
        else:
            failed.retry_scheduled(decision.delay)
            failure = self.retry_after(converted, 0 if RetryConfig.instant else decision.delay)
        return standing_for(error, failure)

    async def _decide(self, policy: Policy, error: Exception, min_delay: float) -> Retry | GiveUp:
        attempt, elapsed = self.number, self.elapsed
        on_database = is_database_error(error) and policy.retries(error)
        self.config.needs_database |= on_database
        # Only hand-backs take the count past the policy's, perhaps on a worker that is gone.
        was_held = attempt > policy.max_attempts
        concerned = (self.config.needs_database or was_held) and policy.max_attempts > 1
        if concerned and (outages := Outages.current()):
            if on_database:
                await outages.look_into(error, is_async=self.is_async)
                if outages.hold():
                    return Retry(max(outages.calendar.book(), self._workflow_interval(attempt)))
            queued = self.info.started_time - self.info.current_attempt_scheduled_time
            calm = outages.since_the_last(self.started - queued.total_seconds(), unseen=was_held)
            sat_through_it = monotonic() - elapsed < outages.watch.up_since
            if outages.watch.down_since is None and (on_database or sat_through_it or was_held):
                attempt = attempt_by_the_clock(policy, error, calm, at_most=attempt)
                elapsed = min(elapsed, calm)
        min_delay = max(min_delay, self._workflow_interval(attempt))
        return decide(policy, error, attempt, elapsed, min_delay=min_delay)

    def _workflow_interval(self, attempt: int) -> float:
        """The wait that the workflow asks for. Temporal fills in 1 s and 2.0 if it asks for none."""
        theirs = self.info.retry_policy
        first = theirs.initial_interval.total_seconds() if theirs else 0
        if theirs is None or (first, theirs.backoff_coefficient) == (1, 2):
            return 0
        longest = (
            theirs.maximum_interval.total_seconds() if theirs.maximum_interval else 100 * first
        )
        try:
            return min(first * theirs.backoff_coefficient ** (attempt - 1), longest)
        except OverflowError:
            return longest

    def _workflow_forbids_retry(self, error_type: str) -> bool:
        stricter = self.info.retry_policy
        forbidden = stricter.non_retryable_error_types if stricter else None
        return self._is_workflows_last or error_type in (forbidden or ())

    @property
    def _workflow_limit(self) -> int:
        """The attempts that the workflow allows; 0 for any number."""
        return self.info.retry_policy.maximum_attempts if self.info.retry_policy else 0

    @property
    def _is_workflows_last(self) -> bool:
        return 0 < self._workflow_limit <= self.info.attempt
