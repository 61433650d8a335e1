"""All that we use of psycopg beyond its documented interface.

`tests/postgres/test_psycopg_internals.py` names each piece, and pyproject.toml caps the version.
"""

from collections.abc import Generator
from typing import Any, Protocol

from psycopg import AsyncConnection, Connection, generators, pq, waiting
from psycopg.pq.abc import PGconn, PGresult

AnyConnection = Connection[Any] | AsyncConnection[Any]
Steps = Generator[Any, Any, Any]
"""One of psycopg's operations. It yields what it waits for on the socket, and is sent what came."""

READ, READ_OR_WRITE = waiting.Wait.R, waiting.Wait.RW
_INTERVAL = 0.1
_STREAMING = ("_start_copy_gen", "_stream_send_gen")

DETACHED = pq.PGconn.connect_start(b"invalid=")  # libpq refuses this before it opens a socket
DETACHED.finish()


async def run_steps(steps: Steps, pgconn: PGconn, *, is_async: bool) -> Any:
    if is_async:
        return await waiting.wait_async(steps, pgconn.socket, _INTERVAL)
    return waiting.wait(steps, pgconn.socket, _INTERVAL)


def send(pgconn: PGconn, sql: str) -> Generator[Any, Any, list[PGresult]]:
    pgconn.send_query(sql.encode(encoding_of(pgconn)))
    results: list[PGresult] = yield from generators.execute(pgconn)
    return results


def encoding_of(pgconn: PGconn) -> str:
    return pgconn._encoding


def is_in_block(connection: AnyConnection) -> bool:
    """Whether it is inside `with connection.transaction()` or `with connection.pipeline()`."""
    return bool(connection._num_transactions or connection._pipeline)


def forget_prepared(connection: AnyConnection, *, are_deallocated: bool = False) -> None:
    connection._prepared.clear()
    if are_deallocated:
        connection._prepared._to_flush.clear()


def keep_prepared(old: AnyConnection, new: AnyConnection) -> None:
    new._prepared = old._prepared


class Lender(Protocol):
    """What a lent connection tells its loan, or asks it."""

    def check(self) -> None: ...
    def wrap(self, steps: Steps, *, is_streaming: bool) -> Steps: ...
    def on_statement(self) -> None: ...
    def on_command(self, command: bytes) -> Steps | None: ...


class _Lent:
    """Hooks into a connection. All of psycopg's I/O goes through `wait`."""

    lender: Lender

    def wait(self, gen: Steps, *args: Any, **kwargs: Any) -> Any:
        self.lender.check()
        steps = self.lender.wrap(gen, is_streaming=getattr(gen, "__name__", "") in _STREAMING)
        return super().wait(steps, *args, **kwargs)  # type: ignore[misc]

    def _check_connection_ok(self) -> None:
        self.lender.check()
        super()._check_connection_ok()  # type: ignore[misc]

    def _start_query(self) -> Any:
        self.lender.on_statement()
        return super()._start_query()  # type: ignore[misc]

    def _exec_command(self, command: Any, *args: Any, **kwargs: Any) -> Any:
        instead = self.lender.on_command(command) if isinstance(command, bytes) else None
        return instead or super()._exec_command(command, *args, **kwargs)  # type: ignore[misc]


class _LentConnection(_Lent, Connection[Any]):
    """A borrower's `Connection`."""


class _LentAsyncConnection(_Lent, AsyncConnection[Any]):
    """A borrower's `AsyncConnection`."""


def lend(owner: Any, lender: Lender) -> Any:
    """Another object for the session of `owner`, with the same lock and prepared statements."""
    kind = _LentAsyncConnection if isinstance(owner, AsyncConnection) else _LentConnection
    connection: Any = kind(owner.pgconn)
    connection.lender, connection.lock, connection._prepared = lender, owner.lock, owner._prepared
    return connection
