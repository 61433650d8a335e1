"""Our own statements on a psycopg connection, sync or async alike.

They go straight to libpq, which gives what a cursor can't: no transaction is begun behind the
user's back, their row and cursor factories play no part, several statements share a round trip, and
a deadline holds on a silent connection, where psycopg would first try to cancel the query.
"""

import asyncio
import math
import select
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakSet

from psycopg import AsyncConnection, Connection, OperationalError, errors, pq
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

from resilience.postgres.psycopg_internals import (
    READ,
    READ_OR_WRITE,
    AnyConnection,
    Steps,
    encoding_of,
    run_steps,
)

ANSWER_TIMEOUT = 5.0
"""How long a statement that waits for nothing may take, before the connection counts as dead."""
CLEANUP_TIMEOUT = 1.5
"""The same for a rollback or an unlock, which closing the connection does just as well."""

_HUNG_UP = getattr(select, "POLLRDHUP", 0) | select.POLLHUP | select.POLLERR | select.POLLNVAL

_closed_while_idle: WeakSet[PGconn] = WeakSet()


class NoAnswer(OperationalError):
    """The server did not answer a statement of ours in time."""


class RawConnection:
    """A psycopg connection, as our own statements use it."""

    def __init__(self, connection: AnyConnection) -> None:
        self.connection = connection
        self.pgconn = connection.pgconn
        self.is_async = isinstance(connection, AsyncConnection)
        self._users_transaction = False

    @property
    def encoding(self) -> str:
        return encoding_of(self.pgconn)

    @property
    def status(self) -> int:
        return self.pgconn.transaction_status

    @property
    def is_busy(self) -> bool:
        """Whether somebody is in the middle of a statement."""
        return self.connection.lock.locked()

    @property
    def in_transaction(self) -> bool:
        return self.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR)

    @property
    def has_uncommitted_work(self) -> bool:
        """Also true of a transaction in which one of our statements was cut short."""
        cut_short = self.status == TransactionStatus.ACTIVE and self._users_transaction
        return cut_short or self.status == TransactionStatus.INTRANS

    @property
    def may_have_lost_work(self) -> bool:
        """Whether it has closed, for all we know with a transaction open."""
        return self.connection.closed and self.pgconn not in _closed_while_idle

    def quote(self, text: str) -> str:
        """`text` as an SQL literal."""
        if "\0" in text:
            raise ValueError("PostgreSQL text can't hold a NUL character")
        literal = pq.Escaping(self.pgconn).escape_literal(text.encode(self.encoding))
        return literal.decode(self.encoding)

    async def fetch_value(self, sql: str, timeout: float = math.inf) -> str | None:
        """Run statements. Returns the first value of the last one that has rows."""
        for result in reversed(await self.run(sql, timeout)):
            if result.ntuples:
                value = result.get_value(0, 0)
                return None if value is None else value.decode(self.encoding)
        return None

    async def has_rows(self, sql: str) -> bool:
        """Run statements. Returns whether the last query found a row."""
        results = reversed(await self.run(sql))
        return next((r.ntuples > 0 for r in results if r.status == ExecStatus.TUPLES_OK), False)

    async def run(self, sql: str, timeout: float = math.inf) -> list[PGresult]:
        """Run statements, and raise the error of the one that fails."""
        self.raise_any(results := await self.exchange(sql, timeout))
        return results

    async def exchange(self, sql: str, timeout: float = math.inf) -> list[PGresult]:
        """Run statements. An exchange that is cut short leaves the connection abandoned."""
        deadline = time.monotonic() + timeout
        if not await self.lock_connection(timeout):
            raise OperationalError("the connection is busy with another query")
        return await self._run_locked(sql, deadline)

    def raise_any(self, results: list[PGresult]) -> None:
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result, self.encoding)

    def shared(self, steps: Steps) -> Steps:
        """`steps`, in a form that a lease's thread can take part in."""
        return steps

    async def lock_connection(self, timeout: float) -> bool:
        """Acquire the lock that psycopg holds for each statement. False if the time ran out."""
        if isinstance(self.connection, Connection):
            return self.connection.lock.acquire(timeout=-1 if timeout == math.inf else timeout)
        lock = self.connection.lock
        if not lock.locked() or timeout == math.inf:
            return await lock.acquire()
        try:
            return await asyncio.wait_for(lock.acquire(), timeout)
        except TimeoutError:
            return False

    async def _run_locked(self, sql: str, deadline: float) -> list[PGresult]:
        was_idle = self.status == TransactionStatus.IDLE
        try:
            steps = self.shared(self._exchange(sql, deadline))
            results: list[PGresult] = await run_steps(steps, self.pgconn, is_async=self.is_async)
        except BaseException:
            self.abandon(locked=True)
            if was_idle:
                self.note_nothing_lost()
            raise
        finally:
            self.connection.lock.release()
        return results

    def _exchange(self, sql: str, deadline: float) -> Generator[Any, Any, list[PGresult]]:
        pgconn = self.pgconn
        # See `abandon`: while the user has a transaction open, libpq must not learn of a hang-up.
        self._users_transaction = careful = self.status == TransactionStatus.INTRANS
        if careful:
            self.check_open()
        pgconn.send_query(sql.encode(self.encoding))
        results: list[PGresult] = []
        while True:
            while (unsent := pgconn.flush()) or pgconn.is_busy():
                # A nearby server has often answered already, and a wait costs more than a look.
                if (not unsent and self.has_input()) or (yield READ_OR_WRITE if unsent else READ):
                    if careful:
                        self.check_open()
                    pgconn.consume_input()
                elif time.monotonic() > deadline and not self.has_input():
                    raise NoAnswer("the server did not answer in time")
            if (result := pgconn.get_result()) is None:
                return results
            results.append(result)
            if result.error_field(pq.DiagnosticField.SEVERITY_NONLOCALIZED) == b"FATAL":
                raise errors.error_from_result(result, self.encoding)

    def has_input(self) -> bool:
        return _poll(self.pgconn.socket, select.POLLIN)

    def check_open(self) -> None:
        if has_hung_up(self.pgconn.socket):
            raise OperationalError("the server closed the connection")

    def cancel(self) -> None:
        """Ask the server to stop a sync connection's statement."""
        if isinstance(self.connection, Connection):
            with suppress(errors.Error):
                self.connection.cancel_safe(timeout=1)

    def cut(self) -> None:
        """End the session on the server, and make whatever uses the connection fail."""
        with suppress(OSError, OperationalError), socket_of(self.pgconn.socket) as wire:
            wire.shutdown(socket.SHUT_RDWR)

    def close_after_commit(self) -> None:
        """For a commit that is known to have happened, though its reply never came."""
        self.close()
        self.note_nothing_lost()

    def note_nothing_lost(self) -> None:
        """No transaction was open when the connection broke."""
        _closed_while_idle.add(self.pgconn)

    def close(self) -> None:
        """Close a connection of our own. If another thread is using it, make that fail instead."""
        if self.is_busy:
            self.cut()
        else:
            self.pgconn.finish()

    def abandon(self, *, locked: bool = False) -> None:
        """End the session, and with it every lock that it may hold.

        psycopg leaves `with connection:` in silence once it knows that the connection is closed,
        though nothing was committed. So it isn't told while a transaction is open, and the commit
        fails as it should. `close()` won't do either: it may put the connection back in a pool.
        """
        self.cut()
        if self.status == TransactionStatus.IDLE:
            self.note_nothing_lost()
        if not self.has_uncommitted_work and (locked or not self.is_busy):
            self.pgconn.finish()


def has_hung_up(descriptor: int) -> bool:
    """It costs no round trip, and reads nothing."""
    return _poll(descriptor, _HUNG_UP)


def _poll(descriptor: int, events: int) -> bool:
    poll = select.poll()
    poll.register(descriptor, events)
    return bool(poll.poll(0))


@contextmanager
def socket_of(descriptor: int) -> Iterator[socket.socket]:
    wire = socket.socket(fileno=descriptor)
    try:
        yield wire
    finally:
        wire.detach()
