"""SQLAlchemy's sessions and connections, on our pool or on the application's own engine.

Either way, SQLAlchemy is given a stand-in for its pool's connection, on which a commit or a rollback
only moves a savepoint. So it behaves as it always does, and its events fire.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, exc
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from resilience._internal.contexts import async_context_manager
from resilience._internal.nesting import Statements
from resilience._internal.sync_bridge import maybe_await, pause, run_blocking
from resilience.errors import SetupError
from resilience.postgres.adapters import Transaction, psycopg
from resilience.postgres.adapters.drivers import AsyncpgLink, DriverLink, Psycopg2Link, link_to
from resilience.postgres.connecting import says_full
from resilience.postgres.lending import ConnectionReturned, PooledConnection, still_in_use
from resilience.postgres.link import SAVEPOINT, Borrowed, Link
from resilience.postgres.pool import PoolTimeout


class _StandIn:
    """What a SQLAlchemy `Connection` takes for the connection that its pool gave it."""

    def __init__(self, pooled: Any, link: Link, *, is_async: bool) -> None:
        self._pooled, self._link, self._is_async = pooled, link, is_async
        self.phase = "before"  # then "lent", "flushed" and "over"
        self.running = 0
        self.statements = Statements(lambda: self.phase == "lent")
        self._committed = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    def check(self) -> None:
        if self.phase in ("flushed", "over"):
            raise ConnectionReturned

    def cursor(self, *name: str, **options: Any) -> "_Cursor":
        self.check()
        cursor = self._pooled.cursor(*name, **options)
        if name and isinstance(self._link, Psycopg2Link):  # which thinks that it has no transaction
            cursor.withhold = True
        return _Cursor(cursor, self)

    def commit(self) -> None:
        self._committed = self.statements.count
        self._run(f"RELEASE {SAVEPOINT}; SAVEPOINT {SAVEPOINT}", self._pooled.commit)

    def rollback(self) -> None:
        self.statements.count = self._committed
        self._run(f"ROLLBACK TO {SAVEPOINT}", self._pooled.rollback)

    def close(self, **_: object) -> None:
        """The connection is ours to give back."""

    _close_special = close

    def invalidate(self, *_: object, **__: object) -> None:
        if self.phase != "over":
            self._link.cut()

    def _run(self, sql: str, before_the_loan: Callable[[], None]) -> None:
        if self.phase == "before":
            before_the_loan()
        elif self.phase == "lent":
            (await_only if self._is_async else run_blocking)(self._link.run(sql))


class _Cursor:
    """A driver's cursor, which tells its stand-in while it runs a statement."""

    def __init__(self, cursor: Any, owner: _StandIn) -> None:
        vars(self).update(_cursor=cursor, _owner=owner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._cursor

    def __enter__(self) -> "_Cursor":
        return self

    def __exit__(self, *_: object) -> None:
        self._cursor.close()

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._cursor.execute, args, kwargs)

    def executemany(self, *args: Any, **kwargs: Any) -> Any:
        return self._watch(self._cursor.executemany, args, kwargs)

    def _watch(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        owner = self._owner
        owner.running += 1  # first, so that either we see the loan end or its end sees us
        try:
            owner.check()
            owner.statements.note(*args[:1])
            return method(*args, **kwargs)
        finally:
            owner.running -= 1


@event.listens_for(Session, "transient_to_pending")
def _count_addition(session: Session, _: object) -> None:
    """An object that was added will be inserted, though no statement has been sent yet."""
    if statements := vars(session).get("_resilience_statements"):
        statements.note()


class Source:
    """An engine, and how the application makes sessions on it."""

    def __init__(self, thing: Any) -> None:
        """`thing` is a sessionmaker, a scoped session or an engine. Raises `ValueError` if not."""
        factory = getattr(thing, "session_factory", thing)
        self._factory = factory if hasattr(factory, "kw") and hasattr(factory, "class_") else None
        self._bind = factory.kw.get("bind") if self._factory else thing
        self.engine: Engine = getattr(self._bind, "sync_engine", self._bind)
        if not (isinstance(self.engine, Engine) and self.engine.name == "postgresql"):
            raise ValueError(
                "should name a PostgreSQL engine, or a sessionmaker that is bound to one"
            )
        self.is_async = self.engine is not self._bind

    def check(self, transaction: Transaction) -> None:
        """Raise `ValueError` unless this can make what the work asks for."""
        kind, made = transaction.kind, self._factory and self._factory.class_
        if transaction.is_async != self.is_async:
            what = "an async" if self.is_async else "a sync"
            raise ValueError(
                f"[postgres] sessionmaker has {what} engine, which makes no {kind.__name__}"
            )
        if made and _is_session(kind) and not issubclass(made, kind):
            raise ValueError(
                f"[postgres] sessionmaker makes no {kind.__module__}.{kind.__name__}; give it class_"
            )

    def make(self, kind: Any, connection: Connection) -> Any:
        bind: Any = connection
        if self.is_async:
            from sqlalchemy.ext.asyncio import AsyncConnection

            bind = AsyncConnection(self._bind, connection)
        if not _is_session(kind):
            return bind
        if self._factory:
            return self._factory(bind=bind)
        # An async session could not load what a commit had expired.
        return kind(bind=bind, expire_on_commit=not self.is_async)

    async def call(self, function: Callable[[], Any]) -> Any:
        """Call into SQLAlchemy's core, where an async engine waits by switching greenlets."""
        return await greenlet_spawn(function) if self.is_async else function()


def _is_session(kind: type) -> bool:
    return hasattr(kind, "add_all")


@async_context_manager
async def _lend(
    source: Source, kind: Any, connection: Connection, stand_in: _StandIn
) -> AsyncGenerator[Any]:
    stand_in.phase, db = "lent", source.make(kind, connection)
    session: Any = getattr(db, "sync_session", db) if _is_session(kind) else None
    if session:
        vars(session)["_resilience_statements"] = stand_in.statements
        if session.binds or type(session).get_bind is not Session.get_bind:
            session.get_bind = partial(_bind_for, session.get_bind, connection)

    def flush() -> None:
        """The ORM's last commit, with its events. The real one follows, so this sends nothing."""
        stand_in.commit = lambda: None  # type: ignore[method-assign]
        if session and session.in_transaction():
            session.expire_on_commit = False  # the result may be read from its objects
            session.commit()
        connection.commit()

    try:
        yield db
        if not stand_in.running:
            await source.call(flush)
        stand_in.phase = "flushed"
        if stand_in.running:
            raise still_in_use()
    finally:
        stand_in.phase = "over"
        for each in filter(None, (session, connection)):
            with suppress(
                exc.SQLAlchemyError
            ):  # a task that was left behind is in the middle of it
                each.close()


def _bind_for(get_bind: Callable[..., Any], ours: Connection, *args: Any, **kwargs: Any) -> Any:
    """A session that chooses among engines must not get a second connection from ours."""
    bind = get_bind(*args, **kwargs)
    return ours if isinstance(bind, Engine) and bind.pool is ours.engine.pool else bind


def _connection_on(source: Source, stand_in: Any) -> Connection:
    """One that never reconnects, since that would be outside our transaction."""
    return Connection(source.engine, stand_in, _allow_revalidate=False)


_lent: ContextVar[Any] = ContextVar("lent")


@cache
def _our_source(is_async: bool) -> Source:
    """An engine with no pool, whose every connection is the one that we are lending."""

    def lent() -> Any:
        if (connection := _lent.get(None)) is None:
            raise SetupError("the engine of `db` opens no other connection; use `db` itself")
        return connection

    url, options = "postgresql+psycopg://", {"poolclass": NullPool, "use_native_hstore": False}
    if not is_async:
        return Source(create_engine(url, creator=lent, pool_reset_on_return=None, **options))
    from sqlalchemy.ext.asyncio import create_async_engine

    creator: Callable[[], Awaitable[Any]] = lambda: maybe_await(lent())  # noqa: E731
    return Source(
        create_async_engine(url, async_creator=creator, pool_reset_on_return=None, **options)
    )


def on_our_connection(session: PooledConnection, transaction: Transaction) -> Borrowed:
    return Borrowed(session, partial(_lend_ours, session, transaction.kind), needs_savepoint=True)


@async_context_manager
async def _lend_ours(session: PooledConnection, kind: Any) -> AsyncGenerator[Any]:
    source = _our_source(session.is_async)
    nothing = (lambda: maybe_await(None)) if session.is_async else (lambda: None)
    async with psycopg.lend(session, counts=False) as lent:
        vars(lent).update(rollback=nothing, close=nothing)  # an engine rolls back its first look
        token = _lent.set(lent)
        try:
            pooled = await source.call(source.engine.raw_connection)
        finally:
            _lent.reset(token)
        vars(lent).update(rollback=psycopg.refuse_to_end)
        stand_in = _StandIn(pooled, session, is_async=session.is_async)
        try:
            async with _lend(source, kind, _connection_on(source, stand_in), stand_in) as db:
                yield db
        finally:
            await source.call(pooled.close)


@async_context_manager
async def on_their_engine(source: Source, transaction: Transaction) -> AsyncGenerator[Borrowed]:
    pooled, link = await source.call(partial(_check_out, source.engine))
    stand_in, is_reusable = _StandIn(pooled, link, is_async=source.is_async), False
    try:
        connection, link, restore = await source.call(partial(_take_over, source, stand_in))
        await link.learn_baseline()
        lend = partial(_lend, source, transaction.kind, connection, stand_in)
        yield Borrowed(link, lend, needs_savepoint=True)
        with suppress(Exception):  # the work has committed, whatever becomes of the connection
            await source.call(restore)
            is_reusable = True
    finally:
        stand_in.phase = "over"
        if not is_reusable:  # a task or a thread may be waiting to use it
            link.cut()
            for _ in range(100):
                if stand_in.running:
                    await pause(0.01, is_async=source.is_async)
            await source.call(pooled.invalidate)


def _check_out(engine: Engine) -> tuple[Any, DriverLink]:
    """A connection that the server has not closed, as it has all of them after a restart."""
    while True:
        try:
            pooled = engine.raw_connection()
        except Exception as error:
            if isinstance(error, exc.TimeoutError) or says_full(error):
                raise PoolTimeout("the engine had no room for another connection") from error
            raise
        if not (link := link_to(pooled.driver_connection)).is_lost:
            return pooled, link
        link.cut()
        pooled.invalidate()


def _take_over(source: Source, stand_in: _StandIn) -> tuple[Connection, DriverLink, Any]:
    """Stop the driver from beginning transactions. The function that comes last undoes that."""
    connection = _connection_on(source, stand_in)  # its events may set options, or run statements
    connection.rollback()
    pooled = stand_in._pooled
    dbapi, link = pooled.dbapi_connection, link_to(pooled.driver_connection)
    stand_in._link, before = link, None
    if isinstance(link, AsyncpgLink):
        before, dbapi.autocommit = dbapi.isolation_level, True
        link.isolation = (before and before != "autocommit" and before.replace("_", " ")) or None
    elif isinstance(link, Psycopg2Link):
        before, dbapi.autocommit = dbapi.autocommit, True

    def restore() -> None:
        if isinstance(link, AsyncpgLink):
            dbapi.isolation_level = before
        elif isinstance(link, Psycopg2Link):
            dbapi.autocommit = before
        # The reset has undone what these set up, of which the baseline has only the usual settings.
        listeners = [f for f in source.engine.pool.dispatch.connect if not _is_sqlalchemys(f)]
        for listener in listeners:
            listener(dbapi, pooled._connection_record)
        if listeners:
            dbapi.commit()
        pooled.close()

    return connection, link, restore


def _is_sqlalchemys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")
