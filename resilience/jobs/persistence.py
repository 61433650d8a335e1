"""The client's own calls, under the retry policy."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar, get_args

from resilience.errors import JobError, UnreadablePayload
from resilience.retry.decorator import resilient

T = TypeVar("T")

Operation = Literal["run", "resume", "enqueue", "cancel", "retry", "status"]


async def with_retries(operation: Operation, call: Callable[[], Awaitable[T]]) -> T:
    """Retry `call` as the job named `operation`."""
    answer: T | JobError | UnreadablePayload = await _RETRIED[operation](call)
    if isinstance(answer, JobError | UnreadablePayload):
        raise answer
    return answer


async def _attempt(call: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return await call()
    except (JobError, UnreadablePayload) as refusal:  # an answer, and not a failure to log
        return refusal


_RETRIED = {name: resilient(_attempt, name=name) for name in get_args(Operation)}
_RETRIED["status"] = resilient(_attempt, name="status", max_retries=2)
