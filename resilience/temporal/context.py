"""Where a call finds itself. Nothing here imports Temporal: a program that uses it already has."""

import asyncio
import sys
import time

from resilience.policy.faults import is_cancellation


def in_workflow() -> bool:
    workflow = sys.modules.get("temporalio.workflow")
    return workflow is not None and bool(workflow.in_workflow())


def in_activity() -> bool:
    activity = sys.modules.get("temporalio.activity")
    return activity is not None and bool(activity.in_activity())


def workflow_id() -> str | None:
    return sys.modules["temporalio.activity"].info().workflow_id if in_activity() else None


def sleep_in_activity(seconds: float) -> None:
    """Temporal's cancellation of a thread is not delivered during a sleep, so take short ones."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        if sys.modules["temporalio.activity"].is_cancelled():
            raise sys.modules["temporalio.exceptions"].CancelledError


def masks_cancellation(error: BaseException) -> bool:
    """Whether `error` came from cleaning up after a cancellation, which a retry would swallow."""
    callers_own = sys.exception()  # a caller that is itself cleaning up still gets its retries
    link: BaseException | None = error
    seen = set()
    while link is not None and link is not callers_own and id(link) not in seen:
        if isinstance(link, asyncio.CancelledError):
            return _task_is_cancelled()  # timeouts and task groups cancel too, and take it back
        if is_cancellation(link):
            return True
        seen.add(id(link))
        link = link.__context__
    return False


def _task_is_cancelled() -> bool:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        return False
    return task is not None and task.cancelling() > 0
