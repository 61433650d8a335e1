"""The host of map items: the activity that runs a shard."""

import asyncio
from contextlib import suppress
from functools import partial
from time import monotonic

from structlog.contextvars import bind_contextvars
from temporalio import activity
from temporalio.common import RawValue
from temporalio.service import RPCError

from resilience.attempts.admission import FairQueue
from resilience.attempts.attempt import (
    Attempt,
    Deferred,
    Failed,
    Outcome,
    Proceed,
    Retry,
    Succeeded,
)
from resilience.attempts.load import CPU
from resilience.errors import InvalidInput
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.map import protocol
from resilience.jobs.map.protocol import Batch, Report
from resilience.jobs.map.shards import filled_inputs
from resilience.jobs.runtime.activities import JobActivities, unknown_job
from resilience.jobs.runtime.executor import CONNECTION, JobExecutor, Work
from resilience.jobs.runtime.inputs import Origin, with_generated_defaults
from resilience.jobs.status import Failure
from resilience.telemetry.events import job_ended
from resilience.temporal.activity_host import delay_of, place_in_line, result_of
from resilience.temporal.connection import is_not_found
from resilience.temporal.failures import describe_with_converter
from resilience.temporal.heartbeats import is_cancel_requested

REPORT_EVERY = 1.0
MAX_REPORT = 2**18
MAX_AHEAD = 24
"""How many of a shard's items wait for admission at once. The rest have no task yet."""
LEAVING = Deferred("Waiting", "waiting for the database or for another worker", 1)


