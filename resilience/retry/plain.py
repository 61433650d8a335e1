"""The host of a plain call, once it needs more than one direct attempt. stamina is its loop."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import stamina
from stamina.instrumentation import RetryDetails, get_on_retry_hooks, set_on_retry_hooks
from stamina.typing import RetryHook

from resilience import settings
from resilience._internal import nesting
from resilience.attempts import identity, pipeline
from resilience.attempts.attempt import Attempt, Failed, Outcome, Proceed, Retry, Stage, Succeeded
from resilience.attempts.config import RetryConfig
from resilience.attempts.giving_up import on_give_up
from resilience.attempts.resources import Use
from resilience.attempts.using import PlainUse
from resilience.errors import ResourceUnavailable
from resilience.policy.faults import is_cancellation, retry_after, sqlstate
from resilience.policy.policy import Policy
from resilience.postgres.resources import current_resources
from resilience.temporal import context

ABORTED_TRANSACTION = "25P02"


class _Again(Exception):
    """What stamina is given in place of the real error, to make it wait and go round."""


@dataclass
class Call:
    """One call of a `@resilient` function."""

    config: RetryConfig
    function: Callable[[], Any]
    arguments: object
    named_arguments: Callable[[], dict[str, Any]]
    uses: Callable[[], list[Use]]
    started: float
    collected: nesting.Collected
    error: Exception | None
    """That of the last attempt. None if the decorator has made none, since a resource comes first."""
    is_async: bool
    callers_own: BaseException | None = field(default_factory=sys.exception)
    delay: float = 0

    async def retry(self) -> Outcome:
        """Pass the outcome to `result_of`."""
        is_made = self.error is not None
        if context.in_workflow() or (self.error and is_cancellation(self.error)):
            return Failed(cast(Exception, self.error))
        _keep_stamina_quiet()
        policy = _within_staminas_switches(self.config.policy())
        loop: Any = stamina.retry_context(self._delay, None, None, name=_Ours(self.config.name))
        rounds = aiter(loop) if self.is_async else iter(loop)
        while True:
            round = await anext(rounds) if self.is_async else next(rounds)
            attempt = Attempt(self.config.name, policy, round.num, 0, self.arguments, self.is_async)
            attempt.workflow_id, attempt.started = context.workflow_id(), self.started
            attempt.named_arguments = self.named_arguments
            stages: list[Stage] = [on_give_up] if self._has_its_own_hook(policy) else []
            stages += [pipeline.report, self._spare_outer_layers, pipeline.classify]
            if is_made and attempt.number == 1:
                outcome = await pipeline.run(attempt, stages, partial(self._judge, attempt))
            else:
                stages += [PlainUse(current_resources(), self.uses)] if policy.uses else []
                outcome = await pipeline.run(attempt, stages, partial(self._call, attempt))
            if not isinstance(outcome, Retry):
                return outcome
            self.error = outcome.error
            self.delay = 0 if RetryConfig.instant or stamina.is_testing() else outcome.delay
            self.started -= outcome.delay - self.delay  # skipped time counts towards max_elapsed
            with round:
                raise _Again

    def _has_its_own_hook(self, policy: Policy) -> bool:
        """The one in `[retry]` is only for the outermost work, which may yet succeed."""
        is_inner = nesting.OUTER in self.collected or identity.running.get() is not None
        is_general = policy.on_give_up is settings.current().retry.on_give_up
        return policy.on_give_up is not None and not (is_inner and is_general)

    async def _judge(self, attempt: Attempt) -> Outcome:
        """The outcome of the attempt that the decorator has made."""
        assert self.error
        if attempt.policy.uses:
            PlainUse(current_resources(), self.uses).record(
                attempt, self.error, self.uses(), self.started
            )
        if self._is_not_ours(self.error):
            return Failed(self.error)
        return pipeline.outcome_of(attempt, self.error)

    async def _call(self, attempt: Attempt) -> Outcome:
        try:
            with nesting.FurtherAttempt(self.collected):
                return await pipeline.call(attempt, self.function)
        except Exception as error:
            if self._is_not_ours(error):
                return Failed(error)
            raise

    def _is_not_ours(self, error: Exception) -> bool:
        return (
            is_cancellation(error)
            or isinstance(error, ResourceUnavailable)
            or context.masks_cancellation(error, self.callers_own)
            or nesting.is_spent(self.config)
        )

    async def _spare_outer_layers(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        """The stage that leaves a transaction to its owner, and tells outer calls what is spent."""
        outcome = await proceed()
        if isinstance(outcome, Failed) and isinstance(outcome.error, ResourceUnavailable):
            outcome = Failed(outcome.error, outcome.description, outcome.reason or "unavailable")
            outcome.error.__context__ = None if outcome.error is self.error else self.error
        if not isinstance(outcome, Retry | Failed) or outcome.description is None:
            return outcome
        if self.error and attempt.number > 1 and sqlstate(outcome.error) == ABORTED_TRANSACTION:
            outcome = Failed(self.error, attempt.description_of(self.error), "aborted_transaction")
        elif isinstance(outcome, Retry) and nesting.left_statements_behind(self.collected):
            outcome = Failed(outcome.error, outcome.description, "open_transaction")
        elif isinstance(outcome, Retry) and _is_for_the_job(outcome.error, attempt.policy):
            return Failed(outcome.error)
        if isinstance(outcome, Failed):
            if outcome.reason not in ("permanent", "open_transaction"):
                nesting.tell_outer_layer({self.config: None})
            if outcome.reason != "permanent" or attempt.number > 1:
                _add_note(attempt, outcome)
        return outcome

    def _delay(self, _: BaseException) -> float:
        if self.is_async or not context.in_activity():
            return float(self.delay)
        context.sleep_in_activity(self.delay)
        return 0.0


def result_of(outcome: Outcome) -> Any:
    if isinstance(outcome, Succeeded):
        return outcome.value
    assert isinstance(outcome, Failed)
    raise outcome.error


def _is_for_the_job(error: Exception, policy: Policy) -> bool:
    """Whether it asks for a longer wait than a plain call makes, and durable work can make it."""
    return identity.running.get() is not None and (retry_after(error) or 0) > policy.max_delay


def _add_note(attempt: Attempt, outcome: Failed) -> None:
    attempts = f"{attempt.number} attempt{'s' * (attempt.number > 1)}"
    note = f"{attempt.name} gave up after {attempts} ({outcome.reason})"
    with suppress(AttributeError, TypeError):  # a frozen exception takes no notes
        if note not in getattr(outcome.error, "__notes__", ()):
            outcome.error.add_note(note)


def _within_staminas_switches(policy: Policy) -> Policy:
    """The policy, cut to what `stamina.set_active` and `set_testing` allow, so the logs are true."""
    if not stamina.is_active():
        return policy.model_copy(update={"enabled": False})
    if not stamina.is_testing():
        return policy
    allowed = 0
    with suppress(_Again):  # stamina tells the number only by going round, which takes no time here
        for round in stamina.retry_context(_Again, policy.max_attempts, None, name=_Ours()):
            allowed += 1
            with round:
                raise _Again
    return policy.model_copy(update={"max_retries": min(allowed - 1, policy.max_retries)})


class _Ours(str):
    """The name of one of our loops, as stamina's hooks see it."""


@dataclass(frozen=True)
class _UnlessOurs:
    """One of stamina's hooks, which is not called for our loops."""

    hook: RetryHook

    def __call__(self, details: RetryDetails) -> Any:
        return None if isinstance(details.name, _Ours) else self.hook(details)


def _keep_stamina_quiet() -> None:
    """Its hooks would log each retry a second time. The application's own retries still reach them."""
    hooks = get_on_retry_hooks()
    if not all(isinstance(hook, _UnlessOurs) for hook in hooks):
        set_on_retry_hooks([h if isinstance(h, _UnlessOurs) else _UnlessOurs(h) for h in hooks])
