"""Leased locks, on connections of their own."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from time import monotonic
from weakref import WeakValueDictionary

from psycopg import Error

from resilience.errors import LockLost, LockTimeout
from resilience.postgres.advisory import AdvisoryLock, timed_out
from resilience.postgres.keys import LockKey, as_arguments
from resilience.postgres.lease import BEGIN_LEASE, END_LEASE, Lease
from resilience.postgres.pool import Pool, PoolTimeout, commit, roll_back
from resilience.postgres.session import ANSWER_TIMEOUT, CLEANUP_TIMEOUT, Session
from resilience.telemetry import locks as telemetry
from resilience.twins import Gate

TURN = 2.0
"""How long a waiter keeps a connection before those who want other keys have their turn."""

# Holders that each waited for a second connection could wait for one another for ever.
_holding = ContextVar("holding", default=False)


class Locks:
    def __init__(self, pool: Pool, *, is_async: bool) -> None:
        self._pool = pool
        self._is_async = is_async
        self._queues: WeakValueDictionary[str, Gate] = WeakValueDictionary()
        self._mutex = threading.Lock()

    @asynccontextmanager
    async def hold(
        self, key: LockKey, timeout: float, *, shared: bool, cancel_on_loss: bool
    ) -> AsyncIterator[Lease]:
        since = monotonic()
        queue = self._queue_for(key, shared)
        if not await queue.enter(timeout):
            raise _timed_out(key, timeout, since)
        try:
            session, lock = await self._acquire(key, shared, timeout, since)
            telemetry.waited(since, acquired=True)
            lease = Lease(session, key, cancel_on_loss=cancel_on_loss)
            failure, we_cancelled = None, False
            holding = _holding.set(True)
            try:
                try:
                    yield lease
                finally:
                    we_cancelled = lease.end()
                if lease.lost and session.has_uncommitted_work:
                    raise lease.error()
                await commit(session)
            except BaseException as error:
                failure = error
                if we_cancelled and isinstance(error, asyncio.CancelledError | LockLost):
                    raise lease.error() from None
                raise
            finally:
                with suppress(ValueError):  # it was entered in another context
                    _holding.reset(holding)
                await self._release(lease, lock, failure)
        finally:
            queue.leave()

    def _queue_for(self, key: LockKey, shared: bool) -> Gate:
        """This process's takers of one key queue here, so that only the first needs a connection."""
        gate = Gate(1, is_async=self._is_async)
        with self._mutex:
            return gate if shared else self._queues.setdefault(as_arguments(key), gate)

    async def _acquire(
        self, key: LockKey, shared: bool, timeout: float, since: float
    ) -> tuple[Session, AdvisoryLock]:
        deadline = since + timeout
        while True:
            try:
                session = await self._pool.take(
                    max(deadline - monotonic(), 0), overdraw=_holding.get()
                )
            except PoolTimeout as error:
                raise _timed_out(key, timeout, since) from error
            try:
                lock = AdvisoryLock(session, key, min(max(deadline - monotonic(), 0), TURN), shared)
                if await lock.acquire():
                    await session.run(BEGIN_LEASE, ANSWER_TIMEOUT)
                    return session, lock
            except BaseException:
                session.close()
                await self._pool.give_back(session)
                raise
            await self._pool.give_back(session)
            if monotonic() >= deadline:
                raise _timed_out(key, timeout, since)

    async def _release(
        self, lease: Lease, lock: AdvisoryLock, failure: BaseException | None
    ) -> None:
        session, clean = lease.session, False
        try:
            if not lease.lost:
                try:
                    await roll_back(session)
                except Error:
                    session.cut()
                await lock.release(failed=True)
                with suppress(Error):
                    await session.run(END_LEASE, CLEANUP_TIMEOUT)
                    clean = True
        finally:
            lease.dismiss_keeper()
            if not clean:
                session.close()
            await self._pool.give_back(session, failure)


def _timed_out(key: LockKey, timeout: float, since: float) -> LockTimeout:
    telemetry.waited(since, acquired=False)
    return timed_out(key, timeout)
