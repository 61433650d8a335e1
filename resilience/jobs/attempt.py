"""An attempt at a job: an activity's, but counted by the workflow."""

from dataclasses import dataclass, field

from temporalio.exceptions import ApplicationError

from resilience.jobs.wire import Request
from resilience.policy.faults import is_cancellation
from resilience.retry.handover import ActivityAttempt
from resilience.telemetry.failure import Redacted
from resilience.temporal.failures import QUIET, HandedBack, as_application_error


@dataclass
class JobAttempt(ActivityAttempt):
    request: Request = field(kw_only=True)

    @property
    def number(self) -> int:
        return self.request.attempt

    @property
    def elapsed(self) -> float:
        return self.request.elapsed + super().elapsed

    def passes_untouched(self, error: Exception) -> bool:
        return isinstance(error, HandedBack) or is_cancellation(error)

    def retry_after(self, redacted: Redacted, delay: float) -> ApplicationError:
        return as_application_error(
            redacted, {"retry_in": delay}, non_retryable=True, category=QUIET
        )
