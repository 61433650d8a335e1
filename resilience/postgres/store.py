"""Everything that `Database`, `AsyncDatabase` and a worker do with PostgreSQL, written once."""

import asyncio
import inspect
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from psycopg import Error, OperationalError, ProgrammingError

from resilience import settings
from resilience._internal.annotations import signature_of
from resilience._internal.codec import Codec, result_codec
from resilience._internal.contexts import async_context_manager
from resilience._internal.durations import DurationLike, seconds
from resilience._internal.sync_bridge import maybe_await, pause
from resilience.attempts import identity
from resilience.errors import Permanent, SetupError
from resilience.policy.faults import is_transient
from resilience.policy.values import load
from resilience.postgres import adapters
from resilience.postgres.adapters import Transaction, psycopg
from resilience.postgres.connecting import Server
from resilience.postgres.keys import LockKey
from resilience.postgres.lease import Lease
from resilience.postgres.lending import Loan, PooledConnection
from resilience.postgres.link import DATABASE, Borrowed, CommitUnconfirmed, Link
from resilience.postgres.locks import Locks
from resilience.postgres.pool import Pool
from resilience.postgres.receipts import Receipts, check_key
from resilience.postgres.transaction_locks import Leases, TransactionLock
from resilience.telemetry import events
from resilience.telemetry.redaction import describe_error
lazy from resilience.postgres.adapters import django, sqlalchemy
lazy from resilience.postgres.adapters.asyncpg import AsyncpgPool
lazy from resilience.postgres.adapters.sqlalchemy import Source

OURS = "[postgres] url"
# Where an ORM is told of a lost connection and goes on, its next error is about its own state.
_ORMS = ("sqlalchemy.", "django.db.", "asyncpg.")


@dataclass(frozen=True)
class Once:
    """Work that is to commit once."""

    keys: Sequence[str]
    transaction: Transaction
    work: Callable[[Any, Link], Awaitable[Any]]
    """Takes `db`, and the link to its connection."""
    encode: Callable[[Any], str]
    """Turns the result into JSON, once pending objects have been flushed."""
    is_async: bool
    lock: Lease | TransactionLock | None = None
    """A lock that is held, on whose connection the work runs, or one for the transaction to take."""


