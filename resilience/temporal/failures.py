"""Errors as Temporal stores them."""

from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Self

from temporalio import activity
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import DataConverter, DefaultFailureConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from resilience._internal.credentials import hide_secrets
from resilience.telemetry.redaction import Redacted, redact

# Temporal takes a delay of zero for "not set", and falls back on the workflow's policy.
MIN_DELAY = 0.001
# The SDK logs a warning of its own for a failure of any other category.
QUIET = ApplicationErrorCategory.BENIGN

worker_converter: ContextVar[DataConverter | None] = ContextVar("worker_converter", default=None)
"""Set by the plugin, since a sync activity has no other way to its worker's converter."""


class HandedBack(ApplicationError):
    """The failure of an attempt whose body never ran."""

    def __init__(self, kind: str, message: str, delay: float) -> None:
        wait = timedelta(seconds=max(delay, MIN_DELAY))
        super().__init__(message, type=kind, next_retry_delay=wait, category=QUIET)


def as_application_error(redacted: Redacted, *details: Any, **options: Any) -> ApplicationError:
    error = ApplicationError(redacted.message, *details, type=redacted.type, **options)
    error.__cause__ = as_application_error(redacted.cause) if redacted.cause else None
    # A traceback quotes source lines, and somebody may have typed a password into one.
    stack = redacted.stack()
    return error.with_traceback(redacted.traceback if hide_secrets(stack) == stack else None)


@dataclass(frozen=True)
class Converted:
    """An error as the worker's failure converter describes it, redacted."""

    redacted: Redacted
    details: Sequence[RawValue] = ()
    non_retryable: bool = False
    min_delay: float = 0

    @classmethod
    def of(cls, error: BaseException, arguments: object) -> Self:
        redacted = Redacted.of(error, arguments)
        if (theirs := _by_custom_converter(error)) is None:
            return cls(redacted)
        info, message = theirs.application_failure_info, redact(theirs.message, arguments, error)
        return cls(
            replace(redacted, type=info.type or redacted.type, message=message),
            [RawValue(payload) for payload in info.details.payloads],
            info.non_retryable,
            info.next_retry_delay.ToTimedelta().total_seconds(),
        )


def _by_custom_converter(error: BaseException) -> Failure | None:
    with suppress(Exception):  # there is no client, or the user's converter is broken
        converter = worker_converter.get() or activity.client().data_converter
        if converter.failure_converter_class.__module__ != DefaultFailureConverter.__module__:
            failure, payloads = Failure(), activity.payload_converter()
            converter.failure_converter.to_failure(error, payloads, failure)
            if failure.HasField("encoded_attributes"):
                failure.message = payloads.from_payloads([failure.encoded_attributes])[0]["message"]
            return failure
    return None


def standing_for(original: BaseException, failure: ApplicationError) -> ApplicationError:
    """Let interceptors reach the real error. Converters and tracebacks skip a suppressed context."""
    vars(failure)["original"] = failure.__context__ = original
    failure.__suppress_context__ = True
    return failure
