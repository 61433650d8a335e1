"""What Temporal knows about a job, in our terms."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowFailureError,
    WorkflowHandle,
)
from temporalio.common import RawValue
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

from resilience.codec import codec_for
from resilience.jobs import wire
from resilience.jobs.status import Failure, JobState, JobStatus, MapProgress, Progress
from resilience.telemetry.redaction import redact

Handle = WorkflowHandle[Any, Any]

STATES = {
    "Running": JobState.RUNNING,
    "Completed": JobState.SUCCEEDED,
    "Failed": JobState.FAILED,
    "TimedOut": JobState.FAILED,
    "Canceled": JobState.CANCELLED,
    "Terminated": JobState.CANCELLED,
}
_LONG_POLL = 70


@dataclass(frozen=True)
class Record:
    """A job's status, and what the archive and `retry` need besides."""

    status: JobStatus
    task_queue: str
    result: str | None = None
    lineage: str | None = None


def summary(execution: WorkflowExecution) -> JobStatus:
    name = execution.status.name.title().replace("_", "") if execution.status else ""
    state = STATES.get(name, JobState.RUNNING)
    due = execution.execution_time
    if state is JobState.RUNNING and due and due > datetime.now(UTC):
        state = JobState.QUEUED
    finished = execution.close_time if state.is_final else None
    return JobStatus(execution.id, execution.workflow_type, state, execution.start_time, finished)


async def read(client: Client, id: str, *, in_detail: bool = True) -> Record:
    handle = client.get_workflow_handle(id, result_type=RawValue)
    described = await handle.describe()
    status, result = summary(described), None
    if status.state.is_final:
        try:
            result = wire.text(await handle.result())
            status = replace(status, result=codec_for(Any).decode(result))
        except ValueError:  # a user's workflow, whose converter does not write JSON
            result = "null"
        except WorkflowFailureError as error:
            if status.state is JobState.FAILED:
                status = replace(status, error=failure_of(real_cause(error)))
    else:
        if has_not_begun(described):
            status = replace(status, state=JobState.QUEUED)
        if in_detail:
            status = await _with_details(client, handle, described, status)
    lineage = await described.memo_value(wire.LINEAGE_MEMO, None, type_hint=RawValue)
    return Record(status, described.task_queue, result, wire.text(lineage) if lineage else None)


def has_not_begun(described: WorkflowExecutionDescription) -> bool:
    task = described.raw_description.pending_workflow_task
    return described.history_length <= 2 and not task.HasField("started_time")


async def _with_details(
    client: Client, handle: Handle, described: WorkflowExecutionDescription, status: JobStatus
) -> JobStatus:
    bookmarks = await described.memo_value(wire.BOOKMARKS_MEMO, {})
    problem = next(filter(None, bookmarks.values()), None)
    for pending in described.raw_description.pending_activities[:1]:
        status = replace(status, step=pending.activity_type.name, attempt=pending.attempt)
        if pending.activity_type.name == wire.STEP:
            step, _, attempt = pending.activity_id.rpartition("#")
            details = await texts(client, pending.heartbeat_details.payloads)
            progress = codec_for(Progress).decode(details[0]) if details else None
            status = replace(status, step=step, attempt=int(attempt), progress=progress)
        if pending.HasField("last_failure") and not pending.HasField("last_started_time"):
            problem = redact(pending.last_failure.message)
    if packed := await described.memo_value(wire.PROGRESS_MEMO, None, type_hint=RawValue):
        items = wire.unpack(MapProgress, packed)
        failed = f"{items.failed} failed" if items.failed else ""
        status = replace(
            status, progress=Progress(items.succeeded + items.failed, items.total, failed)
        )
    if stall := await stall_of(client, handle, described):
        problem = stall.message
    else:
        problem = await lack_of_workers(client, described.task_queue) or problem
    return replace(status, bookmarks=tuple(bookmarks), problem=problem)


async def stall_of(
    client: Client, handle: Handle, described: WorkflowExecutionDescription
) -> Failure | None:
    """Why the workflow's task keeps failing, if it does. Temporal itself retries it in silence."""
    if described.raw_description.pending_workflow_task.attempt < 2:
        return None
    last = None
    async for event in handle.fetch_history_events():
        if event.HasField("workflow_task_failed_event_attributes"):
            last = event.workflow_task_failed_event_attributes.failure
        elif event.HasField("workflow_task_completed_event_attributes"):
            last = None
    if last is None or not last.HasField("application_failure_info"):
        return None
    stall = failure_of(await client.data_converter.decode_failure(last))
    if "is not registered on this worker" in stall.message:
        name, queue = described.workflow_type, described.task_queue
        return Failure("UnknownJob", f"the worker on {queue} has no job or workflow named {name}")
    return Failure(stall.type, f"the workflow can't go on: {stall.message}")


async def lack_of_workers(client: Client, task_queue: str) -> str | None:
    polled = await is_polled(client, task_queue)
    return None if polled else f"no worker polls the task queue {task_queue}"


async def is_polled(client: Client, task_queue: str) -> bool:
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    pollers = (await client.workflow_service.describe_task_queue(request)).pollers
    return any(time.time() - poller.last_access_time.seconds < _LONG_POLL for poller in pollers)


async def started_with(client: Client, id: str) -> tuple[str, str | None]:
    """A workflow's name and input."""
    event = await anext(client.get_workflow_handle(id).fetch_history_events(page_size=1))
    started = event.workflow_execution_started_event_attributes
    inputs = await texts(client, started.input.payloads)
    return started.workflow_type.name, inputs[0] if inputs else None


async def was_signalled(handle: Handle, signal: str) -> bool:
    async for event in handle.fetch_history_events():
        if event.workflow_execution_signaled_event_attributes.signal_name == signal:
            return True
    return False


def real_cause(error: WorkflowFailureError) -> BaseException:
    cause = error.cause
    while isinstance(cause, ActivityError | ChildWorkflowError) and cause.cause:
        cause = cause.cause
    return cause


def failure_of(error: BaseException) -> Failure:
    kind = error.type if isinstance(error, ApplicationError) else None
    return Failure(kind or type(error).__name__, redact(getattr(error, "message", str(error))))


async def texts(client: Client, payloads: Sequence[Payload]) -> list[str]:
    values = await client.data_converter.decode(list(payloads), [RawValue] * len(payloads))
    return [wire.text(value) for value in values]
