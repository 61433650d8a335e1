"""Everything that `Database` and `AsyncDatabase` do, written once."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from inspect import isawaitable
from typing import Any

from psycopg import AsyncConnection, Error, ProgrammingError

from resilience import settings
from resilience.codec import result_codec
from resilience.errors import Permanent
from resilience.policy.durations import DurationLike, seconds
from resilience.postgres import schema
from resilience.postgres.connecting import configured_url, parameters
from resilience.postgres.keys import LockKey
from resilience.postgres.lease import Lease
from resilience.postgres.locks import Locks
from resilience.postgres.pool import Pool, commit, roll_back
from resilience.postgres.receipts import CommitUnconfirmed, Receipts, check_key
from resilience.postgres.session import AnyConnection, Session
from resilience.twins import settle


class Store:
    def __init__(
        self, url: str | None, pool_size: int | None, *, is_async: bool, autocommit: bool = False
    ) -> None:
        table = settings.current().postgres
        url = configured_url() if url is None else url
        parameters(url)
        size = table.pool_size if pool_size is None else pool_size
        if size < 1:
            raise ValueError("pool_size should be at least 1")
        self._timeout = table.pool_timeout
        self._pool = Pool(url, size, is_async=is_async, autocommit=autocommit)
        # Apart, so that neither waiters nor holders can take the connection that a holder needs.
        self._lock_pool = Pool(url, size, is_async=is_async)
        self._locks = Locks(self._lock_pool, is_async=is_async)
        self._receipts = Receipts(table.receipt_retention)
        self.migrated = False

    def close(self) -> None:
        self._pool.close()
        self._lock_pool.close()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """A pooled connection. What is left open on it is rolled back."""
        session, failure = await self._pool.take(self._timeout), None
        try:
            yield session
        except BaseException as error:
            failure = error
            raise
        finally:
            await self._pool.give_back(session, failure)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Any]:
        async with self.session() as session:
            yield session.connection
            await commit(session)

    def lock(
        self, key: LockKey, timeout: DurationLike | None, shared: bool, cancel_on_loss: bool
    ) -> AbstractAsyncContextManager[Lease]:
        patience = math.inf if timeout is None else seconds(timeout)
        return self._locks.hold(key, patience, shared=shared, cancel_on_loss=cancel_on_loss)

    async def migrate(self, session: Session) -> None:
        if not self.migrated:
            await schema.migrate(session)
            self.migrated = True

    async def once(
        self, key: str, work: Callable[..., Any], args: Any, kwargs: Any, on: Session | None = None
    ) -> Any:
        codec = result_codec(work)

        async def encoded(connection: AnyConnection) -> str:
            called = work(connection, *args, **kwargs)
            if isinstance(connection, AsyncConnection) and not isawaitable(called):
                raise TypeError("nothing was committed: an AsyncDatabase needs `async def` work")
            result = await settle(called)
            try:
                return codec.encode(result)[0]
            except ValueError as error:
                raise Permanent(
                    "nothing was committed: the work's result can't be stored as its return type"
                ) from error

        return codec.decode(await self.once_as_json(key, encoded, on))

    async def once_as_json(
        self, key: str, work: Callable[[AnyConnection], Any], on: Session | None = None
    ) -> str:
        check_key(key)
        try:
            if on is None:
                async with self.session() as session:
                    return await self._commit_once(session, key, work)
            return await self._commit_once(on, key, work)
        except CommitUnconfirmed:
            # The receipt tells. If it can't be read, or isn't there yet, a retry will find out.
            if (stored := await self.receipt(key)) is None:
                raise
            if on is not None:
                on.close_after_commit()  # or its owner would try to commit it again
            return stored

    async def receipt(self, key: str) -> str | None:
        """The stored result, if there is one and it can be read now."""
        with suppress(Error):
            async with self.session() as session:
                return await self._receipts.look_up(session, key)
        return None

    async def _commit_once(
        self, session: Session, key: str, work: Callable[[AnyConnection], Any]
    ) -> str:
        if session.in_transaction:
            raise ProgrammingError("once() needs a transaction of its own; commit the open one")
        try:
            await self.migrate(session)
            return await self._receipts.commit_once(session, key, lambda: work(session.connection))
        finally:
            with suppress(Error):
                await roll_back(session)
