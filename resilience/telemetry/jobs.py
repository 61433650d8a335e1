"""What a job's workflow reports. It calls these only when it is not replaying."""

from temporalio.exceptions import ApplicationError

from resilience.telemetry import metrics
from resilience.telemetry.redaction import Redacted
from resilience.telemetry.retries import FailedAttempt


def ended(job: str, outcome: str, seconds: float) -> None:
    metrics.job_duration.record(seconds, {"job": job, "outcome": outcome})


def worker_lost(
    job: str, attempt: int, limit: int, error: ApplicationError, delay: float | None, id: str
) -> None:
    redacted = Redacted("WorkerLost", error.message, None, None)
    failed = FailedAttempt(job, attempt, limit, error, redacted, id)
    if delay is None:
        failed.failed_for_good("worker_lost", 0)
    else:
        failed.retry_scheduled(delay)
