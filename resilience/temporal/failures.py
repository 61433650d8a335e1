"""Errors as Temporal stores them."""

from typing import Any

from temporalio.exceptions import ApplicationError

from resilience.telemetry.failure import Redacted
from resilience.telemetry.redaction import hide_secrets


def as_application_error(redacted: Redacted, *details: Any, **options: Any) -> ApplicationError:
    error = ApplicationError(redacted.message, *details, type=redacted.type, **options)
    error.__cause__ = as_application_error(redacted.cause) if redacted.cause else None
    # A traceback quotes source lines, and somebody may have typed a password into one.
    stack = redacted.stack()
    return error.with_traceback(redacted.traceback if hide_secrets(stack) == stack else None)
