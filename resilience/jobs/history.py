"""What Temporal knows about a job, in our terms."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.api.workflowservice.v1 import (
    DescribeTaskQueueRequest,
    GetWorkflowExecutionHistoryReverseRequest,
)
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowHistoryEventFilterType,
)
from temporalio.common import RawValue
from temporalio.converter import (
    DataConverter,
)

from resilience._internal.codec import codec_for
from resilience.errors import UnreadablePayload
from resilience.jobs import messages
from resilience.jobs.messages import Lineage
from resilience.jobs.options import StartOptions
from resilience.jobs.outcomes import failure_of, is_cancelled, real_cause
from resilience.jobs.status import Failure, JobState, JobStatus, MapProgress, Progress
from resilience.telemetry.redaction import redact
from resilience.temporal.connection import if_found
from resilience.temporal.converter import converter_for
from resilience.temporal.starting import Headers, inherited

Handle = WorkflowHandle[Any, Any]

STATES = {
    "Running": JobState.RUNNING,
    "Completed": JobState.SUCCEEDED,
    "Failed": JobState.FAILED,
    "TimedOut": JobState.FAILED,
    "Canceled": JobState.CANCELLED,
    "Terminated": JobState.FAILED,
}
_LONG_POLL = 70
_BACKOFF = re.compile(r"attempt (?P<attempt>\d+) of (?P<step>\S+) failed with ")


@dataclass(frozen=True)
class Record:
    """A job's status, and what the archive and `retry` need besides."""

    status: JobStatus
    task_queue: str
    result: str | None = None
    lineage: str | None = None
    unreadable: UnreadablePayload | None = None
    """Set if the job has ended, and this client can't decode how."""

    def inherited(self) -> Lineage:
        """The lineage that a retry begins from."""
        return messages.read_lineage(self.lineage, self.status.id, self.status.created_at)

    def readable_status(self) -> JobStatus:
        if self.unreadable:
            raise self.unreadable
        return self.status


@dataclass(frozen=True)
class Start:
    """What a workflow was started with."""

    name: str
    input: str | None
    options: StartOptions
    headers: Headers


def summary(execution: WorkflowExecution) -> JobStatus:
    name = execution.status.name.title().replace("_", "") if execution.status else ""
    state = STATES.get(name, JobState.RUNNING)
    due = execution.execution_time
    if state is JobState.RUNNING and due and due > datetime.now(UTC):
        state = JobState.QUEUED
    finished = execution.close_time if state.is_final else None
    id, name, parent = execution.id, execution.workflow_type, execution.parent_id
    return JobStatus(id, name, state, execution.start_time, finished, parent_id=parent)


async def read(client: Client, id: str, *, in_detail: bool = True) -> Record:
    handle = client.get_workflow_handle(id, result_type=RawValue)
    described = await handle.describe()
    status, result, lineage, unreadable = summary(described), None, None, None
    if not status.state.is_final and has_not_begun(described):
        status = replace(status, state=JobState.QUEUED)
    try:
        if status.state.is_final:
            status, result = await with_outcome(handle, status)
            if in_detail or status.state is JobState.FAILED:
                status = await with_last_attempt(client, described, status)
        elif in_detail:
            status = await _with_details(client, handle, described, status)
        if memo := await described.memo_value(messages.LINEAGE_MEMO, None, type_hint=RawValue):
            lineage = messages.json_of(memo, f"the job {id}")
        if status.state.is_final and (last := await _last_checkpoints(client, described)):
            kept = messages.read_lineage(lineage, id, status.created_at)
            lineage = codec_for(Lineage).encode(replace(kept, checkpoints=kept.checkpoints | last))
    except UnreadablePayload as error:
        status = replace(status, problem=str(error))
        unreadable = error if status.state.is_final else None
    return Record(status, described.task_queue, result, lineage, unreadable)


async def success_of(client: Client, id: str) -> tuple[str, datetime] | None:
    """The result and the end of a job that has succeeded, in one call where `read` needs two."""
    closing = WorkflowHistoryEventFilterType.CLOSE_EVENT
    async for event in client.get_workflow_handle(id).fetch_history_events(
        event_filter_type=closing
    ):
        if event.HasField("workflow_execution_completed_event_attributes"):
            payloads = event.workflow_execution_completed_event_attributes.result.payloads
            with suppress(UnreadablePayload):
                result = await texts(converter_for(client, id), payloads[:1]) or ["null"]
                return result[0], event.event_time.ToDatetime(UTC)
    return None


