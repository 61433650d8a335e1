"""Lists jobs: those in the outbox, then Temporal's, then those that only the archive remembers."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import datetime

from temporalio.common import RawValue
from temporalio.service import RPCError

from resilience.errors import UnreadablePayload
from resilience.jobs import history
from resilience.jobs.client.backend import Backend
from resilience.jobs.map.protocol import SHARD
from resilience.jobs.outbox.table import status_of
from resilience.jobs.status import JobState, JobStatus

PAGE = 200


async def listed(
    backend: Backend, name: str | None, state: JobState | None, limit: int | None
) -> AsyncIterator[JobStatus]:
    states = [state] if state else list(JobState)
    size = min(limit or PAGE, PAGE)
    seen: set[str] = set()
    for source in (
        _from_table(backend, name, [s for s in states if s is JobState.CREATED], size),
        _from_temporal(backend, name, states, size),
        _from_table(backend, name, [s for s in states if s.is_final], size),
    ):
        async for status in source:
            if len(seen) == limit:
                return
            if status.id not in seen:
                seen.add(status.id)
                yield status


async def page(
    backend: Backend,
    names: Sequence[str],
    states: Sequence[JobState],
    limit: int,
    before: tuple[datetime, str] | None = None,
) -> list[JobStatus]:
    """The table's newest rows that are older than `before`."""
    moment, id = before or (None, "")
    rows = await backend.table.query(
        "page",
        task_queue=backend.task_queue,
        names=list(names),
        states=[state.value for state in states],
        limit=limit,
        before=moment,
        before_id=id,
    )
    return [status_of(row) for row in rows]


async def _from_table(
    backend: Backend, name: str | None, states: list[JobState], size: int
) -> AsyncIterator[JobStatus]:
    if not (states and backend.has_table):
        return
    rows = (
        [{"name": name}]
        if name
        else await backend.table.query("names", task_queue=backend.task_queue)
    )
    before = None
    while statuses := await page(backend, [row["name"] for row in rows], states, size, before):
        for status in statuses:
            yield status
        before = (status.created_at, status.id)


async def _from_temporal(
    backend: Backend, name: str | None, states: list[JobState], size: int
) -> AsyncIterator[JobStatus]:
    wanted = {JobState.RUNNING if state is JobState.QUEUED else state for state in states}
    wanted |= {JobState.FAILED} if JobState.CANCELLED in wanted else set()  # see `NEVER_BEGAN`
    if not (
        theirs := [json.dumps(word) for word, ours in history.STATES.items() if ours in wanted]
    ):
        return
    query = (
        f"TaskQueue = {_quoted(backend.task_queue)} AND ExecutionStatus IN ({', '.join(theirs)})"
    )
    query += f" AND WorkflowType = {_quoted(name)}" if name else ""
    client = await backend.temporal()
    async for execution in client.list_workflows(query, page_size=size):
        status = history.summary(execution)
        if status.state is JobState.FAILED and status.name != SHARD:
            handle = client.get_workflow_handle(
                status.id, run_id=execution.run_id, result_type=RawValue
            )
            with suppress(UnreadablePayload, RPCError):
                status, _ = await history.with_outcome(handle, status)
        if status.state in states and status.name != SHARD:
            yield status


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
