"""The two activities behind every job, and what they share on a worker."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from hashlib import blake2b
from typing import Any

from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from resilience.codec import codec_for
from resilience.errors import JobError, LockTimeout, SetupError
from resilience.jobs import wire
from resilience.jobs.attempt import JobAttempt
from resilience.jobs.calling import retry_in
from resilience.jobs.catalog import Catalog
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.execution import Execution
from resilience.jobs.pulse import ASKED_TO, pulsing
from resilience.jobs.wire import Lineage, Plan, Request
from resilience.postgres.pool import PoolTimeout
from resilience.postgres.store import Store
from resilience.retry.waiting_room import Calendar, rooms
from resilience.telemetry.failure import Redacted
from resilience.temporal.failures import HandedBack, as_application_error
from resilience.twins import run_blocking

LONGEST_DEPLOY = timedelta(minutes=15)
PATIENCE = 20.0
"""How long an attempt waits for its lock before it is handed back."""


class Performer:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.shared: Any = None
        self.threads = ThreadPoolExecutor(1024, "job")  # made as needed; the slots are the limit
        self._stores: dict[bool, Store] = {}
        self._turns = Calendar()

    def store_for(self, job: Job) -> Store | None:
        if job.uses_postgres and job.is_async not in self._stores:
            self._stores[job.is_async] = Store(None, None, is_async=job.is_async)
        return self._stores[job.is_async] if job.uses_postgres else None

    def close(self) -> None:
        while self._stores:
            self._stores.popitem()[1].close()

    @activity.defn(name=wire.BEGIN)
    async def begin(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        """The plan or, for a quick job, its result."""
        request = wire.unpack(Request, packed)
        with refusing():
            plan = self.catalog.plan(request)
        if plan.is_unit or not plan.steps or not (job := self.catalog.jobs[request.name]).is_quick:
            return wire.pack(plan)
        request = replace(request, step=plan.steps[0])
        if not request.may_run or activity.info().attempt > 1:
            # An earlier try may have committed, and been lost with its workflow task.
            stored = await self._stored_result(
                job,
                receipt_key(activity.info(), request.lineage, plan.steps[0].id, input.payload.data),
            )
            return wire.pack(plan) if stored is None else wire.raw(stored)
        try:
            return await self._attempt(job, request, input, previous)
        except HandedBack:
            return wire.pack(plan)
        except ApplicationError as error:
            if (delay := retry_in(error)) is None:
                raise
            return wire.pack(replace(plan, retry_in=delay))
        except asyncio.CancelledError as cancelled:
            if cancelled.args != (ASKED_TO,):
                raise
            return wire.pack(Plan())

    @activity.defn(name=wire.STEP)
    async def step(self, packed: RawValue, input: RawValue, previous: RawValue) -> RawValue:
        request = wire.unpack(Request, packed)
        return await self._attempt(self.job_for(request), request, input, previous)

    def job_for(self, request: Request) -> Job:
        assert request.step
        if self.catalog.can_run(request):
            return self.catalog.jobs[request.step.job]
        # It may be an older worker, in the middle of a deploy. Or the step has been removed.
        info = activity.info()
        problem = f"a worker lacks the step {request.step.id}, or its schedule"
        if info.started_time - info.scheduled_time < LONGEST_DEPLOY:
            raise HandedBack("UnknownJob", problem, 1)
        raise ApplicationError(problem, type="UnknownJob", non_retryable=True)

    def context_for(self, job: Job, request: Request, previous: RawValue) -> JobContext:
        lineage = request.lineage
        last = wire.text(previous)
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
        with refusing():
            value = read_input(job, wire.text(input), in_unit=request.name != job.name)
            context = self.context_for(job, request, previous)
        attempt = JobAttempt(
            job.guard, activity.info(), (value, context.parameters), request=request
        )
        execution = Execution(job, value, context, request.largest_result, self.threads)
        with (
            bound_contextvars(job=job.name, workflow_id=context.id, attempt=request.attempt),
            pulsing(context),
        ):
            assert request.step
            key = receipt_key(attempt.info, request.lineage, request.step.id, input.payload.data)
            return wire.raw(await attempt.run(lambda: self._take_turn(job, execution, key)))

    async def _take_turn(self, job: Job, execution: Execution, receipt: str) -> str:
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

    async def _stored_result(self, job: Job, key: str) -> str | None:
        store = self.store_for(job)
        if not (store and job.takes_db):
            return None
        if job.is_async:
            return await store.receipt(key)
        return await asyncio.to_thread(run_blocking, store.receipt(key))


def receipt_key(info: activity.Info, lineage: Lineage, step: str, input: bytes) -> str:
    """With the input's digest, since an id can be used again once Temporal has forgotten it."""
    return f"job:{info.namespace}:{lineage.root}:{step}:{blake2b(input, digest_size=8).hexdigest()}"


def read_input(job: Job, json: str, *, in_unit: bool = False) -> Any:
    """Every step of a unit gets the unit's input, and one that takes none ignores it."""
    if (json == "null" and job.input_is_optional) or (in_unit and not job.input_parameter):
        return job.default_input
    return wire.decode(job.input, json, f"the input of {job.name}")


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
