"""Lists jobs: those in the outbox, then Temporal's, then those that only the archive remembers."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import batched

from temporalio.client import Client, WorkflowExecution
from temporalio.common import RawValue
from temporalio.service import RPCError

from resilience._internal.durations import DurationLike, seconds
from resilience.errors import InvalidInput, UnreadablePayload
from resilience.jobs import history
from resilience.jobs.client.backend import Backend
from resilience.jobs.map.protocol import MAP, SHARD
from resilience.jobs.map.uploading import manifest_in
from resilience.jobs.messages import ROWS
from resilience.jobs.outbox.table import status_of
from resilience.jobs.starter import with_retries
from resilience.jobs.status import JobState, JobStatus

PAGE = 200
PAGES_PER_SECOND = 5
"""Temporal Cloud allows a namespace 30 visibility calls a second, and its web UI needs some."""
AT_ONCE = 16
"""How many failed jobs' errors are read together."""

Moment = datetime | DurationLike
"""A time, or how long ago."""


@dataclass(frozen=True)
class Filter:
    """Which jobs to list. `since` and `until` bound when they were created."""

    queues: Sequence[str]
    names: Sequence[str] | None = None
    states: Sequence[JobState] = tuple(JobState)
    since: datetime | None = None
    until: datetime | None = None

    def accepts(self, job: JobStatus) -> bool:
        return (
            job.state in self.states
            and (self.names is None or job.name in self.names)
            and (self.since is None or job.created_at >= self.since)
            and (self.until is None or job.created_at < self.until)
        )


def moment_of(given: Moment | None, what: str) -> datetime | None:
    if isinstance(given, datetime) and given.utcoffset() is None:
        raise InvalidInput(f"{what} should have a time zone")
    if given is None or isinstance(given, datetime):
        return given
    try:
        return datetime.now(UTC) - timedelta(seconds=seconds(given))
    except ValueError as error:
        raise InvalidInput(f"{what} is not a datetime, so it {error}") from None


async def listed(backend: Backend, wanted: Filter, limit: int | None) -> AsyncIterator[JobStatus]:
    size = min(limit or PAGE, PAGE)
    seen: set[str] = set()
    for source in (
        _from_table(backend, wanted, [s for s in wanted.states if s is JobState.CREATED], size),
        _from_temporal(backend, wanted, size),
        _from_table(backend, wanted, [s for s in wanted.states if s is not JobState.CREATED], size),
    ):
        async for statuses in source:
            new = (status for status in statuses if status.id not in seen)
            for status in await _in_turns(map(backend.with_successor, new)):
                if len(seen) != limit and status.id not in seen:
                    seen.add(status.id)
                    yield status
            if len(seen) == limit:
                return


async def page(
    backend: Backend,
    wanted: Filter,
    limit: int,
    before: tuple[datetime, str] | None = None,
    *,
    only_own: bool = False,
) -> list[JobStatus]:
    """The table's newest rows that are older than `before`.

    `only_own` leaves out those that are running in a workflow, since Temporal knows them better.
    """
    moment, id = before or (wanted.until, "")
    rows = await backend.table.query(
        "page",
        queues=list(wanted.queues),
        names=list(wanted.names or ()),
        states=[state.value for state in wanted.states],
        limit=limit,
        since=wanted.since,
        before=moment,
        before_id=id,
        only_own=only_own,
    )
    return [status_of(row) for row in rows]


async def _from_table(
    backend: Backend, wanted: Filter, states: list[JobState], size: int
) -> AsyncIterator[list[JobStatus]]:
    if not (states and backend.has_table):
        return
    names = wanted.names or {
        row["name"]
        for queue in wanted.queues
        for row in await backend.table.query("names", task_queue=queue)
    }
    wanted, before = replace(wanted, names=list(names), states=states), None
    while statuses := await page(backend, wanted, size, before, only_own=True):
        yield statuses
        before = (statuses[-1].created_at, statuses[-1].id)


async def _from_temporal(
    backend: Backend, wanted: Filter, size: int
) -> AsyncIterator[list[JobStatus]]:
    if (query := _query(wanted)) is None:
        return
    client, token, asked_at = await backend.temporal(), None, 0.0
    while True:
        await asyncio.sleep(asked_at + 1 / PAGES_PER_SECOND - time.monotonic())
        asked_at = time.monotonic()
        pages = client.list_workflows(query, page_size=size, next_page_token=token)
        await with_retries("status", pages.fetch_next_page)
        found = [
            each for each in pages.current_page or () if each.workflow_type not in (SHARD, ROWS)
        ]
        statuses = await _in_turns(map(partial(_with_error, client), found))
        yield [status for status in statuses if wanted.accepts(status)]
        if not (token := pages.next_page_token):
            return


def _query(wanted: Filter) -> str | None:
    states = {JobState.RUNNING if state is JobState.QUEUED else state for state in wanted.states}
    states |= {JobState.FAILED} if JobState.CANCELLED in states else set()  # we terminate some
    theirs = [word for word, ours in history.STATES.items() if ours in states]
    lists = {"TaskQueue": wanted.queues, "ExecutionStatus": theirs, "WorkflowType": wanted.names}
    parts = [
        f"{field} IN ({', '.join(json.dumps(value, ensure_ascii=False) for value in values)})"
        for field, values in lists.items()
        if values
    ]
    for sign, moment in ((">=", wanted.since), ("<", wanted.until)):
        parts += [f"StartTime {sign} '{moment.astimezone(UTC).isoformat()}'"] if moment else []
    return " AND ".join(parts) if theirs else None


async def _with_error(client: Client, execution: WorkflowExecution) -> JobStatus:
    if (status := history.summary(execution)).state is JobState.FAILED:
        handle = client.get_workflow_handle(
            status.id, run_id=execution.run_id, result_type=RawValue
        )
        with suppress(UnreadablePayload, RPCError):
            status, _ = await history.with_outcome(handle, status)
            if status.name == MAP:
                manifest = manifest_in(await history.started_with(client, status.id), status.id)
                return replace(status, step=manifest.job)
            status = await history.with_last_attempt(client, execution, status)
    return status


async def _in_turns(calls: Iterable[Awaitable[JobStatus]]) -> list[JobStatus]:
    statuses = []
    for some in batched(calls, AT_ONCE, strict=False):
        statuses += await asyncio.gather(*some)
    return statuses
