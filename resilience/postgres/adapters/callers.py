"""Runs a query of ours in a caller's own transaction, through whichever client it has."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.rows import dict_row

from resilience._internal.sync_bridge import maybe_await
from resilience.errors import SetupError

type Row = dict[str, Any]
_PARAMETER = re.compile(r"%\((\w+)\)s")


class Caller(ABC):
    """A caller's connection. On a sync one, its coroutines never suspend."""

    def __init__(self, connection: Any, *, is_async: bool) -> None:
        self.connection, self.is_async = connection, is_async

    @abstractmethod
    async def fetch(self, sql: str, parameters: Mapping[str, object]) -> list[Row]:
        """`sql` has psycopg's named placeholders."""

    async def session(self) -> object:
        """An object that lasts as long as the session with the server does."""
        return self.connection

    async def prepare_test_database(self) -> bool:
        """If it is a test runner's own database, give it our schema, and return True."""
        return False


class _Psycopg(Caller):
    """psycopg 3, whatever its row and cursor factories."""

    async def fetch(self, sql: str, parameters: Mapping[str, object]) -> list[Row]:
        cursor: Any = (AsyncCursor if self.is_async else Cursor)(
            self.connection, row_factory=dict_row
        )
        await maybe_await(cursor.execute(sql, parameters or None))
        return await maybe_await(cursor.fetchall()) if cursor.pgresult.nfields else []

    async def session(self) -> object:
        return self.connection.pgconn


class _DBAPI(Caller):
    """psycopg2."""

    async def fetch(self, sql: str, parameters: Mapping[str, object]) -> list[Row]:
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(sql, parameters or None)
            names = [column[0] for column in cursor.description]
            rows = (row.values() if isinstance(row, dict) else row for row in cursor.fetchall())
            return [dict(zip(names, row, strict=True)) for row in rows]


class _Django(_DBAPI):
    """Django's `connection`, or one of its `connections`."""

    async def session(self) -> object:
        if (vendor := self.connection.vendor) != "postgresql":
            raise SetupError(f"enqueue needs PostgreSQL, and this Django connection is to {vendor}")
        self.connection.ensure_connection()
        return self.connection.connection

    async def prepare_test_database(self) -> bool:
        from resilience.postgres.adapters.django import prepare_test_database

        return await prepare_test_database(self.connection)


class _SQLAlchemy(Caller):
    """A session or a connection. Going through it begins its transaction, if nothing has yet."""

    async def fetch(self, sql: str, parameters: Mapping[str, object]) -> list[Row]:
        from sqlalchemy import text

        statement = text(_PARAMETER.sub(r":\1", sql))
        result = await maybe_await((await self._core()).execute(statement, parameters))
        return [dict(row) for row in result.mappings()]

    async def session(self) -> object:
        core = await self._core()
        driver = getattr(core, "sync_connection", core).connection.driver_connection
        return getattr(driver, "pgconn", driver)

    async def _core(self) -> Any:
        is_session = hasattr(self.connection, "add_all")
        return await maybe_await(self.connection.connection()) if is_session else self.connection


class _Asyncpg(Caller):
    """An asyncpg connection, or its pool's proxy for one."""

    async def fetch(self, sql: str, parameters: Mapping[str, object]) -> list[Row]:
        names = list(dict.fromkeys(_PARAMETER.findall(sql)))
        numbered = _PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", sql)
        rows = await self.connection.fetch(numbered, *(parameters[name] for name in names))
        return [dict(row) for row in rows]

    async def session(self) -> object:
        return getattr(self.connection, "_con", self.connection)


_BY_CLASS: dict[str, tuple[type[Caller], bool]] = {
    "sqlalchemy.Session": (_SQLAlchemy, False),
    "sqlalchemy.scoped_session": (_SQLAlchemy, False),
    "sqlalchemy.Connection": (_SQLAlchemy, False),
    "sqlalchemy.AsyncSession": (_SQLAlchemy, True),
    "sqlalchemy.async_scoped_session": (_SQLAlchemy, True),
    "sqlalchemy.AsyncConnection": (_SQLAlchemy, True),
    "asyncpg.Connection": (_Asyncpg, True),
    "asyncpg.PoolConnectionProxy": (_Asyncpg, True),
    "psycopg2.connection": (_DBAPI, False),
    "django.ConnectionProxy": (_Django, False),
    "django.BaseDatabaseWrapper": (_Django, False),
}


def caller_for(connection: object) -> Caller:
    if isinstance(connection, Connection | AsyncConnection):
        return _Psycopg(connection, is_async=isinstance(connection, AsyncConnection))
    for base in connection.__class__.__mro__:  # which a mock with a spec has too
        if found := _BY_CLASS.get(f"{base.__module__.partition('.')[0]}.{base.__name__}"):
            return found[0](connection, is_async=found[1])
    raise TypeError(
        "connection should be a connection or a session of psycopg, SQLAlchemy, asyncpg or Django, "
        f"not {type(connection).__name__}"
    )
