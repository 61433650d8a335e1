"""Leased locks, on connections of their own."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from weakref import WeakValueDictionary

from resilience._internal.contexts import async_context_manager
from resilience._internal.sync_bridge import FairSemaphore
from resilience.errors import LockTimeout, Permanent
from resilience.postgres.advisory import AdvisoryLock, timed_out
from resilience.postgres.keys import LockKey, as_arguments, spellings
from resilience.postgres.lease import TIMEOUTS, Lease, LossInterrupt
from resilience.postgres.lending import PooledConnection
from resilience.postgres.pool import Pool, PoolTimeout
from resilience.postgres.transaction_locks import TURN, end_frozen_holders
from resilience.telemetry import events

# Holders that each waited for a second connection could wait for one another for ever.
_holding = ContextVar("holding", default=False)


class Locks:
    """Takes and releases the leased locks of one pool."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._queues: WeakValueDictionary[str, FairSemaphore] = WeakValueDictionary()
        self._mutex = threading.Lock()

    @async_context_manager
    async def hold(
        self, key: LockKey, timeout: float, shared: bool, cancel_on_loss: bool, *, is_async: bool
    ) -> AsyncGenerator[Lease]:
        since = monotonic()
        queue = self._queue_for(key, shared)
        if not await queue.acquire(timeout, is_async=is_async):
            raise _timed_out(key, timeout, since)
        try:
            session, lock = await self._acquire(key, shared, timeout, since, is_async)
            events.lock_waited(since, acquired=True)
            lease = Lease(session, key, cancel_on_loss=cancel_on_loss)
            failure, we_cancelled = None, False
            holding = _holding.set(True)
            try:
                try:
                    yield lease
                finally:
                    we_cancelled = lease.end()
                await _commit(lease)
            except BaseException as error:
                failure = error
                is_ours = we_cancelled and isinstance(error, asyncio.CancelledError)
                if is_ours or (lease.interrupted and isinstance(error, LossInterrupt)):
                    raise lease.error() from None
                raise
            finally:
                with suppress(ValueError):  # it was entered in another context
                    _holding.reset(holding)
                await self._release(lease, lock, failure)
        finally:
            queue.release()

    def _queue_for(self, key: LockKey, shared: bool) -> FairSemaphore:
        """This process's takers of one key queue here, so that only the first needs a connection."""
        semaphore = FairSemaphore(1)
        with self._mutex:
            return semaphore if shared else self._queues.setdefault(as_arguments(key), semaphore)

    async def _acquire(
        self, key: LockKey, shared: bool, timeout: float, since: float, is_async: bool
    ) -> tuple[PooledConnection, AdvisoryLock]:
        deadline = since + timeout
        while True:
            left = max(deadline - monotonic(), 0)
            try:
                session = await self._pool.acquire(
                    left, is_async=is_async, for_lock=True, overdraw=_holding.get()
                )
            except PoolTimeout as error:
                raise _timed_out(key, timeout, since) from error
            try:
                wait = min(max(deadline - monotonic(), 0), TURN)
                for spelling in spellings(key):
                    if not await (lock := AdvisoryLock(session, spelling, wait, shared)).acquire():
                        break
                    session.needs_reset = True  # which releases every spelling
                else:
                    await session.set_timeouts(TIMEOUTS)
                    return session, lock
                await end_frozen_holders(session)
            except BaseException:
                session.close()
                await self._pool.release(session)
                raise
            await self._pool.release(session)
            if monotonic() >= deadline:
                raise _timed_out(key, timeout, since)

    async def _release(
        self, lease: Lease, lock: AdvisoryLock, failure: BaseException | None
    ) -> None:
        session, released = lease.session, False
        lease.loan.end()
        try:
            if not (lease.lost or lease.is_in_use):
                await session.roll_back_or_cut()
                await lock.release(failed=True)
                released = True
        finally:
            if not released:
                session.close()
            await self._pool.release(session, failure)


async def _commit(lease: Lease) -> None:
    """The block has ended well. That is no success if it swallowed our interruption."""
    if lease.interrupted or (lease.lost and lease.session.has_uncommitted_work):
        raise lease.error()
    if lease.is_in_use:
        raise Permanent("the lock's block ended while its once() was still running; wait for it")
    await lease.loan.commit()


def _timed_out(key: LockKey, timeout: float, since: float) -> LockTimeout:
    events.lock_waited(since, acquired=False)
    return timed_out(key, timeout)