async def with_outcome(handle: Handle, status: JobStatus) -> tuple[JobStatus, str | None]:
    try:
        result = await result_of(handle)
    except WorkflowFailureError as error:
        if is_cancelled(cause := real_cause(error)):
            return replace(status, state=JobState.CANCELLED), None
        return replace(status, error=failure_of(cause)), None
    return replace(status, result=messages.plain(result)), result


async def result_of(handle: Handle) -> str:
    """Wait for the workflow, and return its result as JSON or raise `WorkflowFailureError`."""
    try:
        return messages.json_of(
            await handle.result(), f"the job {handle.id} succeeded, but its result"
        )
    except WorkflowFailureError as error:
        failure = getattr(real_cause(error), "failure", None)
        if not (failure and failure.message == "Encoded failure"):
            raise
    except KeyError:  # the converter knows no encoding for the failure's details
        pass
    raise messages.unreadable(f"the job {handle.id} failed, but its error")


def has_not_begun(described: WorkflowExecutionDescription) -> bool:
    task = described.raw_description.pending_workflow_task
    return described.history_length <= 2 and not task.HasField("started_time")


async def _with_details(
    client: Client, handle: Handle, described: WorkflowExecutionDescription, status: JobStatus
) -> JobStatus:
    shown = await described.memo_value(messages.BOOKMARKS_MEMO, None, type_hint=RawValue)
    bookmarks = messages.plain(messages.json_of(shown, f"the state of the job {status.id}")) or {}
    problem = next(filter(None, bookmarks.values()), None)
    queue = described.task_queue
    for pending in described.raw_description.pending_activities[:1]:
        status = replace(status, step=pending.activity_type.name, attempt=pending.attempt)
        if pending.activity_type.name == messages.STEP:
            step, _, attempt = pending.activity_id.rpartition("#")
            queue = pending.activity_options.task_queue.name or queue
            details = await _heartbeat_of(client, described, pending)
            progress = messages.progress_in(details[0]) if len(details) == 1 else None
            status = replace(status, step=step, attempt=int(attempt), progress=progress)
            problem = messages.plain(details[1]) if len(details) > 1 else problem
        # One that has come back from a wait is taken to wait still, until its first heartbeat.
        is_back = pending.last_failure.application_failure_info.type == "Waiting" and (
            pending.activity_type.name == messages.STEP
            and pending.last_heartbeat_time.ToNanoseconds()
            <= pending.last_started_time.ToNanoseconds()
        )
        if pending.HasField("last_failure") and (
            is_back or not pending.HasField("last_started_time")
        ):
            problem = redact(pending.last_failure.message)
    if not status.step and (backoff := await _backoff_of(client, described)):
        status = replace(status, step=backoff["step"], attempt=int(backoff["attempt"]))
        problem = redact(backoff.string)
    if packed := await described.memo_value(messages.PROGRESS_MEMO, None, type_hint=RawValue):
        items = read_progress(packed)
        failed = f"{items.failed} failed" if items.failed else ""
        status = replace(
            status, progress=Progress(items.succeeded + items.failed, items.total, failed)
        )
    if packed := await described.memo_value(messages.PROBLEM_MEMO, None, type_hint=RawValue):
        problem = messages.plain(messages.json_of(packed, "the map's state")) or None
    if stall := await stall_of(client, handle, described):
        problem = stall.message
    else:
        problem = await lack_of_workers(client, queue) or problem
    return replace(status, bookmarks=tuple(bookmarks), problem=problem)


async def _heartbeat_of(
    client: Client, described: WorkflowExecutionDescription, pending: PendingActivityInfo
) -> list[str]:
    queue = pending.activity_options.task_queue.name or described.task_queue
    activity = (described.workflow_type, pending.activity_id, messages.STEP, queue)
    converter = converter_for(client, described.id, activity)
    return await texts(converter, pending.heartbeat_details.payloads)


async def _last_checkpoints(
    client: Client, described: WorkflowExecutionDescription
) -> dict[str, str]:
    """A workflow that was terminated had no chance to keep its running attempt's."""
    for pending in described.raw_description.pending_activities:
        if pending.activity_type.name == messages.STEP:
            details = await _heartbeat_of(client, described, pending)
            if checkpoint := messages.checkpoint_in([*map(messages.plain, details)]):
                return {pending.activity_id.rpartition("#")[0]: checkpoint}
    return {}


