"""One attempt of an activity. Temporal carries out what is decided about its failure."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from time import monotonic
from typing import Any, Self

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from resilience.policy.decision import GiveUp, Retry, decide
from resilience.policy.faults import is_cancellation
from resilience.policy.policy import Policy
from resilience.retry.guard import Guard
from resilience.telemetry.failure import Redacted
from resilience.telemetry.redaction import hide_secrets
from resilience.telemetry.retries import FailedAttempt, recovered
from resilience.twins import run_blocking

# Temporal takes a delay of zero for "not set", and falls back on the workflow's policy.
SHORTEST_DELAY = 0.001

_inside: ContextVar[bytes | None] = ContextVar("inside", default=None)


@dataclass
class ActivityAttempt:
    guard: Guard
    info: activity.Info
    arguments: object
    started: float = field(default_factory=monotonic)

    @classmethod
    def of_running(cls, guard: Guard, name: str | None, arguments: object) -> Self | None:
        """None if the function is not the running activity, but only called by it."""
        info = activity.info()
        if name not in (None, info.activity_type) or _inside.get() == info.task_token:
            return None
        return cls(guard, info, arguments)

    def run_blocking(self, body: Callable[[], Any]) -> Any:
        async def call() -> Any:
            return body()

        return run_blocking(self.run(call))

    async def run(self, body: Callable[[], Awaitable[Any]]) -> Any:
        token = _inside.set(self.info.task_token)
        try:
            result = await body()
        except Exception as error:
            if isinstance(error, ApplicationError) or is_cancellation(error):
                raise
            failure = self._hand_over(error)
        else:
            if self.info.attempt > 1:
                recovered(self.guard.name, self.info.attempt, self.elapsed)
            return result
        finally:
            _inside.reset(token)
        raise failure  # outside the `except`, or the SDK would log the original as its context

    @property
    def elapsed(self) -> float:
        """Since the first attempt was scheduled. The server's clock is compared only with itself."""
        before = self.info.started_time - self.info.scheduled_time
        return max(before.total_seconds(), 0) + monotonic() - self.started

    def _hand_over(self, error: Exception) -> ApplicationError:
        policy = self.guard.policy()
        redacted = Redacted.of(error, self.arguments)
        failed = FailedAttempt(
            self.guard.name,
            self.info.attempt,
            min(policy.max_attempts, self._workflow_limit() or policy.max_attempts),
            error,
            redacted,
            self.info.workflow_id,
        )
        decision = self._decide(policy, error)
        if isinstance(decision, GiveUp):
            failed.gave_up(decision.reason, self.elapsed)
            # Where the workflow's own policy ends it, let Temporal say so in the failure.
            return _copy(redacted, non_retryable=decision.reason != "retry_policy")
        failed.retry_scheduled(decision.delay)
        delay = SHORTEST_DELAY if Guard.instant else max(decision.delay, SHORTEST_DELAY)
        # The SDK logs a warning of its own for any category but this.
        benign = ApplicationErrorCategory.BENIGN
        return _copy(redacted, next_retry_delay=timedelta(seconds=delay), category=benign)

    def _decide(self, policy: Policy, error: Exception) -> Retry | GiveUp:
        decision = decide(policy, error, self.info.attempt, self.elapsed)
        stricter = self.info.retry_policy
        if isinstance(decision, Retry) and (
            0 < self._workflow_limit() <= self.info.attempt
            or (stricter and type(error).__name__ in (stricter.non_retryable_error_types or ()))
        ):
            return GiveUp("retry_policy")
        return decision

    def _workflow_limit(self) -> int:
        """The attempts that the workflow allows; 0 for any number."""
        return self.info.retry_policy.maximum_attempts if self.info.retry_policy else 0


def _copy(redacted: Redacted, **options: Any) -> ApplicationError:
    error = ApplicationError(redacted.message, type=redacted.type, **options)
    error.__cause__ = _copy(redacted.cause) if redacted.cause else None
    # A traceback quotes source lines, and somebody may have typed a password into one.
    stack = redacted.stack()
    return error.with_traceback(redacted.traceback if hide_secrets(stack) == stack else None)
