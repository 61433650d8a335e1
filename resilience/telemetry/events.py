"""The log events and metrics of attempts, locks and resources."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from resilience.policy.faults import is_database_error, sqlstate
from resilience.telemetry import log, metrics
from resilience.telemetry.redaction import Redacted, redact

USES_HINT = 'with uses="NAME", durable work waits out a service that is down or throttles it'


@dataclass(frozen=True)
class FailedAttempt:
    """The fields that the events of a failed attempt share."""

    job: str
    attempt: int
    max_attempts: int
    error: BaseException
    redacted: Redacted
    workflow_id: str | None

    def retry_scheduled(self, delay: float) -> None:
        metrics.retries.add(1, {"job": self.job})
        log.warning("retry.scheduled", **self._fields(), delay=round(delay, 4))

    def gave_up(self, reason: str, elapsed: float, *, needs_uses: bool = False) -> None:
        hint = {"hint": USES_HINT} if needs_uses and not is_database_error(self.error) else {}
        metrics.give_ups.add(1, {"job": self.job, "reason": reason})
        log.error(
            "retry.gave_up",
            **self._fields(),
            reason=reason,
            **hint,
            elapsed=round(elapsed, 3),
            exception=self.redacted.render(),
        )

    def _fields(self) -> dict[str, Any]:
        fields = {
            "job": self.job,
            "attempt": self.attempt,
            "max_attempts": self.max_attempts,
            "error_type": self.redacted.type,
            "error": self.redacted.message,
            "sqlstate": sqlstate(self.error),
            "workflow_id": self.workflow_id,
        }
        return {name: value for name, value in fields.items() if value is not None}


def recovered(job: str, attempt: int, elapsed: float) -> None:
    metrics.recoveries.add(1, {"job": job})
    log.info("retry.recovered", job=job, attempt=attempt, elapsed=round(elapsed, 3))


def job_ended(job: str, outcome: str, seconds: float) -> None:
    metrics.job_duration.record(seconds, {"job": job, "outcome": outcome})


def lock_waited(since: float, *, acquired: bool) -> None:
    metrics.lock_wait.record(
        monotonic() - since, {"outcome": "acquired" if acquired else "timeout"}
    )


def lock_lost(lock: object, why: BaseException | str) -> None:
    metrics.lock_losses.add(1)
    log.warning(
        "lock.lost",
        lock=_shown(lock),
        error=why if isinstance(why, str) else Redacted.of(why).message,
    )


def release_failed(lock: object, error: BaseException) -> None:
    metrics.failed_releases.add(1)
    log.warning("lock.release_failed", lock=_shown(lock), error=Redacted.of(error).message)


def _shown(lock: object) -> object:
    """A key may have been made from the running job's arguments."""
    return lock if (shown := redact(str(lock))) == str(lock) else shown


def callback_failed(error: Exception) -> None:
    shown = Redacted.of(error)
    log.error(
        "on_commit.failed", error_type=shown.type, error=shown.message, exception=shown.render()
    )


_open_breakers = Counter[str]()
"""By resource. One with a key has a breaker for each, and only the first and last are logged."""
_breakers_mutex = threading.Lock()
_throttled_at: dict[str, float] = {}


def breaker_opened(resource: str, describe: Callable[[], str]) -> None:
    if _count_breakers(resource, 1) == 1:
        log.warning("breaker.opened", resource=resource, error=describe())


def breaker_closed(resource: str, duration: float | None) -> None:
    """With no duration, nothing has called the resource for a while."""
    if _count_breakers(resource, -1) == 0:
        log.info("breaker.closed", resource=resource, duration=duration and round(duration, 3))


def _count_breakers(resource: str, change: int) -> int:
    metrics.open_breakers.add(change, {"resource": resource})
    with _breakers_mutex:
        _open_breakers[resource] += change
        return _open_breakers[resource]


def throttled(resource: str, *, is_first: bool) -> None:
    metrics.refusals.add(1, {"resource": resource})
    if is_first and monotonic() - _throttled_at.get(resource, -inf) > 60:
        _throttled_at[resource] = monotonic()
        log.warning("resource.throttled", resource=resource)


def resource_waited(resource: str, since: float) -> None:
    metrics.resource_wait.record(monotonic() - since, {"resource": resource})
