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

from resilience._internal.durations import format_duration
from resilience._internal.sync_bridge import FairSemaphore, pause
from resilience.errors import SetupError, Transient
from resilience.policy.faults import sqlstate
from resilience.postgres.connecting import Server, ServerFull
from resilience.postgres.lending import PooledConnection
from resilience.postgres.raw import CLEANUP_TIMEOUT

TRUSTED_FOR = 1.0
"""A connection that has been idle for longer is pinged, in case its server vanished in silence."""
MAX_IDLE = 15.0
"""Idle connections but one are closed after this long, since others may be waiting for them."""
FULL_SERVER_PAUSE = 2.0
"""How long a caller waits for one of our connections before it asks a full server again."""


class PoolTimeout(Transient, OperationalError):
    """Every connection was in use for the whole timeout."""


class Pool:
    """Up to `size` connections for work and as many for locks, for threads and tasks alike.

    The two limits are apart, so that neither waiters nor holders of a lock can take the connection
    that a holder needs. The idle connections serve both.
    """

    def __init__(self, server: Server, size: int) -> None:
        self._server = server
        self._size = size
        self._closed = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = os.getpid()
        self._semaphores = {for_lock: FairSemaphore(self._size) for for_lock in (False, True)}
        self._full_server_queue = FairSemaphore(1)
        self._idle: deque[tuple[PooledConnection, float]] = deque()

    async def acquire(
        self, timeout: float, *, is_async: bool, for_lock: bool = False, overdraw: bool = False
    ) -> PooledConnection:
        """A live connection, which must be given back. `overdraw` goes past the size, if need be."""
        if self._closed:
            raise SetupError("the database has been closed")
        if self._pid != os.getpid():  # after a fork, the sockets are the parent's
            self._start_afresh()
        semaphore, deadline = self._semaphores[for_lock], monotonic() + timeout
        if overdraw:
            semaphore.acquire_beyond_limit()
        elif not await semaphore.acquire(timeout, is_async=is_async):
            raise PoolTimeout(
                f"all {self._size} connections were in use for {format_duration(timeout)}"
            )
        try:
            session = await self._find(deadline, is_async)
        except BaseException:
            semaphore.release()
            raise
        session.is_for_lock = session.holds_lock = for_lock
        return session

    async def release(self, session: PooledConnection, error: BaseException | None = None) -> None:
        """Roll back and reset. Never raises but for a cancellation, and never hangs."""
        semaphore, session.holds_lock = self._semaphores[session.is_for_lock], False
        # A write that was refused shows a server that is no longer the primary.
        demoted = error is not None and sqlstate(error) == "25006"
        reusable = False
        try:
            # Whoever is still in a statement has outlived their loan, and is not waited for.
            if not (demoted or self._closed or session.is_busy):
                with suppress(errors.Error):
                    await session.roll_back()
                    reusable = session.status == TransactionStatus.IDLE
        finally:
            if reusable and not self._closed:
                self._idle.append((session, monotonic()))
            else:
                session.close()
            semaphore.release()

    def close(self) -> None:
        self._closed = True
        if self._pid == os.getpid():
            self._close_idle(0, keep=0)

    def close_spare(self) -> None:
        """Close the connections that have been idle for long."""
        self._close_idle(MAX_IDLE, keep=1)

    async def _find(self, deadline: float, is_async: bool) -> PooledConnection:
        """Reuse a connection or open one. While the server is full, wait for one of ours."""
        must_queue = self._full_server_queue.is_full
        while True:
            if must_queue:
                session = await self._wait_for_idle(deadline, is_async)
            else:
                session = await self._reuse(is_async)
            try:
                return session or await self._server.connect(is_async=is_async)
            except ServerFull as error:
                if monotonic() >= deadline:
                    raise PoolTimeout("the server had no room for another connection") from error
                must_queue = True

    async def _wait_for_idle(self, deadline: float, is_async: bool) -> PooledConnection | None:
        deadline = min(deadline, monotonic() + FULL_SERVER_PAUSE)
        if await self._full_server_queue.acquire(max(deadline - monotonic(), 0), is_async=is_async):
            try:
                while not self._idle and monotonic() < deadline:
                    await pause(0.005, is_async=is_async)
            finally:
                self._full_server_queue.release()
        return await self._reuse(is_async)

    async def _reuse(self, is_async: bool) -> PooledConnection | None:
        self.close_spare()
        while True:
            try:
                session, since = self._idle.pop()
            except IndexError:
                return None
            session = session.for_next_user(is_async=is_async)
            try:
                session.check_open()
                if session.has_input() or monotonic() - since > TRUSTED_FOR:
                    await session.run("", CLEANUP_TIMEOUT)
            except errors.Error:
                session.close()
                self._close_idle(0, keep=0)  # what ended one has most likely ended them all
            else:
                return session

    def _close_idle(self, longer_than: float, *, keep: int) -> None:
        with suppress(IndexError):
            while len(self._idle) > keep and monotonic() - self._idle[0][1] >= longer_than:
                self._idle.popleft()[0].close()
