"""What a batch writes to the rows that it has claimed: their progress, waits and outcomes."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from time import time
from typing import Any

from resilience._internal.codec import codec_for
from resilience.attempts.attempt import Attempt, Deferred, Failed, Outcome, Retry, Succeeded
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.messages import Lineage
from resilience.jobs.outbox.table import JobTable
from resilience.jobs.status import Failure, JobState
from resilience.postgres.adapters.callers import Row
from resilience.telemetry.events import job_ended
from resilience.temporal.activity_host import delay_of

type Change = dict[str, Any]

MAX_WRITE = 200


@dataclass(eq=False)
class ClaimedRow:
    """A batched job that an activity has, and the changes that it makes to its row."""

    job: Job
    row: Row
    lineage: Lineage
    context: JobContext
    attempt: Attempt
    task: asyncio.Task[None] = field(init=False)
    _shown: object = field(default=(None, None, None), init=False)

    def running(self) -> Change:
        lineage, checkpoint = self.lineage, self.context.checkpoint_json
        if checkpoint:
            lineage = replace(lineage, checkpoints={self.job.name: checkpoint})
        return {"state": JobState.RUNNING, "lineage": codec_for(Lineage).dump(lineage).decode()}

    def waiting(self, delay: float, problem: str | None) -> Change:
        """It leaves the batch, and can be claimed again after `delay`."""
        return self.running() | {"batch": "", "wait": delay, "problem": problem}

    def news(self) -> Change | None:
        """What `status` should show, if that has changed since the last call."""
        what, progress = self.attempt.waiting_for, self.context.last_progress
        before, self._shown = self._shown, (what, progress, self.context.checkpoint_json)
        if self._shown == before:
            return None
        problem = what and f"waiting for {what}"
        return self.running() | {"problem": problem, "progress": progress and asdict(progress)}

    def after(self, outcome: Outcome) -> Change:
        attempt = self.attempt
        if isinstance(outcome, Succeeded | Failed):
            return self._ended(outcome)
        if isinstance(outcome, Retry):
            shown = outcome.description.redacted
            problem = messages.backoff_summary(
                attempt.number, attempt.name, shown.type, shown.message
            )
            self.lineage = replace(self.lineage, attempt=attempt.number + 1)
        else:
            problem = outcome.reason
        if not isinstance(outcome, Deferred) or outcome.kind == "RetryLater":
            self.lineage = replace(self.lineage, elapsed=attempt.elapsed + outcome.delay)
        return self.waiting(delay_of(outcome), problem[:300])

    def _ended(self, outcome: Succeeded | Failed) -> Change:
        state = JobState.FAILED if isinstance(outcome, Failed) else JobState.SUCCEEDED
        job_ended(self.job.name, state.lower(), time() - self.row["created_at"].timestamp())
        if isinstance(outcome, Succeeded):
            return {"state": state, "result": outcome.value}
        shown = (outcome.description or self.attempt.description_of(outcome.error)).redacted
        return self.running() | {"state": state, "error": Failure(shown.type, shown.message)}


class RowWriter:
    """Writes one batch's changes in groups, and only to rows that still name the batch."""

    def __init__(self, table: JobTable, batch_id: str) -> None:
        self._table, self._batch_id = table, batch_id
        self.unwritten: dict[str, Change] = {}
        self.has_news = asyncio.Event()
        self._writing = asyncio.Lock()

    def add(self, id: str, change: Change) -> None:
        """A row's later change replaces its earlier."""
        self.unwritten[id] = change
        self.has_news.set()

    async def write(self) -> None:
        async with self._writing:
            self.has_news.clear()
            due = list(self.unwritten.items())
            for start in range(0, len(due), MAX_WRITE):
                changes = dict(due[start : start + MAX_WRITE])
                await self._table.change("record_in_batch", changes, batch=self._batch_id)
                for id, change in changes.items():
                    if self.unwritten.get(id) is change:
                        del self.unwritten[id]
