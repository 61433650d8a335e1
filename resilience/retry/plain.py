"""The retries of a plain call, whose first attempt has just failed."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any

import stamina
from stamina.instrumentation import RetryDetails, get_on_retry_hooks, set_on_retry_hooks
from stamina.typing import RetryHook

from resilience._internal import nesting
from resilience.attempts.config import RetryConfig
from resilience.policy.faults import is_cancellation, sqlstate
from resilience.policy.policy import GiveUp, Retry, decide
from resilience.telemetry.redaction import Redacted
from resilience.telemetry.retries import FailedAttempt, recovered
from resilience.temporal import context

ABORTED_TRANSACTION = "25P02"


@dataclass
class Call:
    config: RetryConfig
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    started: float
    collected: nesting.Collected
    error: Exception
    attempt: int = 1
    delay: float = 0

    def retry(self) -> Any:
        if self._will_retry(self.error):
            for attempt in self._loop(self._blocking_delay):
                if attempt.num > 1:
                    try:
                        with nesting.FurtherAttempt(self.collected):
                            return self._recovered(self.function(*self.args, **self.kwargs))
                    except Exception as error:
                        failure = error
                    if not self._will_retry(failure):
                        break
                with attempt:
                    raise self.error
        raise self.error

    async def retry_async(self) -> Any:
        if self._will_retry(self.error):
            async for attempt in self._loop(lambda _: self.delay):
                if attempt.num > 1:
                    try:
                        with nesting.FurtherAttempt(self.collected):
                            return self._recovered(await self.function(*self.args, **self.kwargs))
                    except Exception as error:
                        failure = error
                    if not self._will_retry(failure):
                        break
                with attempt:
                    raise self.error
        raise self.error

    def _loop(self, delay: Callable[[BaseException], float]) -> Any:
        _keep_stamina_quiet()
        attempts = self.config.policy().max_attempts
        return stamina.retry_context(delay, attempts, timeout=None, name=_Ours(self.config.name))

    def _blocking_delay(self, _: BaseException) -> float:
        if not context.in_activity():
            return self.delay
        context.sleep_in_activity(self.delay)
        return 0.0

    def _will_retry(self, error: Exception) -> bool:
        """Decide, log, and leave in `self.error` what to raise."""
        previous, self.error = self.error, error
        if (
            is_cancellation(error)
            or context.in_workflow()
            or context.masks_cancellation(error)
            or nesting.is_spent(self.config)
        ):
            return False
        policy, elapsed = self.config.policy(), monotonic() - self.started
        if self.attempt > 1 and sqlstate(error) == ABORTED_TRANSACTION:
            # The first error aborted the caller's transaction; only the caller can begin another.
            self.error = previous
            decision: Retry | GiveUp = GiveUp("aborted_transaction")
        else:
            decision = decide(policy, error, self.attempt, elapsed)
        if isinstance(decision, Retry) and nesting.left_statements_behind(self.collected):
            decision = GiveUp("open_transaction")  # only its owner can roll them back
        failed = FailedAttempt(
            self.config.name,
            self.attempt,
            policy.max_attempts,
            self.error,
            Redacted.of(self.error, (self.args, self.kwargs)),
            context.workflow_id(),
        )
        if isinstance(decision, GiveUp):
            failed.gave_up(decision.reason, elapsed)
            if decision.reason not in ("permanent", "open_transaction"):
                nesting.tell_outer_layer({self.config: None})
            if decision.reason != "permanent" or self.attempt > 1:
                self._add_note(decision.reason)
            return False
        failed.retry_scheduled(decision.delay)
        self.attempt += 1
        self.delay = 0.0 if RetryConfig.instant else decision.delay
        self.started -= decision.delay - self.delay  # skipped time counts towards max_elapsed
        return True

    def _add_note(self, reason: str) -> None:
        attempts = f"{self.attempt} attempt{'s' * (self.attempt > 1)}"
        note = f"{self.config.name} gave up after {attempts} ({reason})"
        with suppress(AttributeError, TypeError):  # a frozen exception takes no notes
            if note not in getattr(self.error, "__notes__", ()):
                self.error.add_note(note)

    def _recovered(self, result: Any) -> Any:
        recovered(self.config.name, self.attempt, monotonic() - self.started)
        return result


class _Ours(str):
    """The name of one of our loops, as stamina's hooks see it."""


@dataclass(frozen=True)
class _UnlessOurs:
    hook: RetryHook

    def __call__(self, details: RetryDetails) -> Any:
        return None if isinstance(details.name, _Ours) else self.hook(details)


def _keep_stamina_quiet() -> None:
    """Its hooks would log our errors unredacted. The application's own retries still reach them."""
    hooks = get_on_retry_hooks()
    if not all(isinstance(hook, _UnlessOurs) for hook in hooks):
        set_on_retry_hooks([h if isinstance(h, _UnlessOurs) else _UnlessOurs(h) for h in hooks])
