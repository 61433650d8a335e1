"""Everything that `Database` and `AsyncDatabase` do, written once."""

import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from inspect import isawaitable
from typing import Any

from psycopg import Error, ProgrammingError

from resilience import settings
from resilience._internal.codec import result_codec
from resilience._internal.contexts import async_context_manager
from resilience._internal.durations import DurationLike, seconds
from resilience._internal.sync_bridge import maybe_await
from resilience.errors import Permanent
from resilience.postgres import schema
from resilience.postgres.connecting import Server
from resilience.postgres.keys import LockKey
from resilience.postgres.lease import Lease
from resilience.postgres.lending import Loan, PooledConnection
from resilience.postgres.locks import Locks
from resilience.postgres.pool import Pool
from resilience.postgres.psycopg_internals import AnyConnection
from resilience.postgres.raw import RawConnection
from resilience.postgres.receipts import CommitUnconfirmed, Receipts, check_key
from resilience.telemetry.redaction import describe_error


class Store:
    """A pool, with its locks and receipts. Each call says whether it comes from a task."""

    def __init__(self, url: str | None = None, pool_size: int | None = None) -> None:
        table = settings.current().postgres
        size = table.pool_size if pool_size is None else pool_size
        if size < 1:
            raise ValueError("pool_size should be at least 1")
        self._timeout = table.pool_timeout
        self.pool = Pool(Server(url), size)
        self._locks = Locks(self.pool)
        self._receipts = Receipts(table.receipt_retention)
        self.migrated = False

    def close(self) -> None:
        self.pool.close()

    @async_context_manager
    async def session(self, *, is_async: bool) -> AsyncGenerator[PooledConnection]:
        """A pooled connection. What is left open on it is rolled back."""
        session, failure = await self.pool.acquire(self._timeout, is_async=is_async), None
        try:
            yield session
        except BaseException as error:
            failure = error
            raise
        finally:
            await self.pool.release(session, failure)

    @async_context_manager
    async def connection(self, *, is_async: bool) -> AsyncGenerator[Any]:
        async with self.session(is_async=is_async) as session:
            with Loan(session) as loan:
                yield loan.connection
                await loan.commit()

    def lock(
        self,
        key: LockKey,
        timeout: DurationLike | None,
        shared: bool,
        cancel_on_loss: bool,
        *,
        is_async: bool,
    ) -> AbstractAsyncContextManager[Lease, None]:
        limit = math.inf if timeout is None else seconds(timeout)
        return self._locks.hold(key, limit, shared, cancel_on_loss, is_async=is_async)

    async def migrate(self, session: RawConnection) -> None:
        if not self.migrated:
            await schema.migrate(session)
            self.migrated = True

    async def once(
        self,
        key: str,
        work: Callable[..., Any],
        args: Any,
        kwargs: Any,
        on: Lease | None = None,
        *,
        is_async: bool,
    ) -> Any:
        codec = result_codec(work)

        async def encoded(connection: AnyConnection) -> str:
            called = work(connection, *args, **kwargs)
            if is_async and not isawaitable(called):
                raise TypeError("nothing was committed: an AsyncDatabase needs `async def` work")
            result = await maybe_await(called)
            try:
                return codec.encode(result)
            except ValueError as error:
                raise Permanent(
                    "nothing was committed: the work's result can't be stored as its return type: "
                    + describe_error(error, result)
                ) from None

        return codec.decode(await self.once_as_json([key], encoded, on, is_async=is_async))

    async def once_as_json(
        self,
        keys: Sequence[str],
        work: Callable[[AnyConnection], Any],
        on: Lease | None = None,
        *,
        is_async: bool,
    ) -> str:
        """Commit `work` once for `keys`, on a pooled connection or on the lock `on`'s own."""
        for key in keys:
            check_key(key)
        try:
            if on is not None:
                return await self._commit_once_under(on, keys, work)
            async with self.session(is_async=is_async) as session:
                await self.migrate(session)
                return await self._receipts.commit_once(session, keys, work)
        except CommitUnconfirmed:
            # The receipt tells. If it can't be read, or isn't there yet, a retry will find out.
            if (stored := await self.receipt(keys, is_async=is_async)) is None:
                raise
            if on is not None:
                on.session.close_after_commit()  # or its owner would try to commit it again
            return stored

    async def receipt(self, keys: Sequence[str], *, is_async: bool) -> str | None:
        """The stored result, if there is one and it can be read now."""
        with suppress(Error):
            async with self.session(is_async=is_async) as session:
                return await self._receipts.look_up(session, keys)
        return None

    async def _commit_once_under(
        self, lease: Lease, keys: Sequence[str], work: Callable[[AnyConnection], Any]
    ) -> str:
        session = lease.session
        with lease.one_transaction():
            if session.in_transaction:
                raise ProgrammingError("once() needs a transaction of its own; commit the open one")
            try:
                await self.migrate(session)
                return await self._receipts.commit_once(session, keys, work)
            finally:
                await session.roll_back_or_cut()
