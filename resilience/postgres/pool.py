"""Connections kept for reuse.

Whoever needs a new one opens it. So a caller sees the real error at once, a wrong password above
all, and the first call after an outage is served; psycopg-pool connects in the background, on a
backoff, and shows only a timeout.
"""

import os
from collections import deque
from contextlib import suppress
from time import monotonic

from psycopg import OperationalError, errors
from psycopg.pq import TransactionStatus

from resilience.errors import SetupError, Transient
from resilience.policy.durations import spell
from resilience.policy.faults import sqlstate
from resilience.postgres.connecting import connect
from resilience.postgres.session import CLEANUP_TIMEOUT, Session
from resilience.twins import Gate, settle

TRUSTED_FOR = 1.0
"""A connection that has been idle for longer is pinged, in case its server vanished in silence."""
LONGEST_IDLE = 600.0
_ATTRIBUTES = ("row_factory", "cursor_factory", "server_cursor_factory", "prepare_threshold")
_MODES = dict.fromkeys(("isolation_level", "read_only", "deferrable"))


class PoolTimeout(Transient, OperationalError):
    """Every connection was in use for the whole timeout."""


class Pool:
    def __init__(self, url: str, size: int, *, is_async: bool, autocommit: bool = False) -> None:
        self._modes = _MODES | {"autocommit": autocommit}
        self._url = url
        self._size = size
        self._is_async = is_async
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._gate = Gate(self._size, is_async=self._is_async)
        self._idle: deque[tuple[Session, float]] = deque()

    async def take(self, timeout: float, *, overdraw: bool = False) -> Session:
        """A live connection, which must be given back. `overdraw` goes past the size, if need be."""
        if self._closed:
            raise SetupError("the database has been closed")
        if self._pid != os.getpid():  # after a fork, the sockets are the parent's
            self._start_afresh()
        if overdraw:
            self._gate.push_in()
        elif not await self._gate.enter(timeout):
            raise PoolTimeout(f"all {self._size} connections were in use for {spell(timeout)}")
        try:
            return await self._reuse() or await self._open()
        except BaseException:
            self._gate.leave()
            raise

    async def give_back(self, session: Session, error: BaseException | None = None) -> None:
        """Roll back what is open. Never raises but for a cancellation, and never hangs."""
        reusable = False
        try:
            with suppress(errors.Error):
                await roll_back(session)
                await self._reset(session)
                # A write that was refused shows a server that is no longer the primary.
                demoted = error is not None and sqlstate(error) == "25006"
                reusable = session.status == TransactionStatus.IDLE and not demoted
        finally:
            if reusable and not self._closed:
                self._idle.append((session, monotonic()))
            else:
                session.close()
            self._gate.leave()

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            self._close_idle(0)

    async def _open(self) -> Session:
        session = await connect(self._url, is_async=self._is_async)
        self._attributes = {name: getattr(session.connection, name) for name in _ATTRIBUTES}
        await self._reset(session)
        return session

    async def _reuse(self) -> Session | None:
        self._close_idle(LONGEST_IDLE)
        while True:
            try:
                session, since = self._idle.pop()
            except IndexError:
                return None
            try:
                session.check_open()
                if session.has_input() or monotonic() - since > TRUSTED_FOR:
                    await session.ping(CLEANUP_TIMEOUT)
            except errors.Error:
                session.close()
                self._close_idle(0)  # what ended one has most likely ended them all
            else:
                return session

    async def _reset(self, session: Session) -> None:
        connection = session.connection
        for name, value in self._attributes.items():
            setattr(connection, name, value)
        for name, value in self._modes.items():
            if getattr(connection, name) != value:
                await settle(getattr(connection, f"set_{name}")(value))

    def _close_idle(self, longer_than: float) -> None:
        with suppress(IndexError):
            while monotonic() - self._idle[0][1] >= longer_than:
                self._idle.popleft()[0].close()


async def roll_back(session: Session) -> None:
    if session.in_transaction:
        await session.run("ROLLBACK", CLEANUP_TIMEOUT)


async def commit(session: Session) -> None:
    """Commit what is open, and raise where psycopg would drop the work in silence."""
    if session.status == TransactionStatus.INERROR:
        raise errors.InFailedSqlTransaction(
            "nothing was committed: a statement failed, and its error was swallowed"
        )
    if session.may_have_lost_work:
        raise OperationalError("nothing was committed: the connection was lost")
    if session.has_uncommitted_work:
        await settle(session.connection.commit())
