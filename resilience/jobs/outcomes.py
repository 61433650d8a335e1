"""How a job ended, as told by the error that Temporal gives for its workflow."""

from temporalio.exceptions import (
    ActivityError,
    ApplicationError,
    CancelledError,
    ChildWorkflowError,
    TerminatedError,
)

from resilience.jobs.status import Failure
from resilience.telemetry.redaction import redact

NEVER_BEGAN = "cancelled before it began"
BY_FORCE = "cancelled by force"
"""These two reasons for terminating a workflow make it a cancelled job, and not a failed one."""


def real_cause(error: BaseException) -> BaseException:
    """What lies inside Temporal's wrappers around a workflow's error."""
    cause = error.__cause__ or error
    while isinstance(cause, ActivityError | ChildWorkflowError) and cause.cause:
        cause = cause.cause
    return cause


def is_cancelled(cause: BaseException) -> bool:
    was_ours = isinstance(cause, TerminatedError) and cause.message in (NEVER_BEGAN, BY_FORCE)
    return was_ours or isinstance(cause, CancelledError)


def failure_of(error: BaseException) -> Failure:
    kind = error.type if isinstance(error, ApplicationError) else None
    return Failure(kind or type(error).__name__, redact(getattr(error, "message", str(error))))
