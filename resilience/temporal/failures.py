"""Errors as Temporal stores them."""

from datetime import timedelta
from typing import Any

from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from resilience.credentials import hide_secrets
from resilience.telemetry.failure import Redacted

# Temporal takes a delay of zero for "not set", and falls back on the workflow's policy.
SHORTEST_DELAY = 0.001
# The SDK logs a warning of its own for a failure of any other category.
QUIET = ApplicationErrorCategory.BENIGN


class HandedBack(ApplicationError):
    """The failure of an attempt whose body never ran."""

    def __init__(self, kind: str, message: str, delay: float) -> None:
        wait = timedelta(seconds=max(delay, SHORTEST_DELAY))
        super().__init__(message, type=kind, next_retry_delay=wait, category=QUIET)


def as_application_error(redacted: Redacted, *details: Any, **options: Any) -> ApplicationError:
    error = ApplicationError(redacted.message, *details, type=redacted.type, **options)
    error.__cause__ = as_application_error(redacted.cause) if redacted.cause else None
    # A traceback quotes source lines, and somebody may have typed a password into one.
    stack = redacted.stack()
    return error.with_traceback(redacted.traceback if hide_secrets(stack) == stack else None)
