"""The log events and metrics of attempts and locks."""

from dataclasses import dataclass
from time import monotonic
from typing import Any

from resilience.policy.faults import sqlstate
from resilience.telemetry import log, metrics
from resilience.telemetry.redaction import Redacted, redact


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

    def gave_up(self, reason: str, elapsed: float) -> None:
        metrics.give_ups.add(1, {"job": self.job, "reason": reason})
        log.error(
            "retry.gave_up",
            **self._fields(),
            reason=reason,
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
