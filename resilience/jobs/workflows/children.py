"""`run_job`: a job as a child of a user's workflow."""

import asyncio
from typing import Any, Unpack, overload

from temporalio import workflow
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.exceptions import (
    ApplicationError,
    ChildWorkflowError,
    WorkflowAlreadyStartedError,
)

from resilience.errors import InvalidInput, JobCancelled, JobConflict, JobFailed
from resilience.jobs import messages
from resilience.jobs.options import ChildOptions, new_id, refuse_unknown, startable_id
from resilience.jobs.outcomes import failure_of, is_cancelled, real_cause
from resilience.jobs.signatures import Async, LateInput, Named, NoInput, OneInput, Several, Untyped
from resilience.jobs.target import NO_INPUT, Target

# Any error but one of Temporal's own would have the workflow's task retried for ever.


class _Failed(JobFailed, ApplicationError):
    """A `JobFailed` that fails the workflow with the job's own error, if it is not caught."""

    message = ""  # in place of Temporal's property, which can't be set

    def __init__(self, id: str, error_type: str, message: str) -> None:
        ApplicationError.__init__(self, message, type=error_type)
        self.id, self.error_type, self.message = id, error_type, message


class _Cancelled(_Failed, JobCancelled):
    """The same for `JobCancelled`."""


class _Invalid(ApplicationError, InvalidInput):
    """The same for `InvalidInput`."""


class _Conflict(ApplicationError, JobConflict):
    """The same for `JobConflict`."""


@overload
async def run_job(job: Untyped, input: Any = ..., **options: Unpack[ChildOptions]) -> Any: ...
@overload
async def run_job[T](job: NoInput[Async[T]], **options: Unpack[ChildOptions]) -> T: ...
@overload
async def run_job[T](job: NoInput[T], **options: Unpack[ChildOptions]) -> T: ...
@overload
async def run_job[V, T](
    job: OneInput[V, Async[T]], input: V, **options: Unpack[ChildOptions]
) -> T: ...
@overload
async def run_job[V, T](job: OneInput[V, T], input: V, **options: Unpack[ChildOptions]) -> T: ...
@overload
async def run_job[T](
    job: Several[Async[T]], input: Named, **options: Unpack[ChildOptions]
) -> T: ...
@overload
async def run_job[T](job: Several[T], input: Named, **options: Unpack[ChildOptions]) -> T: ...
@overload
async def run_job[T](
    job: LateInput[Async[T]], input: Any, **options: Unpack[ChildOptions]
) -> T: ...
@overload
async def run_job[T](job: LateInput[T], input: Any, **options: Unpack[ChildOptions]) -> T: ...
async def run_job(job: Any, input: Any = NO_INPUT, **options: Unpack[ChildOptions]) -> Any:
    """In a workflow: run a job as its child, and return the job's result or raise `JobFailed`.

    Cancelling the call cancels the job, and waits for it to end. If the job has succeeded by then,
    its result is returned, and a cancellation of the workflow is raised at its next `await`.
    """
    if not workflow.in_workflow():
        raise RuntimeError("run_job is for a Temporal workflow; elsewhere, use Jobs.run")
    try:
        refuse_unknown(options, ChildOptions)
        target = Target.of(job)
        child = await _start(target, target.encode(input), options)
        return messages.read_result(target.result, await _result_of(child), child.id)
    except (InvalidInput, TypeError) as error:
        raise _Invalid(str(error), type="InvalidInput", non_retryable=True) from None


async def _start(
    target: Target, json: str | None, given: ChildOptions
) -> workflow.ChildWorkflowHandle[Any, RawValue]:
    options, id = target.options_for(json, given.get("priority")), given.get("id")
    id = new_id(target.name, workflow.uuid4()) if id is None else startable_id(id)
    try:
        return await workflow.start_child_workflow(
            target.name,
            args=[] if json is None else [messages.raw(json)],
            id=id,
            task_queue=options.task_queue,
            priority=options.temporal_priority,
            result_type=RawValue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
    except WorkflowAlreadyStartedError:
        problem = f"the id {id} belongs to a job that has been started already"
        raise _Conflict(problem, type="JobConflict", non_retryable=True) from None
    except ChildWorkflowError as error:
        if is_cancelled(real_cause(error)):  # before the start was sent
            raise asyncio.CancelledError from None
        raise


async def _result_of(child: workflow.ChildWorkflowHandle[Any, RawValue]) -> str:
    was_cancelled = False
    while not child.done():
        try:
            await workflow.wait([child])
        except asyncio.CancelledError:
            if workflow.unsafe.is_read_only():  # the worker is dropping the workflow from its cache
                raise
            if not was_cancelled:
                child.cancel()
            was_cancelled = True
    try:
        result = child.result()
    except ChildWorkflowError as error:
        if was_cancelled:
            raise asyncio.CancelledError from None
        if is_cancelled(cause := real_cause(error)):
            raise _Cancelled(child.id, "Cancelled", "the job was cancelled") from None
        failure = failure_of(cause)
        raise _Failed(child.id, failure.type, failure.message) from None
    task = asyncio.current_task()
    if was_cancelled and task and workflow.cancellation_reason() is not None:
        task.cancel()
    return messages.json_of(result, f"the job {child.id} succeeded, but its result")
