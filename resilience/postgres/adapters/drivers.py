"""Links to connections that an application's engine, Django or asyncpg has opened."""

import socket
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from psycopg import AsyncConnection, Connection

from resilience.errors import SetupError
from resilience.policy.faults import sqlstate
from resilience.postgres.link import READ_COMMITTED, RESET, CommitUnconfirmed
from resilience.postgres.psycopg_internals import forget_prepared
from resilience.postgres.raw import RawConnection, has_hung_up, socket_of

# The default level, and then what the application has SET, as calls that set it again.
_BASELINE = """
    SELECT current_setting('default_transaction_isolation') || ';'
        || coalesce(string_agg(format(', set_config(%L, %L, false)', name, setting), ''), '')
    FROM (
        SELECT name, setting FROM pg_settings WHERE source = 'session' AND name !~ '^transaction'
        UNION ALL SELECT 'role', current_setting('role') WHERE current_setting('role') <> 'none'
    ) AS settings
"""
# asyncpg fails on a statement of its own that has been deallocated.
_DEALLOCATE_USERS = """
    DO $$ DECLARE made text; BEGIN
        FOR made IN SELECT name FROM pg_prepared_statements WHERE from_sql LOOP
            EXECUTE format('DEALLOCATE %I', made);
        END LOOP;
    END $$
"""
_KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 30_000}

_baselines: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


class DriverLink(ABC):
    """A `Link` that sends BEGIN and COMMIT as text, so the driver must send none by itself."""

    has_changed_user = shows_only_last_result = True
    # The server must notice a client that vanished, or its transaction would block the retry.
    on_begin = """
        set_config('tcp_keepalives_idle', '5', true), set_config('tcp_keepalives_interval', '2', true),
        set_config('tcp_keepalives_count', '3', true), set_config('client_connection_check_interval',
            CASE WHEN version() ~* 'windows|visual|mingw' THEN '0' ELSE '1000' END, true),
    """
    _reset = RESET

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.wrappers_isolation: str | None = None
        """The level, where the driver has no setting for it but a wrapper around it has."""
        self._is_cut = False

    async def learn_baseline(self, *, is_blank: bool = False) -> None:
        """On a connection's first use, note its settings, and have it notice a dead server."""
        if self.connection not in _baselines:
            with suppress(OSError), socket_of(self._descriptor()) as wire:  # not a unix socket
                wire.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name in _KEEPALIVE.keys() & vars(socket).keys():
                    wire.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])
            _baselines[self.connection] = (
                "" if is_blank else await self.fetch_alone(_BASELINE) or ""
            )

    @property
    def isolation(self) -> str | None:
        servers = _baselines.get(self.connection, "").partition(";")[0]
        return self._drivers_isolation() or servers or None

    @property
    def is_lost(self) -> bool:
        return self._is_cut or self._is_closed() or has_hung_up(self._descriptor())

    def quote(self, text: str) -> str:
        return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"

    async def run(self, sql: str) -> object:
        return await self.has_rows(sql)

    async def fetch_alone(self, query: str) -> str | None:
        await self.run(READ_COMMITTED)
        value = await self._fetch_value(query)
        await self.run("COMMIT")
        return None if value is None else str(value)

    async def commit(self, first: str) -> None:
        try:
            await self._end(f"{first} COMMIT;")
        except Exception as error:
            if self.is_lost or (sqlstate(error) or "").startswith(("08", "57P")):
                raise CommitUnconfirmed(f"the commit was not confirmed: {error}") from error
            raise

    async def roll_back(self) -> None:
        await self._end("ROLLBACK;" * self.in_transaction)

    def cancel(self) -> None:
        """An async driver cancels a statement along with its task."""
        return

    def cut(self) -> None:
        if not (self._is_cut or self._is_closed()):
            with suppress(OSError), socket_of(self._descriptor()) as wire:
                wire.shutdown(socket.SHUT_RDWR)
        self._is_cut = True

    async def _end(self, sql: str) -> None:
        settings = _baselines.get(self.connection, "").partition(";")[2]
        await self.run(f"{sql} {self._reset}{settings}")

    @abstractmethod
    async def has_rows(self, sql: str) -> bool: ...

    @abstractmethod
    async def _fetch_value(self, query: str) -> object: ...

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.info.transaction_status)

    def _drivers_isolation(self) -> str | None:
        return self.wrappers_isolation

    def _is_closed(self) -> bool:
        return bool(self.connection.closed)

    def _descriptor(self) -> int:
        return int(self.connection.fileno())


class PsycopgLink(DriverLink):
    """To a psycopg 3 connection, sync or async."""

    shows_only_last_result = False

    def __init__(self, connection: Any) -> None:
        super().__init__(connection)
        self._raw = RawConnection(connection)

    def _drivers_isolation(self) -> str | None:
        level = self.connection.isolation_level
        return level.name.lower().replace("_", " ") if level else None

    async def has_rows(self, sql: str) -> bool:
        return await self._raw.has_rows(sql)

    async def _fetch_value(self, query: str) -> object:
        return await self._raw.fetch_value(query)

    async def _end(self, sql: str) -> None:
        await super()._end(sql)
        forget_prepared(self.connection, are_deallocated=True)

    def cancel(self) -> None:
        self._raw.cancel()


class Psycopg2Link(DriverLink):
    """To a psycopg2 connection, which must be in autocommit mode while we use it."""

    def _drivers_isolation(self) -> str | None:
        levels = {1: "read committed", 2: "repeatable read", 3: "serializable"}
        return levels.get(self.connection.isolation_level)

    async def has_rows(self, sql: str) -> bool:
        with self._cursor() as cursor:
            cursor.execute(sql)
            return bool(cursor.rowcount > 0)

    async def _fetch_value(self, query: str) -> object:
        with self._cursor() as cursor:
            cursor.execute(query)
            return (cursor.fetchone() or [None])[0]

    def _cursor(self) -> Any:
        from psycopg2.extensions import cursor

        return self.connection.cursor(cursor_factory=cursor)

    def cancel(self) -> None:
        with suppress(self.connection.Error):
            self.connection.cancel()


class AsyncpgLink(DriverLink):
    """To an asyncpg connection."""

    _reset = RESET.replace("DEALLOCATE ALL", _DEALLOCATE_USERS)

    async def has_rows(self, sql: str) -> bool:
        from asyncpg import Connection  # and not a subclass, which may be watching its borrower

        status: str = await Connection.execute(self.connection, sql)
        return status != "SELECT 0"

    async def _fetch_value(self, query: str) -> object:
        # Unnamed, since a pooler may give the next statement to another backend.
        return await (await self.connection.prepare(query, name="")).fetchval()

    def cut(self) -> None:
        self.connection.terminate()

    @property
    def in_transaction(self) -> bool:
        return bool(self.connection.is_in_transaction())

    def _is_closed(self) -> bool:
        return bool(self.connection.is_closed())

    def _descriptor(self) -> int:
        return int(self.connection._transport.get_extra_info("socket").fileno())


def link_to(connection: Any) -> DriverLink:
    if isinstance(connection, Connection | AsyncConnection):
        return PsycopgLink(connection)
    packages = {base.__module__.partition(".")[0] for base in type(connection).__mro__}
    if "psycopg2" in packages:
        return Psycopg2Link(connection)
    if "asyncpg" in packages:
        return AsyncpgLink(connection)
    raise SetupError(
        f"commit-once work needs psycopg, psycopg2 or asyncpg, not {type(connection).__module__}"
    )
