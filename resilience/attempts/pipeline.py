"""Runs an attempt through its stages, and has the two stages that every host begins with."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from resilience.attempts.attempt import (
    Attempt,
    Deferred,
    Failed,
    Outcome,
    Proceed,
    Retry,
    Stage,
    Succeeded,
)
from resilience.attempts.pacing import MAX_PAUSE
from resilience.policy import policy as rules
from resilience.policy.faults import is_cancellation, retry_after, service_fault
from resilience.telemetry import events


async def run(attempt: Attempt, stages: Sequence[Stage], body: Proceed) -> Outcome:
    """The first stage is the outermost. Only a cancellation is raised; all else is an outcome."""
    for stage in reversed(stages):
        body = partial(stage, attempt, body)
    return await body()


async def call(attempt: Attempt, function: Callable[[], Any]) -> Outcome:
    """The usual body of a pipeline: call the user's function."""
    try:
        return Succeeded(await function() if attempt.is_async else function())
    except StopIteration as error:  # which would become a RuntimeError on leaving a coroutine
        return outcome_of(attempt, error)


async def report(attempt: Attempt, proceed: Proceed) -> Outcome:
    """Log and count the outcome."""
    outcome = await proceed()
    if isinstance(outcome, Succeeded):
        if attempt.counted_number > 1:
            events.recovered(attempt.name, attempt.counted_number, attempt.elapsed)
    elif not isinstance(outcome, Deferred) and outcome.description:
        failed = events.FailedAttempt(
            attempt.name,
            attempt.counted_number,
            int(min(attempt.policy.max_attempts, attempt.caller.max_attempts)),
            outcome.error,
            outcome.description.redacted,
            attempt.workflow_id,
        )
        if isinstance(outcome, Retry):
            failed.retry_scheduled(outcome.delay)
        else:
            is_exposed = not attempt.policy.uses and outcome.reason in (
                "max_retries",
                "max_elapsed",
            )
            needs_uses = is_exposed and service_fault(outcome.error) in ("unavailable", "throttled")
            failed.gave_up(outcome.reason, attempt.elapsed, needs_uses=needs_uses)
    return outcome


async def classify(attempt: Attempt, proceed: Proceed) -> Outcome:
    """Turn an error into `Retry` or `Failed`."""
    try:
        return await proceed()
    except Exception as error:
        if is_cancellation(error):
            raise
        return outcome_of(attempt, error)


def outcome_of(
    attempt: Attempt,
    error: Exception,
    *,
    counted_as: tuple[int, float] | None = None,
    delay: float | None = None,
) -> Retry | Failed:
    """Apply the policy, and then the caller's stricter one.

    `counted_as` replaces the attempt's number and elapsed time. `delay` retries whatever they are.
    """
    description, caller = attempt.description_of(error), attempt.caller
    if description.non_retryable:
        return Failed(error, description, "permanent")
    number, elapsed = counted_as or attempt.counted_as or (attempt.number, attempt.elapsed)
    min_delay = max(description.min_delay, caller.interval(number))
    if attempt.identity and (asked := retry_after(error)):  # durable work can wait past `max_delay`
        min_delay = max(min_delay, min(asked, MAX_PAUSE))
    if delay is None:
        decision = rules.decide(attempt.policy, error, number, elapsed, min_delay=min_delay)
        if isinstance(decision, rules.GiveUp):
            return Failed(error, description, decision.reason)
        delay = decision.delay
    is_forbidden = description.redacted.type in caller.non_retryable_types
    if is_forbidden or attempt.number >= caller.max_attempts:
        return Failed(error, description, "retry_policy")
    return Retry(error, description, max(delay, min_delay))
