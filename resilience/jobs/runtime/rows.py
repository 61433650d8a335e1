"""The host of batched jobs: an activity that claims outbox rows, and makes one attempt at each.

Every outcome goes back to its row. A job that must wait does so there, and is claimed again.
"""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic

from structlog.contextvars import bind_contextvars
from temporalio import activity
from temporalio.common import RawValue

from resilience import settings
from resilience.attempts.attempt import Attempt, Deferred, Outcome, Proceed, Slot
from resilience.errors import InvalidInput
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.map.protocol import refused
from resilience.jobs.outbox.lanes import Lanes
from resilience.jobs.outbox.relay import POLL
from resilience.jobs.outbox.retrying import Retrying, report_delay
from resilience.jobs.outbox.table import NEEDS_WORKFLOW, JobTable, lineage_of, load_context
from resilience.jobs.runtime.activities import MAX_WAIT
from resilience.jobs.runtime.batch import Batches
from resilience.jobs.runtime.executor import JobExecutor, Work
from resilience.jobs.runtime.inputs import Origin, with_generated_defaults
from resilience.jobs.runtime.row_changes import Change, ClaimedRow, RowWriter
from resilience.jobs.status import JobState
from resilience.postgres.adapters.callers import Row
from resilience.telemetry import tracing
from resilience.temporal.activity_host import place_in_line
from resilience.temporal.failures import describe_with_converter

MIN_CLAIM, MAX_CLAIM = 8, 200
AHEAD = 0.05
"""It claims as many rows as it has lately begun in this many seconds."""
IDLE = 2.0
"""How long an activity that has nothing to do waits for more."""
CLAIM_FOR = 60.0
"""Then another activity takes over, which in a deploy Temporal gives to the current version."""
WRITE_EVERY = 0.05
LOOK_EVERY = 0.5
_MAX_WAIT = MAX_WAIT[False]


