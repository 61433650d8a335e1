"""Whether a call runs in a workflow or an activity. Nothing here imports Temporal."""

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


def activity_key() -> str:
    """The running activity's receipt key. It is the same over attempts, and new in a new run."""
    info = sys.modules["temporalio.activity"].info()
    key = f"activity:{info.namespace}:{info.workflow_run_id or info.activity_run_id}:{info.activity_id}"
    if info.activity_id.isdecimal() or info.is_local or not info.workflow_id:
        return key
    # A workflow that chooses an id may use it again. A local activity's time changes after a crash.
    return f"{key}:{info.scheduled_time.timestamp():.3f}"


def sleep_in_activity(seconds: float) -> None:
    """Temporal's cancellation of a thread is not delivered during a sleep, so take short ones."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, 0.05))
        activity = sys.modules["temporalio.activity"]
        # A job's executor interrupts its thread, and knows a timeout of Temporal's from a request.
        if activity.is_cancelled() and not activity.info().activity_type.startswith("resilience."):
            raise sys.modules["temporalio.exceptions"].CancelledError


def masks_cancellation(error: BaseException, callers_own: BaseException | None) -> bool:
    """Whether `error` came from cleaning up after a cancellation, which a retry would swallow.

    `callers_own` is what the caller was handling: one that is cleaning up still gets its retries.
    """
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
