"""How our workflows call their activities, and read what comes back."""

import asyncio
from datetime import timedelta
from typing import Any, NoReturn

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

HEARTBEAT_TIMEOUT = timedelta(seconds=10)
# Temporal repeats only the attempts that were handed back unspent. The rest come here to be counted.
HAND_BACKS_ONLY = RetryPolicy(
    non_retryable_error_types=["TemporalTimeout:Heartbeat", "TemporalTimeout:StartToClose"]
)


def retry_in(error: BaseException | None) -> float | None:
    """The delay that a failed attempt asks for, if it is to be retried."""
    details = error.details if isinstance(error, ApplicationError) else ()
    asked = details[0].get("retry_in") if details and isinstance(details[0], dict) else None
    return None if asked is None else float(asked)


def raise_cause(error: FailureError) -> NoReturn:
    """Fail with the job's own error, rather than "activity failed"."""
    raise (
        error.cause
        if isinstance(error, ActivityError) and isinstance(error.cause, FailureError)
        else error
    )


def stop_if_cancelled() -> None:
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


async def despite_cancellation(task: "asyncio.Future[Any]") -> Any:
    while not task.done():
        try:
            await workflow.wait([task])
        except asyncio.CancelledError:
            if workflow.cancellation_reason() is None or workflow.unsafe.is_read_only():
                raise
    return task.result()
