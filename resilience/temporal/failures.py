"""Errors as Temporal stores them."""

from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.api.failure.v1 import Failure
from temporalio.common import RawValue
from temporalio.converter import DataConverter, DefaultFailureConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from resilience._internal.credentials import hide_secrets
from resilience.attempts.attempt import Deferred, Description, Failed, Retry, describe
from resilience.telemetry.redaction import Redacted, redact

worker_converter: ContextVar[DataConverter | None] = ContextVar("worker_converter", default=None)
"""Set by the plugin, since a sync activity has no other way to its worker's converter."""


def to_temporal_failure(
    outcome: Retry | Deferred | Failed, *details: Any, **options: Any
) -> ApplicationError:
    """What an activity raises for an outcome. Its `original` is the real error, for interceptors."""
    if not isinstance(
        outcome, Failed
    ):  # the SDK logs a warning for a failure of any other category
        options["category"] = ApplicationErrorCategory.BENIGN
    if isinstance(outcome, Deferred):
        return ApplicationError(outcome.reason, *details, type=outcome.kind, **options)
    description = outcome.description or describe(outcome.error, ())
    failure = _as_application_error(description.redacted, *details, *description.details, **options)
    # Converters and tracebacks skip a suppressed context.
    vars(failure)["original"] = failure.__context__ = outcome.error
    failure.__suppress_context__ = True
    return failure


def _as_application_error(redacted: Redacted, *details: Any, **options: Any) -> ApplicationError:
    error = ApplicationError(redacted.message, *details, type=redacted.type, **options)
    error.__cause__ = _as_application_error(redacted.cause) if redacted.cause else None
    # A traceback quotes source lines, and somebody may have typed a password into one.
    stack = redacted.stack()
    return error.with_traceback(redacted.traceback if hide_secrets(stack) == stack else None)


def describe_with_converter(error: BaseException, arguments: object) -> Description:
    """An error as the worker's failure converter describes it, redacted."""
    redacted = Redacted.of(error, arguments)
    if (theirs := _by_custom_converter(error)) is None:
        return Description(redacted)
    info, message = theirs.application_failure_info, redact(theirs.message, arguments, error)
    return Description(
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