class Rows:
    """A worker's batches. Only its newest claims rows, and the others finish theirs."""

    table: JobTable
    """Set while the worker runs."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        jobs = batches.activities.catalog.jobs
        has_table = settings.current().postgres.url is not None
        self.names = {name: job for name, job in jobs.items() if job.is_batched and has_table}
        self.is_claiming = False
        self.running = 0

    @activity.defn(name=messages.RUN_ROWS)
    async def run(self, repeats: RawValue) -> RawValue:
        # A repeat must let its workflow end, so that the rows that were left behind are found.
        is_repeat = activity.info().attempt > 1 or messages.text(repeats) != "0"
        if is_repeat or self.is_claiming or not self.names:
            return messages.raw("0")
        self.is_claiming, self.running, run = True, self.running + 1, RowsRun(self)
        try:
            return await self.batches.activities.supervisor.run(run.run, list, run.stop)
        finally:
            run.stop_claiming()
            self.running -= 1


class RowsRun:
    """One activity's rows."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._table, self._info = rows, rows.table, activity.info()
        self._id, self._capacity = self._info.workflow_id or "", rows.batches.activities.capacity
        self._lanes = {name: Lanes(rows.table, self._info.task_queue, name) for name in rows.names}
        self._live: set[ClaimedRow] = set()
        self._not_begun = defaultdict[str, set[ClaimedRow]](set)
        self._moved = Counter[str]()
        """How many of each job's rows have begun or left since its last claim."""
        self._sizes = defaultdict[str, tuple[int, float]](lambda: (MIN_CLAIM, monotonic()))
        self._writer, self._retrying = RowWriter(rows.table, self._id), Retrying()
        self._is_claiming, self._is_stopped, self._has_unknown = True, False, False
        self._wants_more = asyncio.Event()
        self._count = 0

    def stop(self) -> None:
        """Let no job begin or commit. It may be called from any thread."""
        self._is_stopped = True
        for each in self._live.copy():
            each.context.cancellation.set()

    def stop_claiming(self) -> None:
        if self._is_claiming:
            self._is_claiming = self._rows.is_claiming = False

    async def run(self) -> RawValue:
        """Returns how many attempts it has made, for the web UI."""
        helpers = [asyncio.create_task(each()) for each in (self._keep_writing, self._keep_looking)]
        try:
            await self._keep_claiming()
            self.stop_claiming()
            await self._retrying.until_done(self._claim_some)
            while self._live:
                await asyncio.wait([each.task for each in self._live])
            await self._retrying.until_done(self._writer.write)
            return messages.raw(str(self._count))
        finally:
            if tasks := [each.task for each in self._live if each.task.cancel()]:
                await asyncio.wait(tasks)
            with suppress(Exception):  # then those rows count as having lost their worker
                await asyncio.wait_for(self._writer.write(), 2)
            for helper in helpers:
                helper.cancel()

    async def _keep_claiming(self) -> None:
        began = busy_at = monotonic()
        while not (self._is_stopped or activity.is_worker_shutdown()):
            busy_at = monotonic() if self._live else busy_at
            is_old = monotonic() - began > CLAIM_FOR
            if monotonic() - busy_at > IDLE or (is_old and self._rows.running < self._max_running):
                break
            self._wants_more.clear()
            with suppress(Exception):
                await self._retrying.once(self._claim_some)
                await asyncio.wait_for(self._wants_more.wait(), POLL)

    async def _claim_some(self) -> None:
        """Once claiming has stopped, it only gives back what a failed claim may have taken."""
        await self._give_back_unknown()
        if self._is_claiming:
            for name in self._lanes.keys() & await self._table.waiting_names(self._info.task_queue):
                await self._claim(name)

    @property
    def _max_running(self) -> int:
        """Batches that have only slow jobs left must not fill the worker's slots."""
        return self._rows.batches.places.limit // 4

    async def _claim(self, name: str) -> None:
        """Few enough that another worker, or a more urgent row, does not wait for them."""
        (size, claimed_at), ours = self._sizes[name], self._rows.batches.own_limits
        waiting = sum(each.attempt.waiting_for in ours for each in self._not_begun[name])
        if waiting > size // 2:
            return
        pace = self._moved.pop(name, 0) / (monotonic() - claimed_at + 1e-6)
        size = max(min(round(pace * AHEAD), 2 * size, MAX_CLAIM), MIN_CLAIM)
        self._sizes[name] = size, monotonic()
        # A claim that is cancelled half way may have been made, and its rows must be given back.
        claiming = asyncio.ensure_future(self._lanes[name].claim(size, batch=self._id))
        claiming.add_done_callback(self._begin_all)
        self._has_unknown = True
        self._count += len(await asyncio.shield(claiming))
        self._has_unknown = False

    async def _give_back_unknown(self) -> None:
        """A claim whose answer was lost may have given us rows."""
        if self._has_unknown:
            known = [*self._writer.unwritten, *(each.row["id"] for each in self._live)]
            await self._table.write("give_back", batch=self._id, known=known)
            self._has_unknown = False

    def _begin_all(self, claiming: asyncio.Future[list[Row]]) -> None:
        for row in () if claiming.cancelled() or claiming.exception() else claiming.result():
            job, lineage, id = self._rows.names[row["name"]], lineage_of(row), row["id"]
            context = JobContext(id, job.name, lineage.attempt, shared=self._capacity.shared)
            context.resume_from(lineage.checkpoints.get(job.name), job.has_transaction)
            attempt = Attempt(
                job.name,
                job.config.policy(),
                lineage.attempt,
                lineage.elapsed,
                workflow_id=id,
                slot=Slot(
                    "row", _MAX_WAIT, can_run_after=_MAX_WAIT, recall=partial(self._recall, id)
                ),
                describe=describe_with_converter,
                since=place_in_line(int(row["lane"][0]), lineage.began),
                is_stopping=activity.is_worker_shutdown,
            )
            claimed = ClaimedRow(job, row, lineage, context, attempt)
            self._writer.unwritten.pop(id, None)  # it was written, though the answer was lost
            self._live.add(claimed)
            self._not_begun[job.name].add(claimed)
            claimed.task = asyncio.create_task(self._run_row(claimed))
            claimed.task.add_done_callback(partial(self._end, claimed))

    async def _run_row(self, claimed: ClaimedRow) -> None:
        row, job = claimed.row, claimed.job
        trace, headers, _ = load_context(row["trace"], self._info.task_queue)
        # Interceptors must see its headers. And one that was claimed before may have a workflow.
        if headers or row["claimed"]:
            self._note(claimed, {"state": JobState.QUEUED, "batch": NEEDS_WORKFLOW, "wait": 0})
        elif (wait := (row["due_at"] - row["now"]).total_seconds()) > 0:
            self._note(claimed, {"state": JobState.QUEUED, "batch": "", "wait": wait})
        elif not self._is_stopped:
            bind_contextvars(job=job.name, workflow_id=row["id"], attempt=claimed.attempt.number)
            origin = Origin(self._info.namespace, claimed.lineage, job.name, job, row["input"])
            json, places = await self._filled_input(claimed), [self._rows.batches.places]
            work = Work(
                job, json, origin, messages.MAX_JSON, job.name, claimed.attempt.since, places=places
            )
            executor = JobExecutor(self._capacity, work, claimed.context)
            with tracing.continuing(trace):
                outcome = await executor.run(claimed.attempt, [partial(self._begin, claimed)])
            self._note(claimed, claimed.after(outcome))

    async def _filled_input(self, claimed: ClaimedRow) -> str | None:
        """Generated defaults are stored before they are used."""
        job, lineage, json = claimed.job, claimed.lineage, claimed.row["input"]
        try:
            if job.name not in lineage.inputs and (filled := with_generated_defaults(job, json)):
                claimed.lineage = replace(lineage, inputs={job.name: filled})
                self._note(claimed, claimed.running())
                await self._retrying.until_done(self._writer.write)
        except InvalidInput as error:
            return refused(str(error))
        return claimed.lineage.inputs.get(job.name, json)

    async def _begin(self, claimed: ClaimedRow, attempt: Attempt, proceed: Proceed) -> Outcome:
        """The stage after admission, from which an attempt's time counts."""
        self._note_moved(claimed)
        attempt.started = monotonic()
        if self._is_stopped or activity.is_worker_shutdown():
            return Deferred("Waiting", "waiting for another worker")
        return await proceed()

    def _note_moved(self, claimed: ClaimedRow) -> None:
        if claimed in (waiting := self._not_begun[name := claimed.job.name]):
            waiting.remove(claimed)
            self._moved[name] += 1
            if len(waiting) == self._sizes[name][0] // 2:
                self._wants_more.set()

    def _note(self, claimed: ClaimedRow, change: Change) -> None:
        if "wait" in change or JobState(change["state"]).is_final:
            self._live.discard(claimed)
        self._writer.add(claimed.row["id"], change)

    def _end(self, claimed: ClaimedRow, task: asyncio.Task[None]) -> None:
        """A row with no outcome was stopped. If it was cancelled, the table knows that."""
        self._note_moved(claimed)
        if claimed in self._live:
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                report_delay(error)
            self._note(claimed, claimed.waiting(0 if task.cancelled() else 1, None))

    async def _keep_writing(self) -> None:
        while True:
            await self._writer.has_news.wait()
            await self._retrying.until_done(self._writer.write)
            await asyncio.sleep(WRITE_EVERY)

    async def _keep_looking(self) -> None:
        """Show how each slow job is getting on, and stop those that have been cancelled."""
        while True:
            seen = self._live.copy()
            await asyncio.sleep(LOOK_EVERY)
            slow = {each.row["id"]: each for each in seen & self._live}
            for each in slow.values():
                if news := each.news():
                    self._note(each, news)
            with suppress(Exception):
                asking = {"ids": list(slow), "batch": self._id}
                for row in await self._table.query("unwanted", **asking) if slow else ():
                    if not (unwanted := slow[row["id"]]).context.cancelled:
                        unwanted.context.cancellation.set()
                        unwanted.task.cancel()

    async def _recall(self, id: str) -> bool:
        with suppress(Exception):
            await self._table.write("recall", id=id)
        return True
