"""`resilience.jobs`: the outbox before a job has started, and the archive after."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from importlib.resources import files
from typing import Any
from weakref import WeakSet

from pydantic_core import to_json

from resilience import settings
from resilience._internal.codec import codec_for
from resilience._internal.sync_bridge import maybe_await
from resilience.errors import SetupError
from resilience.jobs.messages import Lineage, read_lineage
from resilience.jobs.options import StartOptions
from resilience.jobs.status import Failure, JobState, JobStatus, Progress
from resilience.postgres import schema
from resilience.postgres.adapters.callers import Caller, Row, caller_for
from resilience.postgres.lending import PooledConnection
from resilience.postgres.link import DATABASE, READ_COMMITTED
from resilience.postgres.store import Store
from resilience.telemetry import tracing
from resilience.temporal.starting import Headers, dump_headers, load_headers

NEEDS_WORKFLOW = "none"
"""A batched job's `trace` has the key `batch`: the id of the workflow that has it, nothing while it
waits in the table, or this once it is to have a workflow of its own."""

_NUL = re.compile(r"(?<!\\)((?:\\\\)*+)\\u0000")
_sections = re.split(
    r"(?m)^-- name: (\w+)\n", (files(__package__) / "queries.sql").read_text("utf-8")
)
_QUERIES = dict(zip(_sections[1::2], _sections[2::2], strict=True))
_PARTS = {
    "next_in_line": _QUERIES["next_in_line"],
    "claimed": "id, name, input, lineage, trace, claimed, cancel_requested, created_at, due_at, "
    "now(), {lane} AS lane",
    "without_batch": "(trace::jsonb - '{batch,problem,progress}'::text[])::text",
    "waiting": "(namespace, task_queue) = (%(namespace)s, %(task_queue)s) AND {state} = 'CREATED'",
    "lane": "coalesce(trace::jsonb ->> 'lane', '3') COLLATE \"C\"",
    "batch": "(trace::jsonb ->> 'batch')",
}


@cache
def _sql(query: str, has_lanes: bool = False) -> str:
    """With the index `jobs_by_lane`, a query is spelled so that it can use no other."""
    text = _QUERIES[query]
    for name, part in (_PARTS | {"state": "state || ''" if has_lanes else "state"}).items():
        text = text.replace(f"{{{name}}}", part)
    return text


class JobTable:
    """The table's queries, on a pool of their own."""

    def __init__(self, namespace: str, pool_size: int | None = None) -> None:
        self.namespace = namespace
        self._pool_size = pool_size
        self._exists = False
        self._has_lanes: bool | None = None
        self._database: str | None = None
        self._checked: WeakSet[object] = WeakSet()

    @cached_property
    def _store(self) -> Store:
        return Store(pool_size=self._pool_size)

    def close(self) -> None:
        if store := vars(self).get("_store"):
            store.close()

    async def exists(self) -> bool:
        """Only a write makes our tables, so a worker that never needs them leaves no trace."""
        if not self._exists:
            async with self._store.session(is_async=True) as session:
                [row] = await _execute_alone(session, _sql("exists"), {})
            self._exists = row["exists"]
        return self._exists

    async def write(self, query: str, /, **parameters: object) -> list[Row]:
        async with self._store.session(is_async=True) as session:
            await self._store.migrate(session)
            sql = _sql(query, bool(self._has_lanes))
            return await _execute_alone(session, sql, {"namespace": self.namespace, **parameters})

    async def change(self, query: str, changes: Mapping[str, object], **parameters: object) -> None:
        """Change many rows, by their ids. PostgreSQL's text can't hold a NUL, as an error's may."""
        text = _NUL.sub(r"\1\\ufffd", to_json(changes, inf_nan_mode="strings").decode())
        await self.write(query, changes=text, **parameters)

    async def waiting_names(self, task_queue: str) -> list[str]:
        """The jobs that have rows in the outbox. This works on an older schema, but slowly."""
        if self._has_lanes is None and await self.exists():
            async with self._store.session(is_async=True) as session:
                with suppress(SetupError):
                    await schema.migrate(session)
                self._has_lanes = await schema.installed_version(session) >= schema.WITH_LANES
        return [row["name"] for row in await self.query("waiting_names", task_queue=task_queue)]

    async def query(self, query: str, /, **parameters: object) -> list[Row]:
        return await self.write(query, **parameters) if await self.exists() else []

    async def execute_on(self, caller: Caller, query: str, /, **parameters: object) -> list[Row]:
        return await caller.fetch(_sql(query), {"namespace": self.namespace, **parameters})

    async def prepare(self, caller: Caller) -> None:
        """Make the table if need be, and refuse a connection to a database where no worker looks."""
        if (session := await caller.session()) in self._checked:
            return
        if not await caller.prepare_test_database():
            [row] = await caller.fetch(f"{DATABASE} AS name", {})
            if row["name"] != self._database:  # ours is read again, since a restart changes it
                async with self._store.session(is_async=caller.is_async) as ours:
                    await self._store.migrate(ours)
                    self._database = await ours.fetch_alone(DATABASE)
            if row["name"] != self._database:
                source = getattr(settings.current().origin("postgres", "url"), "origin", "settings")
                raise SetupError(
                    f"this connection's database, {row['name'].rpartition(' ')[0]}, is not the one "
                    f"on the server that [postgres] url names (from {source}), so no worker would "
                    "find the job there"
                )
        self._checked.add(session)