class Store:
    """A pool, with its locks and receipts. Each call says whether it comes from a task."""

    def __init__(self, url: str | None = None, pool_size: int | None = None) -> None:
        self._table = table = settings.current().postgres
        self._size = table.pool_size if pool_size is None else pool_size
        if self._size < 1:
            raise ValueError("pool_size should be at least 1")
        self._server, self._has_own_url = Server(url), url is not None
        self.pool = Pool(self._server, self._size)
        self._locks, self._leases = Locks(self.pool), Leases(self._server)
        self._receipts = defaultdict[str, Receipts](lambda: Receipts(table.receipt_retention))
        """By origin, since an application's own connections may lead to another database."""
        self._same_database = {OURS}
        self._shares_backend: bool | None = None
        self._asyncpg: AsyncpgPool | None = None
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self.pool.close()
        if self._asyncpg:
            self._asyncpg.close()

    @async_context_manager
    async def session(
        self, *, is_async: bool, for_lock: bool = False
    ) -> AsyncGenerator[PooledConnection]:
        """A pooled connection. What is left open on it is rolled back."""
        timeout, failure = self._table.pool_timeout, None
        session = await self.pool.acquire(timeout, is_async=is_async, for_lock=for_lock)
        session.needs_reset, session.holds_lock = for_lock, False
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

    async def can_lease(self, transaction: Transaction, *, is_async: bool) -> bool:
        """Whether the transaction can run on a leased lock's connection, or must take the lock."""
        if self._origin(transaction) != OURS:
            return False
        if self._shares_backend is None:
            async with self.session(is_async=is_async) as session:
                self._shares_backend = session.baseline.shares_backend
        return not self._shares_backend

    async def migrate(self, session: PooledConnection) -> None:
        await self._receipts[OURS].migrate(session)

    def check(self, transaction: Transaction, *, is_async: bool) -> None:
        """Raise `ValueError` if this work could never have its transaction."""
        transaction.check(is_async=is_async)
        if transaction.library == "django":
            if not adapters.uses_django():
                raise ValueError("atomic needs Django; set DJANGO_SETTINGS_MODULE")
            django.check_alias(transaction.kind)
        elif self._origin(transaction) == "sessionmaker":
            self._sessionmaker.check(transaction)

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
        transaction, codec = _read_annotations(work)
        if transaction.library != "psycopg":
            try:
                if on and transaction.library == "asyncpg":
                    raise ValueError("a lock's connection is psycopg's, and can't serve asyncpg")
                (transaction.check if on else partial(self.check, transaction))(is_async=is_async)
            except ValueError as error:
                raise TypeError(f"once() can't run this work: {error}") from None

        async def call(db: Any, _: Link) -> Any:
            called = work(db, *args, **kwargs)
            if is_async and not inspect.isawaitable(called):
                raise TypeError("nothing was committed: an AsyncDatabase needs `async def` work")
            return await maybe_await(called)

        def encode(result: object) -> str:
            try:
                return codec.encode(result)
            except ValueError as error:
                raise Permanent(
                    "nothing was committed: the work's result can't be stored as its return type: "
                    + describe_error(error, result)
                ) from None

        durable = identity.running.get()
        token = identity.running.set(durable and durable.within(key))
        try:
            stored = await self.commit_once(Once([key], transaction, call, encode, is_async, on))
        finally:
            with suppress(ValueError):  # the garbage collector closed us, in some other context
                identity.running.reset(token)
        return codec.decode(stored)

    async def commit_once(self, once: Once) -> str:
        """The result as JSON: the work's, or the one that is stored for one of its keys."""
        for key in once.keys:
            check_key(key)
        lease = once.lock if isinstance(once.lock, Lease) else None
        lock = once.lock if isinstance(once.lock, TransactionLock) else None
        origin = OURS if lease else self._origin(once.transaction)

        async def run() -> str:
            with self._leases.renewing(lock) if lock else nullcontext():
                return once.encode(await _call(once, borrowed))

        try:
            async with self._borrow(once, origin, lease) as borrowed:
                if lock and origin not in self._same_database:
                    await self._check_same_database(once, borrowed.link, origin)
                result = await self._receipts[origin].commit_once(
                    borrowed, once.keys, run, once.transaction.isolation, lock
                )
        except CommitUnconfirmed:
            # The receipt tells. If it can't be read, or isn't there yet, a retry will find out.
            if (stored := await self._confirm(once, origin, bool(borrowed.on_commit))) is None:
                raise
            if lease:
                lease.session.close_after_commit()  # or its owner would try to commit it again
            result = stored
        for callback in borrowed.on_commit:
            try:
                callback()
            except Exception as error:  # the work has committed, so it must not fail
                events.callback_failed(error)
        return result

    async def receipt(self, keys: Sequence[str], *, is_async: bool) -> str | None:
        """The stored result, if there is one and it can be read now."""
        with suppress(Error):
            async with self.session(is_async=is_async) as session:
                return await self._receipts[OURS].look_up(session, keys)
        return None

    async def _confirm(self, once: Once, origin: str, has_callbacks: bool) -> str | None:
        """Callbacks live only in this attempt, so for them it waits until the server can tell."""
        receipts, deadline = self._receipts[origin], monotonic() + self._table.outage_wait
        while True:
            try:
                async with self._borrow(once, origin, None) as borrowed:
                    if has_callbacks:
                        await receipts.await_rival(borrowed.link, once.keys)
                    return await receipts.look_up(borrowed.link, once.keys)
            except Exception as error:
                can_wait = has_callbacks and monotonic() < deadline and not self._is_closed
                if not (can_wait and is_transient(error)):
                    return None
            await pause(0.2, is_async=once.is_async)

    def _origin(self, transaction: Transaction) -> str:
        """Whose connection the transaction runs on."""
        if transaction.library == "sqlalchemy":
            return "sessionmaker" if self._table.sessionmaker and not self._has_own_url else OURS
        if transaction.library == "django":
            return f"Django's database {transaction.kind!r}"
        return "asyncpg" if transaction.library == "asyncpg" else OURS

    def _borrow(
        self, once: Once, origin: str, lease: Lease | None
    ) -> AbstractAsyncContextManager[Borrowed, None]:
        """Each adapter is imported here, when the application has imported its library."""
        timeout = self._table.pool_timeout
        if origin == OURS:
            return self._borrow_ours(once, lease)
        if origin == "sessionmaker":
            return sqlalchemy.on_their_engine(self._sessionmaker, once.transaction)
        if origin == "asyncpg":
            if self._asyncpg is None or self._asyncpg.loop is not asyncio.get_running_loop():
                self._asyncpg = AsyncpgPool(self._server, self._size)
            return self._asyncpg.borrow(timeout)
        return django.borrow(once.transaction.kind, timeout)

    @async_context_manager
    async def _borrow_ours(self, once: Once, lease: Lease | None) -> AsyncGenerator[Borrowed]:
        takes_lock = isinstance(once.lock, TransactionLock)
        async with (
            _on_its_connection(lease)
            if lease
            else self.session(is_async=once.is_async, for_lock=takes_lock)
        ) as session:
            if once.transaction.library == "psycopg":
                yield psycopg.on_our_connection(session)
            else:
                yield sqlalchemy.on_our_connection(session, once.transaction)

    @cached_property
    def _sessionmaker(self) -> Source:
        try:
            return Source(load(self._table.sessionmaker))
        except ValueError as error:
            raise settings.current().refuse(("postgres", "sessionmaker"), str(error)) from None

    async def _check_same_database(self, once: Once, link: Link, origin: str) -> None:
        theirs = await link.fetch_alone(DATABASE)
        async with self.session(is_async=once.is_async) as session:
            ours = await session.fetch_alone(DATABASE)
        if theirs != ours and await link.fetch_alone(DATABASE):  # which raises after a restart
            raise SetupError(
                f"exclusive needs {origin} to reach the database of [postgres] url, where the locks are"
            )
        self._same_database.add(origin)