class Batches:
    """A worker's shards. They take half of its slots at most, but every map may have one."""

    def __init__(self, activities: JobActivities, slots: int) -> None:
        self.activities = activities
        self.places = FairQueue(slots, "a place among the map items", one_each=True)
        self.own_limits = (self.places.what, CONNECTION, CPU, None)
        """Waiting for these is how work in bulk runs, and no problem."""
        self._shards = FairQueue(slots // 2, "a free slot", one_each=True)

    @activity.defn(name=protocol.BATCH)
    async def run(self, packed: RawValue, items: RawValue) -> RawValue:
        batch, info = messages.unpack(Batch, packed), activity.info()
        done = {*batch.done, *(info.heartbeat_details[0] if info.heartbeat_details else ())}
        left = [item for item in protocol.split(messages.text(items)) if item[0] not in done]
        if (job := self.activities.catalog.jobs.get(batch.go.job)) is None:
            unknown = unknown_job(f"no worker has a job named {batch.go.job}")
            return messages.pack(Report(failures={index: unknown for index, _ in left}))
        if not self._shards.try_acquire(batch.go.map_id):
            result_of(Deferred("Waiting", f"waiting for {self._shards.what}", 2))
        try:
            run = BatchRun(self, job, batch, done)
            return await self.activities.supervisor.run(
                partial(run.run, left), lambda: [list(done)], run.stop, batch.go.map_id
            )
        finally:
            self._shards.release(batch.go.map_id)


class BatchRun:
    """One activity's items. Retries happen here; what an outage or a shutdown leaves is deferred."""

    def __init__(self, batches: Batches, job: Job, batch: Batch, reported: set[int]) -> None:
        self._batches, self._capacity = batches, batches.activities.capacity
        self._job, self._batch, self._reported = job, batch, reported
        self._info = activity.info()
        self._policy = job.config.policy()
        self._has_keys = bool(job.lock) or any(":" in use for use in self._policy.uses)
        self._unsent = Report()
        self._attempts: dict[int, Attempt] = {}
        self._problem = self._told_problem = ""
        self._filled: dict[int, str] = {}
        self._began: dict[int, float] = {}
        self._not_begun: set[int] = set()
        self._told_all_begun = False
        self._running: set[JobContext] = set()
        self._is_stopped = False
        self._leaving = asyncio.Event()
        self._ahead = asyncio.Semaphore(MAX_AHEAD)

    def stop(self) -> None:
        """Let no item begin or commit. It may be called from any thread."""
        self._is_stopped = True
        for context in self._running.copy():
            context.cancellation.set()

    async def run(self, items: list[protocol.Item]) -> RawValue:
        self._not_begun = {index for index, _ in items}
        work = asyncio.ensure_future(self._run_all(items))
        try:
            while not (await asyncio.wait([work], timeout=REPORT_EVERY))[0]:
                self._note_problem()
                self._should_leave()
                await self._report()
            work.result()
        except asyncio.CancelledError:
            work.cancel()
            await asyncio.wait([work])
            await self._report()
            raise
        finally:
            work.cancel()
        packed = messages.pack(self._unsent)
        if not self._leaving.is_set() and len(packed.payload.data) < MAX_REPORT:
            return packed
        while not (is_reported := await self._report()) and not activity.is_worker_shutdown():
            await asyncio.sleep(REPORT_EVERY)
        if self._leaving.is_set() or not is_reported:
            result_of(LEAVING)
        return messages.pack(Report())

    async def _run_all(self, items: list[protocol.Item]) -> None:
        if await is_cancel_requested(activity.client(), self._batch.go.map_id):
            self.stop()
        if self._should_leave() or not await self._fill_defaults(items):
            self._leaving.set()
        elif self._batch.one_by_one:
            for item in items:
                async with self._capacity.suspects.turn(self._batch.go.map_id):
                    if not await self._report_alone(item[0]):
                        self._leaving.set()
                    await self._run_item(*item)
                if self._leaving.is_set():
                    break
        else:
            async with asyncio.TaskGroup() as group:
                for item in items:
                    if not self._has_keys:  # or items that wait for one key would hold up the rest
                        await self._ahead.acquire()
                    group.create_task(self._run_item(*item))
        if self._is_stopped:  # items that saw the flag have no outcome
            self._leaving.set()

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
        unsent = {index: text for index, text in self._filled.items() if index not in stored}
        self._filled |= stored
        while part := _first_part(unsent):
            if not await self._send(Report(inputs=part)):
                return False
            unsent = {index: text for index, text in unsent.items() if index not in part}
        return True

    async def _run_item(self, index: int, text: str) -> None:
        job, go, number = self._job, self._batch.go, 1
        origin = Origin(self._info.namespace, go.lineage, f"{job.name}[{index}]", job, text)
        json, places = self._filled.get(index, text), [self._batches.places]
        # Shard by shard, since each shard that has news costs two workflow tasks a second.
        since, checkpoint = (
            place_in_line(self._info.priority.priority_key, go.lineage.began + go.number / 1000),
            None,
        )
        work = Work(job, json, origin, protocol.MAX_RESULT, go.map_id, since, places=places)
        while not self._leaving.is_set():
            id = f"{go.map_id}[{index}]"
            bind_contextvars(job=job.name, workflow_id=id, attempt=number)
            context = JobContext(id, job.name, number, shared=self._capacity.shared)
            context.resume_from(checkpoint, job.has_transaction)
            attempt = Attempt(
                job.name, self._policy, number, workflow_id=id, describe=describe_with_converter
            )
            attempt.is_stopping, self._attempts[index] = self._leaving.is_set, attempt
            executor = JobExecutor(self._capacity, work, context)
            outcome = await executor.run(attempt, [partial(self._begin_item, index, context)])
            if isinstance(outcome, Succeeded | Failed):
                self._end_item(index, outcome)
                return
            checkpoint = context.checkpoint_json
            if isinstance(outcome, Retry):
                number += 1
            elif outcome.kind == "DatabaseOutage":
                self._leaving.set()
            elif outcome.kind != "RetryLater":  # waiting does not count towards `max_elapsed`
                self._began.pop(index, None)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._leaving.wait(), delay_of(outcome))
        self._ahead.release()  # the items that have no task yet must leave too

    async def _begin_item(
        self, index: int, context: JobContext, attempt: Attempt, proceed: Proceed
    ) -> Outcome:
        """The stage after admission, from which an item's time counts."""
        self._running.add(context)
        try:
            if self._should_leave():
                return LEAVING
            self._note_begun(index)
            attempt.started = self._began.setdefault(index, monotonic())
            return await proceed()
        finally:
            self._running.discard(context)

    def _note_begun(self, index: int) -> None:
        if index in self._not_begun:
            self._not_begun.remove(index)
            self._ahead.release()

    def _end_item(self, index: int, outcome: Succeeded | Failed) -> None:
        self._note_begun(index)
        del self._attempts[index]
        took = monotonic() - self._began.pop(index, monotonic())
        if isinstance(outcome, Succeeded):
            self._unsent.results[index] = outcome.value
        else:
            assert outcome.description
            shown = outcome.description.redacted
            self._unsent.failures[index] = Failure(shown.type, shown.message)
        job_ended(self._job.name, "succeeded" if isinstance(outcome, Succeeded) else "failed", took)

    def _note_problem(self) -> None:
        ours = self._batches.own_limits
        waits = (
            each.waiting_for for each in self._attempts.values() if each.waiting_for not in ours
        )
        self._problem = f"waiting for {what}" if (what := next(waits, None)) else ""

    def _should_leave(self) -> bool:
        outages = self._capacity.state.outages
        is_held_back = outages and outages.holds_back(self._job.name, self._policy)
        self._problem = "waiting for the database" if is_held_back else self._problem
        if is_held_back or self._is_stopped or activity.is_worker_shutdown():
            self._leaving.set()
        return self._leaving.is_set()

    async def _report(self) -> bool:
        """Put the new outcomes in the shard's history. False if Temporal could not be reached."""
        unsent = self._unsent
        due = {*unsent.results, *unsent.failures}  # any that come meanwhile can wait for the next
        problem = self._problem
        while (
            due - self._reported
            or not (self._not_begun or self._told_all_begun)
            or problem != self._told_problem
        ):
            report = Report(
                _first_part(unsent.results),
                _first_part(unsent.failures),
                not self._not_begun,
                problem=problem,
            )
            if not await self._send(report):
                return False
            self._told_all_begun, self._told_problem = report.all_begun, problem
            for index in (*report.results, *report.failures):
                self._reported.add(index)
                unsent.results.pop(index, None)
                unsent.failures.pop(index, None)
        return True

    async def _report_alone(self, index: int) -> bool:
        """Name the item to blame if this worker is lost."""
        return await self._report() and await self._send(
            Report(alone=index, problem=self._told_problem)
        )

    async def _send(self, report: Report) -> bool:
        info = self._info
        shard = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        try:
            await shard.signal(protocol.REPORT, messages.pack(report))
        except RPCError as error:
            if is_not_found(error):  # the shard has ended
                self.stop()
            return is_not_found(error)
        return True


def _first_part[T](values: dict[int, T]) -> dict[int, T]:
    """As many as fit in one report."""
    part, size = {}, 0
    for index, value in values.items():
        part[index] = value
        if (size := size + len(str(value).encode(errors="replace"))) > MAX_REPORT:
            break
    return part
