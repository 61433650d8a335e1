"""`resilience.jobs`: the outbox before a job has started, and the archive after."""

import json
import re
from contextlib import suppress
from functools import cached_property
from importlib.resources import files
from typing import Any
from weakref import WeakSet

from resilience._internal.codec import codec_for
from resilience._internal.sync_bridge import maybe_await
from resilience.errors import SetupError
from resilience.jobs.options import StartOptions
from resilience.jobs.status import Failure, JobState, JobStatus
from resilience.postgres import schema
from resilience.postgres.adapters.callers import Caller, Row, caller_for
from resilience.postgres.lending import PooledConnection
from resilience.postgres.link import DATABASE, READ_COMMITTED
from resilience.postgres.store import Store
from resilience.telemetry import tracing
from resilience.temporal.starting import Headers, dump_headers, load_headers

_parts = re.split(r"(?m)^-- name: (\w+)\n", (files(__package__) / "queries.sql").read_text("utf-8"))
_LANE = """(
    coalesce(trace::jsonb ->> 'priority', '3') || coalesce(trace::jsonb ->> 'fairness', '')
) COLLATE "C"
"""
"""A row's priority and fairness key. It must be spelled as in the index `jobs_by_lane`."""
QUERIES = {
    name: query.replace("{lane}", _LANE)
    for name, query in zip(_parts[1::2], _parts[2::2], strict=True)
}


class JobTable:
    """The table's queries, on a pool of their own."""

    def __init__(self, namespace: str, pool_size: int | None = None) -> None:
        self.namespace = namespace
        self._pool_size = pool_size
        self._exists = False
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
                [row] = await _execute_alone(session, "exists")
            self._exists = row["exists"]
        return self._exists

    async def write(self, query: str, /, **parameters: object) -> list[Row]:
        async with self._store.session(is_async=True) as session:
            await self._store.migrate(session)
            return await _execute_alone(session, query, namespace=self.namespace, **parameters)

    async def migrate_if_allowed(self) -> None:
        """The outbox works on an older schema, but a backlog is slow without the newer index."""
        async with self._store.session(is_async=True) as session:
            with suppress(SetupError):
                await schema.migrate(session)

    async def query(self, query: str, /, **parameters: object) -> list[Row]:
        return await self.write(query, **parameters) if await self.exists() else []

    async def execute_on(self, caller: Caller, query: str, /, **parameters: object) -> list[Row]:
        return await caller.fetch(QUERIES[query], {"namespace": self.namespace, **parameters})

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
                raise SetupError(
                    f"this connection's database, {row['name'].rpartition(' ')[0]}, is not the one "
                    "on the server that [postgres] url names, so no worker would find the job there"
                )
        self._checked.add(session)


async def _execute_alone(
    session: PooledConnection, query: str, /, **parameters: object
) -> list[Row]:
    """In a transaction of its own. Under SERIALIZABLE, our polling would fail users' transactions."""
    connection = session.connection
    if not connection.autocommit:
        await maybe_await(connection.set_autocommit(True))
    if session.baseline.is_read_committed:
        return await caller_for(connection).fetch(QUERIES[query], parameters)
    await session.run(READ_COMMITTED)
    rows = await caller_for(connection).fetch(QUERIES[query], parameters)
    await session.commit()
    return rows


def dump_context(headers: Headers, options: StartOptions) -> str | None:
    """For the column `trace`: the caller's trace, and what else has no column of its own."""
    ours = {
        "headers": dump_headers(headers),
        "priority": options.priority,
        "fairness": options.fairness,
    }
    context = tracing.current() | {key: value for key, value in ours.items() if value}
    return json.dumps(context) if context else None


def load_context(column: str | None, queue: str) -> tuple[dict[str, Any], Headers, StartOptions]:
    trace = json.loads(column or "{}")
    options = StartOptions(queue, trace.pop("priority", None), trace.pop("fairness", None))
    return trace, load_headers(trace.pop("headers", {})), options


def status_of(row: Row) -> JobStatus:
    error = Failure(row["error_type"], row["error_message"]) if row["error_type"] else None
    result = codec_for(Any).decode(row["result"]) if row.get("result") else None
    return JobStatus(
        row["id"],
        row["name"],
        JobState(row["state"]),
        row["created_at"],
        row["finished_at"],
        result,
        error,
        attempt=json.loads(row["lineage"]).get("attempt", 1) if error and row["lineage"] else None,
    )