_annotations: WeakKeyDictionary[Any, tuple[Transaction, Codec]] = WeakKeyDictionary()


def _read_annotations(work: Callable[..., Any]) -> tuple[Transaction, Codec]:
    """What the work's first parameter asks for, and how its result is stored."""
    if inspect.isfunction(work) and work in _annotations:
        return _annotations[work]
    signature, transaction = signature_of(work), Transaction()
    for first in list(signature.parameters.values())[:1]:
        with suppress(ValueError):  # such as a protocol of the application's own
            transaction = adapters.for_parameter(first, work)
    try:
        found = transaction, result_codec(work, signature)
    except NameError as error:
        reason = str(error).partition("\n")[0]
        raise SetupError(
            f"once() needs the type of its work's result at run time: {reason}"
        ) from None
    if inspect.isfunction(work):
        _annotations[work] = found
    return found


async def _call(once: Once, borrowed: Borrowed) -> Any:
    try:
        async with borrowed.lend() as db:
            return await once.work(db, borrowed.link)
    except Exception as error:
        is_about_state = type(error).__module__.startswith(_ORMS) or type(error) is Permanent
        is_orm = once.transaction.library != "psycopg"
        if is_orm and is_about_state and borrowed.link.is_lost and not is_transient(error):
            raise OperationalError("nothing was committed: the connection was lost") from error
        raise


@async_context_manager
async def _on_its_connection(lease: Lease) -> AsyncGenerator[PooledConnection]:
    with lease.one_transaction():
        if lease.session.in_transaction:
            raise ProgrammingError("once() needs a transaction of its own; commit the open one")
        try:
            yield lease.session
        finally:
            await lease.session.roll_back_or_cut()
