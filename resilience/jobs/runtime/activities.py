"""The two activities behind every job, and what they share on a worker."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from resilience._internal.codec import codec_for
from resilience.attempts.admission import Calendar, rooms
from resilience.errors import JobError, LockTimeout, SetupError
from resilience.jobs import messages
from resilience.jobs.attempt import JobAttempt
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.messages import Plan, Request
from resilience.jobs.pulse import ASKED_TO, pulsing
from resilience.jobs.runtime.catalog import Catalog
from resilience.jobs.runtime.executor import JobExecutor
from resilience.jobs.runtime.inputs import read_input, receipt_keys
from resilience.jobs.workflows.activities import retry_in
from resilience.postgres.pool import PoolTimeout
from resilience.postgres.store import Store
from resilience.telemetry.redaction import Redacted
from resilience.temporal.failures import HandedBack, as_application_error

MAX_DEPLOY = timedelta(minutes=15)
PATIENCE = 20.0
"""How long an attempt waits for its lock before it is handed back."""


class JobActivities:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.shared: Any = None
        self.threads = ThreadPoolExecutor(1024, "job")  # made as needed; the slots are the limit
        self.store: Store | None = None
        self._turns = Calendar()

    def store_for(self, job: Job) -> Store | None:
        if job.uses_postgres and self.store is None:
            self.store = Store()
        return self.store if job.uses_postgres else None

    async def close_spare_connections(self) -> None:
        """Keep closing connections that no job needs any more, while the worker runs."""
        while True:
            await asyncio.sleep(1)
            if self.store:
                self.store.pool.close_spare()

    def close(self) -> None:
        store, self.store = self.store, None
        if store:
            store.close()

    @activity.defn(name=messages.BEGIN)
    async def begin(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        """The plan or, for a quick job, its result."""
        request = messages.unpack(Request, packed)
        with refusing():
            plan = self.catalog.plan(request, messages.optional_text(input))
        if plan.is_unit or not plan.steps or not (job := self.catalog.jobs[request.name]).is_quick:
            return messages.pack(plan)
        request = replace(request, step=plan.steps[0])
        is_repeat = not request.may_run or activity.info().attempt > 1
        if (
            is_repeat or plan.inputs
        ):  # generated defaults must be in the history before they are used
            # An earlier try may have committed, and been lost with its workflow task.
            stored = await self._stored_result(job, request, input) if is_repeat else None
            return messages.pack(plan) if stored is None else messages.raw(stored)
        try:
            return await self._attempt(job, request, input, previous)
        except HandedBack:
            return messages.pack(plan)
        except ApplicationError as error:
            if (delay := retry_in(error)) is None:
                raise
            return messages.pack(replace(plan, retry_in=delay))
        except asyncio.CancelledError as cancelled:
            if cancelled.args != (ASKED_TO,):
                raise
            return messages.pack(Plan())

    @activity.defn(name=messages.STEP)
    async def step(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        request = messages.unpack(Request, packed)
        return await self._attempt(self.job_for(request), request, input, previous)

    def job_for(self, request: Request) -> Job:
        assert request.step
        if self.catalog.can_run(request):
            return self.catalog.jobs[request.step.job]
        # It may be an older worker, in the middle of a deploy. Or the step has been removed.
        info = activity.info()
        problem = f"a worker lacks the step {request.step.id}, or its schedule"
        if info.started_time - info.scheduled_time < MAX_DEPLOY:
            raise HandedBack("UnknownJob", problem, 1)
        raise ApplicationError(problem, type="UnknownJob", non_retryable=True)

    def context_for(self, job: Job, request: Request, previous: RawValue) -> JobContext:
        lineage = request.lineage
        last = messages.text(previous)
        try:
            previous_result = None if last == "null" else job.result.decode(last)
        except ValueError:  # a unit's, or the job's from before its type changed
            previous_result = codec_for(Any).decode(last)
        return JobContext(
            id=activity.info().workflow_id or "",
            job=job.name,
            attempt=request.attempt,
            parameters=self.catalog.parameters(request),
            shared=self.shared,
            schedule=schedule.name if (schedule := self.catalog.schedule_of(request)) else None,
            scheduled_at=lineage.scheduled_at,
            previous_result=previous_result,
        )

    async def _attempt(
        self, job: Job, request: Request, input: RawValue, previous: RawValue
    ) -> RawValue:
        assert request.step
        json = request.lineage.inputs.get(request.step.id) or messages.optional_text(input)
        with refusing():
            context = self.context_for(job, request, previous)
        arguments: list[object] = [context.parameters]
        attempt = JobAttempt(job.config, activity.info(), arguments, request=request)

        async def run() -> str:
            arguments.append(value := read_input(job, json, in_unit=request.name != job.name))
            execution = JobExecutor(job, value, context, request.largest_result, self.threads)
            return await self._take_turn(job, execution, _receipt(job, request, input))

        with (
            bound_contextvars(job=job.name, workflow_id=context.id, attempt=request.attempt),
            pulsing(context),
        ):
            return messages.raw(await attempt.run(run))

    async def _take_turn(self, job: Job, execution: JobExecutor, receipt: list[str]) -> str:
        """Waiting for the lock or for a connection spends no retry, and never fills the worker."""
        info = activity.info()
        room = rooms[info.task_queue][True]
        patience = 0 if room.is_full else PATIENCE
        if job.lock and patience:
            room.seated.add(info.task_token)
            execution.on_begin = lambda: room.seated.discard(info.task_token)
        try:
            return await execution.run(self.store_for(job), receipt, patience)
        except (LockTimeout, PoolTimeout):
            if execution.began is not None:
                raise
        finally:
            room.seated.discard(info.task_token)
        raise HandedBack("Waiting", "waiting for its turn", self._turns.book())

    async def _stored_result(self, job: Job, request: Request, input: RawValue) -> str | None:
        if not (job.takes_db and (store := self.store_for(job))):
            return None
        try:
            keys = _receipt(job, request, input)
        except Exception:  # the input is not valid, and the attempt will say why
            return None
        return await store.receipt(keys, is_async=True)


def _receipt(job: Job, request: Request, input: RawValue) -> list[str]:
    assert request.step
    namespace, json = activity.info().namespace, messages.optional_text(input)
    return receipt_keys(namespace, request.lineage, request.step.id, job, json)


@contextmanager
def refusing() -> Iterator[None]:
    """What is wrong before the body has run ends the job at once."""
    try:
        yield
    except (JobError, SetupError) as error:
        raise as_application_error(Redacted.of(error), non_retryable=True) from None
    except Exception as error:  # a user's validator, whose message may quote the input
        message = "the job's input or parameters could not be read"
        shown = Redacted(type(error).__name__, message, error.__traceback__, None)
        raise as_application_error(shown, non_retryable=True) from None
