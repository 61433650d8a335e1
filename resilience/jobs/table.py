"""`resilience.jobs`: the outbox before a job has started, and the archive after."""

import re
from importlib.resources import files
from typing import Any

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.rows import dict_row

from resilience.codec import codec_for
from resilience.jobs.status import Failure, JobState, JobStatus
from resilience.postgres.session import AnyConnection
from resilience.postgres.store import Store
from resilience.twins import settle

Row = dict[str, Any]

_parts = re.split(r"(?m)^-- name: (\w+)\n", (files(__package__) / "queries.sql").read_text("utf-8"))
QUERIES = dict(zip(_parts[1::2], _parts[2::2], strict=True))


class JobTable:
    def __init__(self, namespace: str) -> None:
        self.namespace = namespace
        self._store = Store(None, None, is_async=True, autocommit=True)
        self._exists = False

    def close(self) -> None:
        self._store.close()

    async def exists(self) -> bool:
        """Only a write makes our tables, so a worker that never needs them leaves no trace."""
        if not self._exists:
            async with self._store.session() as session:
                [row] = await execute(session.connection, "exists")
            self._exists = row["exists"]
        return self._exists

    async def prepare(self) -> None:
        if not self._store.migrated:
            async with self._store.session() as session:
                await self._store.migrate(session)

    async def write(self, query: str, /, **parameters: object) -> list[Row]:
        async with self._store.session() as session:
            await self._store.migrate(session)
            return await execute(session.connection, query, namespace=self.namespace, **parameters)

    async def query(self, query: str, /, **parameters: object) -> list[Row]:
        return await self.write(query, **parameters) if await self.exists() else []


async def execute(connection: AnyConnection, query: str, /, **parameters: object) -> list[Row]:
    """On any connection, whatever its row and cursor factories."""
    cursor: Any
    if isinstance(connection, AsyncConnection):
        cursor = AsyncCursor(connection, row_factory=dict_row)
    elif isinstance(connection, Connection):
        cursor = Cursor(connection, row_factory=dict_row)
    else:
        raise TypeError(f"connection should be psycopg 3's, not {type(connection).__name__}")
    await settle(cursor.execute(QUERIES[query], parameters or None))
    return await settle(cursor.fetchall()) if cursor.pgresult.nfields else []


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
