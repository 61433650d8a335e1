"""An attempt at a job: an activity's, but counted by the workflow."""

from dataclasses import dataclass, field

from temporalio.exceptions import ApplicationError

from resilience.jobs.messages import Request
from resilience.policy.faults import is_cancellation
from resilience.temporal.activity_host import ActivityAttempt
from resilience.temporal.failures import QUIET, Converted, HandedBack, as_application_error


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

    def retry_after(self, converted: Converted, delay: float) -> ApplicationError:
        return as_application_error(
            converted.redacted,
            {"retry_in": delay},
            *converted.details,
            non_retryable=True,
            category=QUIET,
        )
