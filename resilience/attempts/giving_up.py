"""Tells the user's `on_give_up` function about work that has failed for good."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any

from resilience._internal.sync_bridge import maybe_await
from resilience.attempts.attempt import Attempt, Failed, Outcome, Proceed
from resilience.policy.faults import is_cancellation
from resilience.telemetry import log
from resilience.telemetry.redaction import Redacted

TIMEOUT = 30.0

_is_inside = ContextVar("is_inside_on_give_up", default=False)


@dataclass(frozen=True)
class FailedWork:
    """What `on_give_up` is told about the job, map item, activity or call that has failed."""

    name: str
    """The name of the job, activity or function."""
    id: str | None
    """The id of the job or the map item, or of the workflow that the activity ran in."""
    attempt: int
    """The number of its last attempt."""
    reason: str
    """Why no attempt follows, as in the log event `retry.gave_up`: "permanent", "max_retries" and so
    on.
    """
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Its arguments, by the names of its parameters. It is empty if they could not be read."""


async def on_give_up(attempt: Attempt, proceed: Proceed) -> Outcome:
    """The stage for work whose policy names such a function."""
    outcome = await proceed()
    if isinstance(outcome, Failed) and outcome.reason and (hook := attempt.policy.on_give_up):
        number, arguments = attempt.counted_number, attempt.named_arguments()
        work = FailedWork(attempt.name, attempt.workflow_id, number, outcome.reason, arguments)
        await notify(hook, outcome.error, work, is_async=attempt.is_async)
    return outcome


async def notify(
    hook: Callable[..., Any], error: Exception, work: FailedWork, *, is_async: bool
) -> None:
    """An error of the function's own is logged, and never takes the place of the work's."""
    if _is_inside.get():  # or a call that fails inside it would call it again, without end
        return
    token = _is_inside.set(True)

    async def finish(answer: object) -> None:
        await asyncio.wait_for(maybe_await(answer), TIMEOUT)

    try:
        if inspect.iscoroutinefunction(hook) or not is_async:
            answer = hook(error, work)
        else:
            answer = await asyncio.wait_for(asyncio.to_thread(hook, error, work), TIMEOUT)
        if is_async:
            await finish(answer)
        elif inspect.isawaitable(answer):  # this thread may have a loop, which the caller blocks
            with ThreadPoolExecutor(1) as thread:
                thread.submit(copy_context().run, asyncio.run, finish(answer)).result()
    except Exception as failure:
        if is_cancellation(failure):
            raise
        shown = Redacted.of(failure, work.arguments)
        log.error(
            "retry.on_give_up_failed", job=work.name, error_type=shown.type, error=shown.message
        )
    finally:
        _is_inside.reset(token)
