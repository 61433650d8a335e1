"""The activity that runs a shard's items."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from time import monotonic

from structlog.contextvars import bind_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.service import RPCError

from resilience._internal.sync_bridge import FairSemaphore
from resilience.attempts.breaker import Outages
from resilience.errors import InvalidInput, LockTimeout
from resilience.jobs import messages
from resilience.jobs.attempt import JobAttempt
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.map import protocol
from resilience.jobs.map.protocol import Batch, Report
from resilience.jobs.map.shards import filled_inputs
from resilience.jobs.messages import Request
from resilience.jobs.runtime.activities import PATIENCE, JobActivities
from resilience.jobs.runtime.executor import JobExecutor
from resilience.jobs.runtime.inputs import read_input, receipt_keys, with_generated_defaults
from resilience.jobs.status import Failure
from resilience.jobs.workflows.activities import retry_in
from resilience.policy.faults import is_cancellation
from resilience.postgres.pool import PoolTimeout
from resilience.telemetry import jobs as telemetry
from resilience.telemetry.redaction import attempt_arguments
from resilience.telemetry.retries import recovered
from resilience.temporal.failures import HandedBack

REPORT_EVERY = 1.0
MAX_REPORT = 2**18


class Batches:
    """All the maps on a worker share `slots` places, so that items obey its concurrency."""

    def __init__(self, performer: JobActivities, slots: int) -> None:
        self.performer = performer
        self._places = defaultdict[str, FairSemaphore](lambda: FairSemaphore(slots))
        self.alone = asyncio.Lock()
        """Suspects from different shards run apart, so that a crash has one."""

    def places_for(self, job: Job) -> FairSemaphore:
        """An exclusive job has its own, since its items wait for their lock in them."""
        return self._places[job.name if job.lock else ""]

    @activity.defn(name=protocol.BATCH)
    async def run(self, packed: RawValue, items: RawValue) -> RawValue:
        batch, info = messages.unpack(Batch, packed), activity.info()
        done = {*batch.done, *(info.heartbeat_details[0] if info.heartbeat_details else ())}
        left = [item for item in protocol.split(messages.text(items)) if item[0] not in done]
        if job := self.performer.catalog.jobs.get(batch.go.job):
            return messages.pack(await BatchRun(self, job, batch, done).run(left))
        if info.attempt < 10:  # it may be an older worker, in the middle of a deploy
            raise HandedBack("UnknownJob", f"a worker has no job {batch.go.job}", 0.3)
        unknown = Failure("UnknownJob", f"no worker has a job named {batch.go.job}")
        return messages.pack(Report(failures={index: unknown for index, _ in left}))


@dataclass
class ItemAttempt(JobAttempt):
    @property
    def elapsed(self) -> float:
        return self.request.elapsed


class BatchRun:
    def __init__(self, batches: Batches, job: Job, batch: Batch, reported: set[int]) -> None:
        self._performer, self._places = batches.performer, batches.places_for(job)
        self._alone = batches.alone
        self._job, self._batch, self._reported = job, batch, reported
        self._info = activity.info()
        self._outages = Outages.current() if job.config.policy().max_attempts > 1 else None
        self._unsent = Report()
        self._filled: dict[int, str] = {}
        self._not_begun = 0
        self._told_all_begun = False
        self._leaving = asyncio.Event()

    async def run(self, items: list[protocol.Item]) -> Report:
        """Retries happen here. What is left at an outage or a shutdown is handed back."""
        self._not_begun = len(items)
        work = asyncio.ensure_future(self._run_all(items))
        beat = asyncio.ensure_future(self._beat())
        try:
            while not (await asyncio.wait([work], timeout=REPORT_EVERY))[0]:
                await self._report()
            work.result()
            if (
                not self._leaving.is_set()
                and len(messages.pack(self._unsent).payload.data) < MAX_REPORT
            ):
                return self._unsent
        except asyncio.CancelledError:
            work.cancel()
            await asyncio.wait([work])
            await self._report()
            raise
        finally:
            beat.cancel()
            work.cancel()
        if await self._report() and not self._leaving.is_set():
            return Report()
        raise HandedBack("Waiting", "waiting for the database or for another worker", 1)

    async def _run_all(self, items: list[protocol.Item]) -> None:
        if self._should_leave() or not await self._fill_defaults(items):
            self._leaving.set()
            return
        if self._batch.one_by_one:
            for item in items:
                async with self._alone:
                    if not (await self._report() and await self._send(Report(alone=item[0]))):
                        self._leaving.set()
                    await self._run_item(*item)
        else:
            async with asyncio.TaskGroup() as group:
                for item in items:
                    group.create_task(self._run_item(*item))

    async def _fill_defaults(self, items: list[protocol.Item]) -> bool:
        """Store generated defaults in the shard's history. False if Temporal could not be reached."""
        for index, text in items:
            try:
                if not protocol.refusal_in(text) and (
                    new := with_generated_defaults(self._job, text)
                ):
                    self._filled[index] = new
            except InvalidInput as error:
                self._filled[index] = protocol.refused(str(error))
        if not self._filled:
            return True
        try:
            stored = await filled_inputs(activity.client(), self._info.workflow_id or "")
        except RPCError:
            return False
        unsent, size = Report(), 0
        for index in self._filled.keys() - stored.keys():
            unsent.inputs[index] = self._filled[index]
            if (size := size + len(self._filled[index])) > MAX_REPORT:
                if not await self._send(unsent):
                    return False
                unsent, size = Report(), 0
        self._filled |= stored
        return not unsent.inputs or await self._send(unsent)

    async def _run_item(self, index: int, text: str) -> None:
        job, go = self._job, self._batch.go
        id = f"{go.map_id}[{index}]"
        began, attempt = None, 1
        while not self._leaving.is_set():
            await self._places.acquire(is_async=True)
            try:
                if self._should_leave():
                    return
                self._not_begun -= began is None
                began = began or monotonic()
                bind_contextvars(job=job.name, workflow_id=id, attempt=attempt)
                delay = await self._attempt(
                    index,
                    text,
                    JobContext(id, job.name, attempt, shared=self._performer.shared),
                    began,
                )
            finally:
                self._places.release()
            if delay is None:
                outcome = "succeeded" if index in self._unsent.results else "failed"
                telemetry.ended(job.name, outcome, monotonic() - began)
                return
            attempt += 1
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), delay)

    async def _attempt(
        self, index: int, text: str, context: JobContext, began: float
    ) -> float | None:
        """The delay before another, or None once the item has its outcome."""
        job, value = self._job, None
        try:
            if reason := protocol.refusal_in(filled := self._filled.get(index, text)):
                raise InvalidInput(reason)
            attempt_arguments.set(value := read_input(job, filled))
            namespace, lineage = self._info.namespace, self._batch.go.lineage
            receipt = receipt_keys(namespace, lineage, f"{job.name}[{index}]", job, text)
            self._unsent.results[index] = await self._execute(value, context, receipt)
        except Exception as error:
            if is_cancellation(error):
                raise
            request = Request(
                job.name,
                self._batch.go.lineage,
                attempt=context.attempt,
                elapsed=monotonic() - began,
            )
            info = replace(self._info, workflow_id=context.id)
            failure = await ItemAttempt(job.config, info, (), request=request).hand_over(error)
            if (delay := retry_in(failure)) is None:
                self._unsent.failures[index] = Failure(failure.type or "", failure.message)
            return delay
        if context.attempt > 1:
            recovered(job.name, context.attempt, monotonic() - began)
        return None

    async def _execute(self, value: object, context: JobContext, receipt: list[str]) -> str:
        job, performer = self._job, self._performer
        execution = JobExecutor(job, value, context, protocol.MAX_RESULT, performer.threads)
        while True:
            try:
                result = await execution.run(performer.store_for(job), receipt, PATIENCE)
            except (LockTimeout, PoolTimeout):  # waiting one's turn spends no retry
                if execution.began is not None:
                    raise
            else:
                return result

    def _should_leave(self) -> bool:
        waiting = self._job.config.needs_database and self._outages and self._outages.hold()
        if waiting or activity.is_worker_shutdown():
            self._leaving.set()
        return self._leaving.is_set()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(REPORT_EVERY)
            self._should_leave()
            activity.heartbeat(list(self._reported))

    async def _report(self) -> bool:
        """Put the new outcomes in the shard's history. False if Temporal could not be reached."""
        unsent = self._unsent
        while unsent.results or unsent.failures or (self._not_begun == 0) > self._told_all_begun:
            report, size = Report({}, dict(unsent.failures), self._not_begun == 0), 0
            for index, result in unsent.results.items():
                report.results[index] = result
                if (size := size + len(result)) > MAX_REPORT:
                    break
            if not await self._send(report):
                return False
            self._told_all_begun = report.all_begun
            for index in (*report.results, *report.failures):
                self._reported.add(index)
                unsent.results.pop(index, None)
                unsent.failures.pop(index, None)
            activity.heartbeat(list(self._reported))
        return True

    async def _send(self, report: Report) -> bool:
        info = self._info
        shard = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        try:
            await shard.signal(protocol.REPORT, messages.pack(report))
        except RPCError:
            return False
        return True
