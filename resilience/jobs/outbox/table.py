"""`resilience.jobs`: the outbox before a job has started, and the archive after."""

import json
import re
from functools import cached_property
from importlib.resources import files
from typing import Any
from weakref import WeakSet

from resilience._internal.codec import codec_for
from resilience._internal.sync_bridge import maybe_await
from resilience.errors import SetupError
from resilience.jobs.status import Failure, JobState, JobStatus
from resilience.postgres.adapters.callers import Caller, Row, caller_for
from resilience.postgres.lending import PooledConnection
from resilience.postgres.link import DATABASE, READ_COMMITTED
from resilience.postgres.store import Store
from resilience.telemetry import tracing
from resilience.temporal.starting import Headers, dump_headers, load_headers

_parts = re.split(r"(?m)^-- name: (\w+)\n", (files(__package__) / "queries.sql").read_text("utf-8"))
QUERIES = dict(zip(_parts[1::2], _parts[2::2], strict=True))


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


def dump_context(headers: Headers) -> str | None:
    """For the column `trace`: the caller's trace, and the headers that its interceptors add."""
    context = tracing.current() | ({"headers": dump_headers(headers)} if headers else {})
    return json.dumps(context) if context else None


def load_context(column: str | None) -> tuple[dict[str, Any], Headers]:
    trace = json.loads(column or "{}")
    return trace, load_headers(trace.pop("headers", {}))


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
    )