async def _backoff_of(
    client: Client, described: WorkflowExecutionDescription
) -> re.Match[str] | None:
    """The summary of the timer that a job waits on between two attempts."""
    for event in (await _last_events(client, described, 1))[:1]:
        if event.HasField("timer_started_event_attributes") and event.user_metadata.HasField(
            "summary"
        ):
            [text] = await texts(converter_for(client, described.id), [event.user_metadata.summary])
            return _BACKOFF.match(str(messages.plain(text)))
    return None


async def with_last_attempt(
    client: Client, execution: WorkflowExecution, status: JobStatus
) -> JobStatus:
    """For a job that has ended. A quick one may have had only its local activity."""
    events = await _last_events(client, execution, 12)
    for event in events:
        scheduled = event.activity_task_scheduled_event_attributes
        if scheduled.activity_type.name == messages.STEP:
            step, _, attempt = scheduled.activity_id.rpartition("#")
            return replace(status, step=step, attempt=int(attempt))
    was_quick = len(events) < 9 and any(
        e.HasField("marker_recorded_event_attributes") for e in events
    )
    return replace(status, step=status.name, attempt=1) if was_quick else status


async def _last_events(
    client: Client, execution: WorkflowExecution, count: int
) -> Sequence[HistoryEvent]:
    """About `count`, newest first."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace, execution=execution.raw_info.execution, maximum_page_size=count
    )
    page = await client.workflow_service.get_workflow_execution_history_reverse(request, retry=True)
    return page.history.events


def read_progress(memo: RawValue) -> MapProgress:
    progress: MapProgress = codec_for(MapProgress).decode(
        messages.json_of(memo, "the map's progress")
    )
    return progress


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
    stall = failure_of(await converter_for(client, handle.id).decode_failure(last))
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


async def awaits_worker(client: Client, id: str) -> bool:
    """Whether the job is due, and a worker has yet to finish its workflow task or take its activity."""
    if (described := await if_found(client.get_workflow_handle(id).describe())) is None:
        return False
    activities = described.raw_description.pending_activities
    is_queued = any(
        each.attempt == 1 and not each.HasField("last_started_time") for each in activities
    )
    has_task = described.raw_description.pending_workflow_task.attempt == 1
    return summary(described).state is JobState.RUNNING and (has_task or is_queued)


async def is_running(client: Client, id: str) -> bool:
    described = await if_found(client.get_workflow_handle(id).describe())
    return described is not None and described.close_time is None


async def started_with(client: Client, id: str) -> Start:
    event = await anext(client.get_workflow_handle(id).fetch_history_events(page_size=1))
    started, input = event.workflow_execution_started_event_attributes, None
    if payloads := started.input.payloads[:1]:
        [value] = await converter_for(client, id).decode(payloads, [RawValue])
        json = messages.json_of(value, f"the input of the job {id}")
        input = messages.optional_text(value) and json
    headers = await inherited(client, started.header.fields)
    queue, priority = started.task_queue.name, started.priority
    options = StartOptions.of_workflow(queue, priority.priority_key, priority.fairness_key)
    return Start(started.workflow_type.name, input, options, headers)


async def filled_inputs(client: Client, id: str, name: str) -> dict[str, str]:
    """The `Lineage.inputs` that a job's last attempt was given."""
    last = HistoryEvent()
    async for event in client.get_workflow_handle(id).fetch_history_events():
        if event.activity_task_scheduled_event_attributes.activity_type.name == messages.STEP:
            last = event
    payloads = last.activity_task_scheduled_event_attributes.input.payloads[:1]
    for text in await texts(converter_for(client, id, activity_of(name, last)), payloads):
        request: messages.Request = codec_for(messages.Request).decode(text)
        return request.lineage.inputs
    return {}


async def was_signalled(handle: Handle, signal: str) -> bool:
    async for event in handle.fetch_history_events():
        if event.workflow_execution_signaled_event_attributes.signal_name == signal:
            return True
    return False


def activity_of(workflow_type: str, event: HistoryEvent) -> tuple[str, str, str, str]:
    scheduled = event.activity_task_scheduled_event_attributes
    name, task_queue = scheduled.activity_type.name, scheduled.task_queue.name
    return workflow_type, scheduled.activity_id, name, task_queue


async def texts(converter: DataConverter, payloads: Sequence[Payload]) -> list[str]:
    values = await converter.decode(list(payloads), [RawValue] * len(payloads))
    return [messages.json_of(value, "what Temporal holds for the job") for value in values]
