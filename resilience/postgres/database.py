"""`AsyncDatabase` and its sync twin."""

import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ClassVar, Concatenate, Self, cast

from psycopg import AsyncConnection, Connection

from resilience._internal.contexts import async_context_manager
from resilience._internal.durations import DurationLike
from resilience._internal.sync_bridge import Blocking, run_blocking
from resilience.postgres.keys import LockKey
from resilience.postgres.lease import Lease
from resilience.postgres.store import Store

# The annotation of the work's first parameter chooses its client.
type AsyncWork[**P, T] = Callable[Concatenate[Any, P], Awaitable[T]]
type Work[**P, T] = Callable[Concatenate[Any, P], T]


class _Held[C]:
    """What the sync and async forms of a held lock share."""

    def __init__(self, store: Store, lease: Lease) -> None:
        self._store = store
        self._lease = lease

    @property
    def connection(self) -> C:
        """The lock's own connection. Work on it can't commit once the lock is gone."""
        return cast(C, self._lease.loan.connection)

    @property
    def lost(self) -> bool:
        """Whether the lock has gone with its connection, so that somebody else may hold it."""
        return self._lease.lost


class AsyncLock(_Held[AsyncConnection[Any]]):
    """A lock that `AsyncDatabase.lock` holds."""

    async def once[**P, T](
        self, key: str, work: AsyncWork[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """`AsyncDatabase.once`, on the lock's own connection."""
        return cast(T, await self._store.once(key, work, args, kwargs, self._lease, is_async=True))


class Lock(_Held[Connection[Any]]):
    """A lock that `Database.lock` holds."""

    def once[**P, T](self, key: str, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """`Database.once`, on the lock's own connection."""
        once = self._store.once(key, work, args, kwargs, self._lease, is_async=False)
        return cast(T, run_blocking(once))


class _Lazy:
    """What `Database` and `AsyncDatabase` share: a store that opens at first use."""

    _is_async: ClassVar[bool]

    def __init__(self, url: str | None = None, *, pool_size: int | None = None) -> None:
        self._arguments = (url, pool_size)
        self._opened: Store | None = None
        self._mutex = threading.Lock()

    @property
    def _store(self) -> Store:
        with self._mutex:
            self._opened = self._opened or Store(*self._arguments)
            return self._opened

    def _close(self) -> None:
        store, self._opened = self._opened, None
        if store:
            store.close()

    @async_context_manager
    async def _lock[L: (AsyncLock, Lock)](
        self,
        kind: type[L],
        key: LockKey,
        timeout: DurationLike | None,
        shared: bool,
        cancel_on_loss: bool,
    ) -> AsyncGenerator[L]:
        store = self._store
        async with store.lock(
            key, timeout, shared, cancel_on_loss, is_async=self._is_async
        ) as lease:
            yield kind(store, lease)


class AsyncDatabase(_Lazy):
    """A pool of psycopg connections. `url` and `pool_size` default to those of `[postgres]`.

    It reads no setting and opens nothing until it is used, so it can be made at import time.
    """

    _is_async = True

    def connection(self) -> AbstractAsyncContextManager[AsyncConnection[Any]]:
        """Lend a connection to a `with` block. It commits at the end, and rolls back on an error.

        After the block it can't be used, and nothing that it set reaches the next borrower.
        """
        return self._store.connection(is_async=True)

    def lock(
        self,
        key: LockKey,
        *,
        timeout: DurationLike | None = None,
        shared: bool = False,
        cancel_on_loss: bool = False,
    ) -> AbstractAsyncContextManager[AsyncLock]:
        """Hold an advisory lock, with a lease that runs out if this process vanishes or freezes.

        Work on `lock.connection` is committed before the release. A lost lock sets `lock.lost`;
        with `cancel_on_loss` it also interrupts the block, which raises `LockLost`.
        """
        return self._lock(AsyncLock, key, timeout, shared, cancel_on_loss)

    async def once[**P, T](
        self, key: str, work: AsyncWork[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `work(connection, ...)` in a transaction that commits once for `key`.

        The annotation of its first parameter chooses the client: psycopg, SQLAlchemy or asyncpg.
        A repeat returns the stored result, as the work's return type, for as long as
        `[postgres] receipt_retention`. What the work does outside `connection` may happen again.
        """
        return cast(T, await self._store.once(key, work, args, kwargs, is_async=True))

    async def close(self) -> None:
        """Close the idle connections now, and the others as they come back."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()


class Database(_Lazy):
    """`AsyncDatabase` for sync code: it has the same methods, without `await`. Threads can share it."""

    _is_async = False

    def connection(self) -> AbstractContextManager[Connection[Any]]:
        return Blocking(self._store.connection(is_async=False))

    def lock(
        self,
        key: LockKey,
        *,
        timeout: DurationLike | None = None,
        shared: bool = False,
        cancel_on_loss: bool = False,
    ) -> AbstractContextManager[Lock]:
        return Blocking(self._lock(Lock, key, timeout, shared, cancel_on_loss))

    def once[**P, T](self, key: str, work: Work[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return cast(T, run_blocking(self._store.once(key, work, args, kwargs, is_async=False)))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()
