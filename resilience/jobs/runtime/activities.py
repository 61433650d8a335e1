"""The host of a job: the two activities that its workflow calls."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from typing import Any

from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from resilience._internal.codec import codec_for
from resilience.attempts.attempt import Attempt, Deferred, Description, Failed, Retry
from resilience.attempts.giving_up import FailedWork, notify
from resilience.errors import InvalidInput, JobError, SettingsError, SetupError, WorkerLost
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.messages import Lost, Plan, Request
from resilience.jobs.runtime import firings
from resilience.jobs.runtime.catalog import Catalog
from resilience.jobs.runtime.executor import Capacity, JobExecutor, Work
from resilience.jobs.runtime.inputs import Origin, read_input
from resilience.jobs.runtime.supervisor import Supervisor
from resilience.jobs.runtime.suspects import BegunMark
from resilience.jobs.status import Failure, Progress
from resilience.telemetry.redaction import Redacted
from resilience.temporal.activity_host import attempt_of, delay_of, place_in_line, result_of
from resilience.temporal.failures import to_temporal_failure

MAX_DEPLOY = timedelta(minutes=15)
MAX_WAIT = {False: 60.0, True: 5.0}
"""How long an attempt may wait in its slot, by whether it is a local activity."""


class JobActivities:
    """Plans jobs, and makes their attempts."""

    supervisor: Supervisor
    """Set while the worker runs."""

    def __init__(self, catalog: Catalog, capacity: Capacity) -> None:
        self.catalog = catalog
        self.capacity = capacity
        for job in catalog.jobs.values():
            try:
                if job.uses_postgres:
                    capacity.state.needs_database(job.name, job.transaction, is_async=job.is_async)
            except SettingsError:
                raise
            except ValueError as error:
                raise SetupError(f"the job {job.path}: {error}") from None

    @activity.defn(name=messages.BEGIN)
    async def begin(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        """The plan or, for a quick job, its result."""
        request = messages.unpack(Request, packed)
        if self.catalog.is_superseded(request) and not await firings.is_backfill(request.lineage):
            return messages.raw(await self._previous(request, previous))  # for the next run to see
        with _refusing():
            plan = self.catalog.plan(request, messages.optional_text(input))
        if plan.is_unit or not plan.steps or not (job := self.catalog.jobs[request.name]).is_quick:
            return messages.pack(plan)
        if plan.steps[0].task_queue:  # it was started by name, and belongs on another queue
            return messages.pack(plan)
        request = replace(request, step=plan.steps[0])
        if not request.may_run or activity.info().attempt > 1:
            # An earlier try may have committed, and been lost with its workflow task.
            stored = await self._stored_result(job, request, input)
            return messages.pack(plan) if stored is None else messages.raw(stored)
        if plan.inputs:  # generated defaults must be in the history before they are used
            return messages.pack(plan)
        try:
            return await self._attempt(job, request, input, previous)
        except ApplicationError as error:
            delay = messages.retry_in(error)
            if error.non_retryable and delay is None:
                raise
            plan = replace(plan, checkpoint=messages.checkpoint_in(error))
            if error.type == "RetryLater" and delay is None and error.next_retry_delay:
                return messages.pack(replace(plan, wait=error.next_retry_delay.total_seconds()))
            failure = None if delay is None else Failure(error.type or "", error.message)
            return messages.pack(replace(plan, retry_in=delay, error=failure))
        except asyncio.CancelledError:
            if activity.is_cancelled():
                raise
            return messages.pack(Plan())  # the job was cancelled, and its workflow has yet to hear

    @activity.defn(name=messages.STEP)
    async def step(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        request = messages.unpack(Request, packed)
        assert request.step
        if self.catalog.can_run(request):
            return await self._attempt(
                self.catalog.jobs[request.step.job], request, input, previous
            )
        failure = unknown_job(f"a worker lacks the step {request.step.id}, or its schedule")
        raise ApplicationError(failure.message, type=failure.type, non_retryable=True)

    @activity.defn(name=messages.GIVE_UP)
    async def give_up(self, packed: RawValue, input: RawValue) -> None:
        lost = messages.unpack(Lost, packed)
        job, arguments = self.catalog.jobs.get(lost.job), {}
        if job and (hook := job.config.policy().on_give_up):
            with suppress(InvalidInput):
                arguments = job.arguments_for(read_input(job, messages.optional_text(input)))
            work = FailedWork(lost.job, lost.id, lost.attempt, "worker_lost", arguments)
            await notify(hook, WorkerLost(lost.message), work, is_async=True)

    async def _attempt(
        self, job: Job, request: Request, input: RawValue, previous: RawValue
    ) -> RawValue:
        assert request.step
        info, lineage = activity.info(), request.lineage
        attempt = attempt_of(info, job.config, max_wait=MAX_WAIT[info.is_local])
        attempt.number, attempt.since = (
            request.attempt,
            place_in_line(info.priority.priority_key, lineage.began),
        )
        attempt.elapsed_before += request.elapsed
        last = await self._previous(request, previous) if job.takes_context else "null"
        with _refusing():
            context = self._context_for(job, request, last)
        given = lineage.checkpoints.get(request.step.id)
        context.resume_from(
            messages.checkpoint_in(info.heartbeat_details) or given, job.has_transaction
        )
        is_suspect = lineage.crashes >= messages.SUSPECT_AFTER
        mark = BegunMark(self.supervisor.deliver_heartbeat)
        work = Work(
            job,
            lineage.inputs.get(request.step.id) or messages.optional_text(input),
            _origin(job, request, input),
            request.largest_result,
            group=job.name,
            since=attempt.since,
            in_unit=request.name != job.name,
            places=self.capacity.suspects.places_for_this_activity() if is_suspect else (),
        )

        def news() -> dict[str, Any]:
            """For the workflow, which keeps the checkpoint between attempts."""
            return (
                {} if context.checkpoint_json == given else {"checkpoint": context.checkpoint_json}
            )

        async def run() -> RawValue:
            executor = JobExecutor(self.capacity, work, context)
            outcome = await executor.run(attempt, [mark.stage] if is_suspect else ())
            if isinstance(outcome, Retry):  # the workflow counts attempts, so it makes the next one
                detail = {"retry_in": delay_of(outcome), **news()}
                raise to_temporal_failure(outcome, detail, non_retryable=True)
            return messages.raw(result_of(outcome, *filter(None, [news()])))

        with bound_contextvars(job=job.name, workflow_id=context.id, attempt=request.attempt):
            details = partial(_heartbeat_details, attempt, context, lambda: news() | mark.details)
            try:
                return await self.supervisor.run(run, details, context.cancellation.set)
            except asyncio.CancelledError:
                why = activity.cancellation_details()
                if news() and why and why.cancel_requested:  # a cancellation can carry no details
                    cancelled = Deferred("Cancelled", "the job was cancelled")
                    raise to_temporal_failure(cancelled, news(), non_retryable=True) from None
                raise

    def _context_for(self, job: Job, request: Request, previous: str) -> JobContext:
        try:
            previous_result = None if previous == "null" else job.result.decode(previous)
        except ValueError:  # a unit's, or the job's from before its type changed
            previous_result = codec_for(Any).decode(previous)
        schedule = self.catalog.schedule_of(request)
        return JobContext(
            id=activity.info().workflow_id or "",
            job=job.name,
            attempt=request.attempt,
            parameters=self.catalog.parameters(request),
            shared=self.capacity.shared,
            schedule=schedule.name if schedule else request.lineage.schedule,
            scheduled_at=request.lineage.scheduled_at,
            previous_result=previous_result,
        )

    async def _previous(self, request: Request, given: RawValue) -> str:
        schedule = self.catalog.schedule_of(request)
        if schedule and (schedule.may_overlap or request.omits_previous):
            return await firings.previous_result(request.lineage, may_overlap=schedule.may_overlap)
        return messages.text(given)

    async def _stored_result(self, job: Job, request: Request, input: RawValue) -> str | None:
        try:
            keys = _origin(job, request, input).receipt_keys()
        except Exception:  # the input is not valid, and the attempt will say why
            return None
        return await self.capacity.state.store.receipt(keys, is_async=True) if keys else None


def unknown_job(problem: str) -> Failure:
    """Defer the activity while a deploy may be under way. After that, the job has been removed."""
    info = activity.info()
    if info.started_time - info.scheduled_time < MAX_DEPLOY:
        result_of(Deferred("UnknownJob", problem, 1))
    return Failure("UnknownJob", problem)


def _heartbeat_details(
    attempt: Attempt, context: JobContext, news: Callable[[], dict[str, Any]]
) -> list[object]:
    what, progress, more = attempt.waiting_for, context.last_progress, news()
    if not (what or progress or more):
        return []
    first = asdict(Progress(0) if what or not progress else progress) | more
    return [first, f"waiting for {what}"] if what else [first]


def _origin(job: Job, request: Request, input: RawValue) -> Origin:
    assert request.step
    json = messages.optional_text(input)
    return Origin(activity.info().namespace, request.lineage, request.step.id, job, json)


@contextmanager
def _refusing() -> Iterator[None]:
    """What is wrong before the body has run ends the job at once."""
    try:
        yield
    except Exception as error:
        shown = Redacted.of(error)
        if not isinstance(error, JobError | SetupError):  # a user's validator may quote the input
            message = "the job's input or parameters could not be read"
            shown = Redacted(type(error).__name__, message, error.__traceback__, None)
        raise to_temporal_failure(Failed(error, Description(shown)), non_retryable=True) from None
