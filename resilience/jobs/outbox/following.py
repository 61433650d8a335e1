"""Starts a row's workflow, and keeps the row in step with it."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio.service import RPCError, RPCStatusCode

from resilience._internal.codec import codec_for
from resilience.errors import InvalidInput, JobConflict
from resilience.jobs import history
from resilience.jobs.history import Record
from resilience.jobs.messages import Lineage
from resilience.jobs.outbox.table import NEEDS_WORKFLOW, JobTable, lineage_of, load_context
from resilience.jobs.request import Submission
from resilience.jobs.starter import Starter
from resilience.jobs.status import Failure, JobState
from resilience.jobs.target import Target
from resilience.postgres.adapters.callers import Row
from resilience.telemetry import log, tracing
from resilience.telemetry.redaction import Redacted
from resilience.temporal.connection import is_not_found

BATCH = 50
SPREAD = 3.0
"""Jobs that died together begin again apart, so that the one that caused it takes fewer with it."""


class Follower:
    """One task queue's rows that have left the outbox, or are leaving it."""

    def __init__(self, starter: Starter, table: JobTable) -> None:
        self._starter, self._table = starter, table

    async def start(self, row: Row) -> bool:
        """False if the row has been cancelled or has failed instead."""
        id = row["id"]
        if row["cancel_requested"]:
            found = await self._starter.cancel_started(id)
            await self._record({id: _change(JobState.QUEUED if found else JobState.CANCELLED)})
            return False
        delay = max((row["due_at"] - row["now"]).total_seconds(), 0)
        trace, headers, options = load_context(row["trace"], self._starter.task_queue)
        try:
            target, options = Target.of(row["name"]), replace(options, delay=delay)
            job = Submission(target, id, row["input"], options, row["lineage"], headers)
            with tracing.continuing(trace):
                # An eager start would run it on this worker's build, whichever is the current one.
                await self._starter.start(job, eagerly=False)
        except JobConflict as conflict:
            log.error("outbox.conflict", job=row["name"], workflow_id=id)
            failure = Failure("JobConflict", str(conflict))
        except (InvalidInput, RPCError) as error:
            if isinstance(error, RPCError) and error.status != RPCStatusCode.INVALID_ARGUMENT:
                raise
            reason = f"Temporal refused the job: {Redacted.of(error).message}"
            log.error("outbox.refused", job=row["name"], workflow_id=id, error=reason)
            failure = Failure("InvalidInput", reason)
        else:
            return True
        await self._record({id: _change(JobState.FAILED, failure)})
        return False

    async def follow_some(self) -> bool:
        queue, changes = self._starter.task_queue, dict[str, dict[str, Any]]()
        rows = await self._table.query("claim_to_follow", task_queue=queue, limit=BATCH)
        batches = defaultdict[str, list[str]](list)
        for row in rows:
            if row["batch"]:
                batches[row["batch"]].append(row["id"])

        async def follow(row: Row) -> None:
            if change := await self._news_of(row):
                changes[row["id"]] = change

        try:
            await gather_all(
                [
                    *(follow(row) for row in rows if row["batch"] is None),
                    *(self._follow_batch(*each) for each in batches.items()),
                ]
            )
        finally:
            await self._record(changes)
        return len(rows) == BATCH

    async def _news_of(self, row: Row) -> dict[str, Any] | None:
        client = await self._starter.temporal()
        try:
            if success := await history.success_of(client, row["id"]):
                return {
                    "state": JobState.SUCCEEDED,
                    "result": success[0],
                    "finished_at": success[1],
                }
            record = await history.read(client, row["id"], in_detail=False)
        except RPCError as error:
            if not is_not_found(error):
                raise
            forgotten = Failure("OutcomeUnknown", "Temporal forgot the job before it was archived")
            return _change(JobState.FAILED, forgotten)
        if (status := record.status).state == row["state"]:
            return None
        return _change(status.state, _error_of(record)) | {
            "result": record.result,
            "lineage": _with_attempt(record),
            "finished_at": status.finished_at,
        }

    async def _follow_batch(self, batch: str, ids: list[str]) -> None:
        """A job that has lost its worker gets a workflow of its own, which counts its crashes."""
        client = await self._starter.temporal()
        if batch != NEEDS_WORKFLOW and await history.is_running(client, batch):
            return

        async def give_workflow(row: Row) -> None:
            if batch != NEEDS_WORKFLOW:
                lineage = lineage_of(row)
                lineage = replace(lineage, attempt=lineage.attempt + 1)
                row["due_at"] = row["now"] + timedelta(seconds=random.uniform(0, SPREAD))
                row["lineage"] = codec_for(Lineage).encode(lineage)
            await self.start(row)
            await self._table.write("leave_batch", id=row["id"], cancelled=row["cancel_requested"])

        rows = await self._table.write("take_from_batch", batch=batch, ids=ids)
        await gather_all(map(give_workflow, rows))

    async def _record(self, changes: dict[str, dict[str, Any]]) -> None:
        if changes:
            await self._table.change("record", changes)


def _change(state: JobState, error: Failure | None = None) -> dict[str, Any]:
    ended = {"finished_at": datetime.now(UTC)} if state.is_final else {}
    return {"state": state, "error": error, **ended}


def _with_attempt(record: Record) -> str | None:
    """The lineage of a failed job also keeps the number of its last attempt."""
    status = record.status
    if status.state is not JobState.FAILED or status.attempt is None:
        return record.lineage
    return codec_for(Lineage).encode(replace(record.inherited(), attempt=status.attempt))


def _error_of(record: Record) -> Failure | None:
    if record.unreadable and record.status.state is JobState.FAILED:
        return Failure(type(record.unreadable).__name__, str(record.unreadable))
    return record.status.error


async def gather_all[T](calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but an error is raised only once all have ended."""
    outcomes: list[Any] = await asyncio.gather(*calls, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