async def _execute_alone(
    session: PooledConnection, sql: str, parameters: Mapping[str, object]
) -> list[Row]:
    """In a transaction of its own. Under SERIALIZABLE, our polling would fail users' transactions."""
    connection = session.connection
    if not connection.autocommit:
        await maybe_await(connection.set_autocommit(True))
    if session.baseline.is_read_committed:
        return await caller_for(connection).fetch(sql, parameters)
    await session.run(READ_COMMITTED)
    rows = await caller_for(connection).fetch(sql, parameters)
    await session.commit()
    return rows


def dump_context(headers: Headers, options: StartOptions) -> str | None:
    """For the column `trace`: the caller's trace, and what else has no column of its own."""
    context = tracing.current() | ({"headers": dump_headers(headers)} if headers else {})
    if options.priority or options.fairness:
        context["lane"] = f"{options.priority or 3}{options.fairness or ''}"
    return json.dumps(context) if context else None


def load_context(column: str | None, queue: str) -> tuple[dict[str, Any], Headers, StartOptions]:
    trace = json.loads(column or "{}")
    lane = trace.pop("lane", "0")
    options = StartOptions.of_workflow(queue, int(lane[0]), lane[1:])
    return trace, load_headers(trace.pop("headers", {})), options


def lineage_of(row: Row) -> Lineage:
    return read_lineage(row["lineage"], row["id"], row["created_at"])


def is_batched(row: Row) -> bool:
    """Whether the row is all there is of the job."""
    batch: str = json.loads(row["trace"] or "{}").get("batch", NEEDS_WORKFLOW)
    return batch != NEEDS_WORKFLOW


def status_of(row: Row) -> JobStatus:
    error = Failure(row["error_type"], row["error_message"]) if row["error_type"] else None
    result = codec_for(Any).decode(row["result"]) if row.get("result") else None
    state, times = JobState(row["state"]), (row["created_at"], row["finished_at"])
    status = JobStatus(row["id"], row["name"], state, *times, result, error)
    if (error and row["lineage"]) or (is_batched(row) and state is not JobState.QUEUED):
        status = replace(status, step=row["name"], attempt=lineage_of(row).attempt)
    if state.is_final or not is_batched(row):
        return status
    shown = json.loads(row["trace"])
    problem, progress = shown.get("problem"), shown.get("progress")
    has_failed = (problem or "").startswith("attempt ")  # then it shows that attempt, as others do
    return replace(
        status,
        state=JobState.RUNNING if problem else state,
        attempt=status.attempt and max(status.attempt - has_failed, 1),
        progress=progress and codec_for(Progress).validate(progress),
        problem=problem,
    )
