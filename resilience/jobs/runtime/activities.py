"""The host of a job: the two activities that its workflow calls."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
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
from resilience.errors import JobError, SettingsError, SetupError
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.messages import Plan, Request
from resilience.jobs.runtime import firings
from resilience.jobs.runtime.catalog import Catalog
from resilience.jobs.runtime.executor import Capacity, JobExecutor, Work
from resilience.jobs.runtime.inputs import Origin
from resilience.jobs.runtime.supervisor import Supervisor
from resilience.jobs.status import Failure, Progress
from resilience.telemetry.redaction import Redacted
from resilience.temporal.activity_host import attempt_of, delay_of, result_of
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

    async def _attempt(
        self, job: Job, request: Request, input: RawValue, previous: RawValue
    ) -> RawValue:
        assert request.step
        info, lineage = activity.info(), request.lineage
        attempt = attempt_of(info, job.config, max_wait=MAX_WAIT[info.is_local])
        attempt.number, attempt.since = request.attempt, lineage.began
        attempt.elapsed_before += request.elapsed
        last = await self._previous(request, previous) if job.takes_context else "null"
        with _refusing():
            context = self._context_for(job, request, last)
        work = Work(
            job,
            lineage.inputs.get(request.step.id) or messages.optional_text(input),
            _origin(job, request, input),
            request.largest_result,
            group=job.name,
            since=lineage.began,
            in_unit=request.name != job.name,
        )

        async def run() -> RawValue:
            outcome = await JobExecutor(self.capacity, work, context).run(attempt)
            if isinstance(outcome, Retry):  # the workflow counts attempts, so it makes the next one
                raise to_temporal_failure(
                    outcome, {"retry_in": delay_of(outcome)}, non_retryable=True
                )
            return messages.raw(result_of(outcome))

        with bound_contextvars(job=job.name, workflow_id=context.id, attempt=request.attempt):
            details = partial(_heartbeat_details, attempt, context)
            return await self.supervisor.run(run, details, context.cancellation.set)

    def _context_for(self, job: Job, request: Request, previous: str) -> JobContext:
        try:
            previous_result = None if previous == "null" else job.result.decode(previous)
        except ValueError:  # a unit's, or the job's from before its type changed
            previous_result = codec_for(Any).decode(previous)
        return JobContext(
            id=activity.info().workflow_id or "",
            job=job.name,
            attempt=request.attempt,
            parameters=self.catalog.parameters(request),
            shared=self.capacity.shared,
            schedule=schedule.name if (schedule := self.catalog.schedule_of(request)) else None,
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


def _heartbeat_details(attempt: Attempt, context: JobContext) -> list[object]:
    if what := attempt.waiting_for:
        return [asdict(Progress(0)), f"waiting for {what}"]
    return [asdict(context.last_progress)] if context.last_progress else []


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
