"""Moves the table's rows along: into Temporal, to their outcome, and out when they are old.

It polls. NOTIFY would make every enqueuing transaction queue for one lock at its commit, and does
not pass through a pooler.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from time import monotonic

from temporalio.service import RPCError, RPCStatusCode

from resilience import settings
from resilience._internal.codec import codec_for
from resilience.errors import InvalidInput, JobConflict
from resilience.jobs import history
from resilience.jobs.history import Record
from resilience.jobs.messages import Lineage
from resilience.jobs.options import PRIORITIES
from resilience.jobs.outbox.table import JobTable, load_context
from resilience.jobs.request import Submission
from resilience.jobs.starter import Starter
from resilience.jobs.status import Failure, JobState
from resilience.jobs.target import Target
from resilience.policy.faults import is_transient
from resilience.postgres.adapters.callers import Row
from resilience.telemetry import log, metrics, tracing
from resilience.telemetry.redaction import Redacted
from resilience.temporal.connection import is_not_found

BATCH = 50
CONNECTIONS = 2


class Relay:
    """Serves one task queue: only that queue's workers have its codec and its interceptors."""

    def __init__(self, starter: Starter, table: JobTable) -> None:
        self._starter = starter
        self._table = table
        self._task_queue = starter.task_queue
        self._sample: Row | None = None
        self._started_at = 0.0
        self._after = ""
        """The last lane that had its turn, if others had none."""
        self._is_migrated = False
        self._failing: set[object] = set()
        self._retention = settings.current().jobs.retention

    async def run(self) -> None:
        await asyncio.gather(
            self._repeat(self._start_some, every=0.05),
            self._repeat(self._follow_some, every=0.25),
            self._repeat(self._measure_lag, every=2),
            self._repeat(self._prune_some, every=min(self._retention, 60)),
        )

    async def _start_some(self) -> bool:
        if not self._is_migrated and await self._table.exists():
            await self._table.migrate_if_allowed()
            self._is_migrated = True
        each, last_priority = BATCH, PRIORITIES[-1]
        # During a backlog its rows wait here, or `run` would wait behind them. More urgent rows
        # pass, and each second so does the first of each lane.
        if sample := await self._backlogged():
            if monotonic() - self._started_at < 1:
                last_priority = int(sample["lane"][0]) - 1
            else:
                each = 1
        rows = await self._table.query(
            "claim_to_start",
            task_queue=self._task_queue,
            limit=BATCH,
            each=each,
            last_priority=last_priority,
            after=self._after,
        )
        outcomes = await asyncio.gather(*map(self._start, rows), return_exceptions=True)
        if last_priority == PRIORITIES[-1]:
            lanes, self._started_at = {row["lane"] for row in rows}, monotonic()
            self._after = max(lanes) if len(lanes) == BATCH else ""
        if started := [row for row, ok in zip(rows, outcomes, strict=True) if ok is True]:
            await self._table.write("mark_started", ids=[row["id"] for row in started])
            if len(rows) == BATCH:
                self._sample = max(started, key=lambda row: row["lane"][0])
        _raise_any(outcomes)
        return len(rows) == BATCH

    async def _backlogged(self) -> Row | None:
        """Temporal's own count of a backlog is seconds old, so ask about one of the last batch."""
        sample, self._sample = self._sample, None
        if sample and await history.awaits_worker(await self._starter.temporal(), sample["id"]):
            self._sample = sample
        return self._sample

    async def _start(self, row: Row) -> bool:
        id = row["id"]
        if row["cancel_requested"]:
            found = await self._starter.cancel_started(id)
            await self._record(id, JobState.QUEUED if found else JobState.CANCELLED)
            return False
        delay = max((row["due_at"] - row["now"]).total_seconds(), 0)
        trace, headers, options = load_context(row["trace"], self._task_queue)
        try:
            target, options = Target.of(row["name"]), replace(options, delay=delay)
            job = Submission(target, id, row["input"], options, row["lineage"], headers)
            with tracing.continuing(trace):
                # An eager start would run it on this worker's build, whichever is the current one.
                await self._starter.start(job, eagerly=False)
        except JobConflict as conflict:
            log.error("outbox.conflict", job=row["name"], workflow_id=id)
            await self._record(id, JobState.FAILED, Failure("JobConflict", str(conflict)))
        except (InvalidInput, RPCError) as error:
            if isinstance(error, RPCError) and error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            reason = f"Temporal refused the job: {Redacted.of(error).message}"
            log.error("outbox.refused", job=row["name"], workflow_id=id, error=reason)
            await self._record(id, JobState.FAILED, Failure("InvalidInput", reason))
        else:
            return True
        return False

    async def _follow_some(self) -> bool:
        rows = await self._table.query("claim_to_follow", task_queue=self._task_queue, limit=BATCH)
        _raise_any(await asyncio.gather(*map(self._follow, rows), return_exceptions=True))
        return len(rows) == BATCH

    async def _follow(self, row: Row) -> None:
        try:
            record = await history.read(await self._starter.temporal(), row["id"], in_detail=False)
        except RPCError as error:
            if not is_not_found(error):
                raise
            forgotten = Failure("OutcomeUnknown", "Temporal forgot the job before it was archived")
            await self._record(row["id"], JobState.FAILED, forgotten)
        else:
            if record.status.state != row["state"]:
                await self._record(row["id"], record.status.state, _error_of(record), record)

    async def _record(
        self, id: str, state: JobState, error: Failure | None = None, record: Record | None = None
    ) -> None:
        now = datetime.now(UTC) if state.is_final else None
        await self._table.write(
            "record",
            id=id,
            state=state.value,
            result=record and record.result,
            error_type=error and error.type,
            error_message=error and error.message,
            lineage=record and _lineage_of(record),
            finished_at=record.status.finished_at if record else now,
        )

    async def _measure_lag(self) -> bool:
        for row in await self._table.query("lag"):
            metrics.outbox_lag.value = row["seconds"]
        return False

    async def _prune_some(self) -> bool:
        return len(await self._table.query("prune", retention=self._retention, limit=1000)) == 1000

    async def _repeat(self, step: Callable[[], Awaitable[bool]], every: float) -> None:
        """`step` says whether there is more to do. A run of failures is logged once."""
        while True:
            try:
                more = await step()
                self._failing.discard(step)
                await asyncio.sleep(0 if more else every)
            except Exception as error:
                if not self._failing:
                    report = log.warning if is_transient(error) else log.error
                    shown = Redacted.of(error)
                    report("outbox.delayed", error_type=shown.type, error=shown.message)
                self._failing.add(step)
                await asyncio.sleep(0.5)


def _lineage_of(record: Record) -> str | None:
    """That of a failed job also keeps the number of its last attempt."""
    status = record.status
    if status.state is not JobState.FAILED or status.attempt is None:
        return record.lineage
    return codec_for(Lineage).encode(replace(record.inherited(), attempt=status.attempt))


def _error_of(record: Record) -> Failure | None:
    if record.unreadable and record.status.state is JobState.FAILED:
        return Failure(type(record.unreadable).__name__, str(record.unreadable))
    return record.status.error


def _raise_any(outcomes: Sequence[object]) -> None:
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
