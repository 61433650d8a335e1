"""SQLAlchemy's sessions and connections, on our pool or on the application's own engine.

Either way, SQLAlchemy is given a stand-in for its pool's connection, on which a commit or a rollback
only moves a savepoint. So it behaves as it always does, and its events fire.
"""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from time import monotonic
from typing import Any, NoReturn

from sqlalchemy import Connection, Engine, NullPool, create_engine, event, exc
from sqlalchemy.dialects.postgresql.psycopg import AsyncAdapt_psycopg_connection
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only, greenlet_spawn

from resilience._internal.contexts import async_context_manager
from resilience._internal.nesting import Statements
from resilience._internal.sync_bridge import pause, run_blocking
from resilience.errors import SetupError
from resilience.postgres.adapters import Transaction, psycopg
from resilience.postgres.adapters.drivers import (
    AsyncpgLink,
    DriverLink,
    Psycopg2Link,
    PsycopgLink,
    link_to,
)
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
        self._committed, self._is_invalid = 0, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    def check(self) -> None:
        if self.phase in ("flushed", "over"):
            raise ConnectionReturned

    def cursor(self, *name: str, **options: Any) -> _Cursor:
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
        """As when the work cancels a statement. Its own transaction is lost, but ours need not be."""
        self._is_invalid = True

    def recover(self) -> None:
        if self._is_invalid:
            self._is_invalid = False
            self.rollback()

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

    def __enter__(self) -> _Cursor:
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
        self.knows_server = False
        """For an engine of ours, which has no first connection of its own to learn from."""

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
        stand_in.recover()
        stand_in.commit = lambda: None  # type: ignore[method-assign]
        if session and session.in_transaction():
            session.expire_on_commit = False  # the result may be read from its objects
            try:
                session.commit()
            except exc.InvalidRequestError as error:
                if str(error) != "This transaction is inactive":  # its connection has committed
                    raise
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


class _Connection(Connection):
    """One that never opens another connection, since that would be outside our transaction."""

    def __init__(self, engine: Engine, stand_in: Any) -> None:
        super().__init__(engine, stand_in)
        self._stand_in = stand_in

    def _revalidate_connection(self) -> Any:
        if not self.invalidated or self.get_transaction() is not None:
            return super()._revalidate_connection()  # which raises
        self._stand_in.check()
        self._stand_in.recover()
        self._dbapi_connection = self._stand_in
        return self._stand_in


class _OurConnection:
    """A connection that we are lending, in place of one from an engine's pool."""

    is_valid = True

    def __init__(self, source: Source, lent: Any) -> None:
        self.driver_connection = self.dbapi_connection = lent
        self.info: dict[Any, Any] = {}
        if source.is_async:
            dbapi = source.engine.dialect.loaded_dbapi
            self.dbapi_connection = AsyncAdapt_psycopg_connection(dbapi, lent)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dbapi_connection, name)

    def commit(self) -> None:
        """The engine ends its first look at the server, which is inside our transaction."""

    rollback = commit


def _refuse_to_connect() -> NoReturn:
    raise SetupError("the engine of `db` opens no other connection; use `db` itself")


@cache
def _our_source(is_async: bool) -> Source:
    create: Any = create_engine
    if is_async:
        from sqlalchemy.ext.asyncio import create_async_engine as create
    pool = NullPool(_refuse_to_connect)
    return Source(create("postgresql+psycopg://", pool=pool, use_native_hstore=False))


def on_our_connection(session: PooledConnection, transaction: Transaction) -> Borrowed:
    return Borrowed(session, partial(_lend_ours, session, transaction.kind), needs_savepoint=True)


@async_context_manager
async def _lend_ours(session: PooledConnection, kind: Any) -> AsyncGenerator[Any]:
    source = _our_source(session.is_async)
    async with psycopg.lend(session, counts=False) as lent:
        stand_in = _StandIn(_OurConnection(source, lent), session, is_async=session.is_async)
        if not source.knows_server:
            look = _Connection(source.engine, stand_in)
            await source.call(partial(source.engine.dialect.initialize, look))
            source.knows_server = True
        async with _lend(source, kind, _Connection(source.engine, stand_in), stand_in) as db:
            yield db


@async_context_manager
async def on_their_engine(source: Source, transaction: Transaction) -> AsyncGenerator[Borrowed]:
    taken: _CheckOut = await source.call(partial(_CheckOut, source))
    stand_in, is_reusable = taken.stand_in, False
    try:
        await taken.link.learn_baseline()
        lend = partial(_lend, source, transaction.kind, taken.connection, stand_in)
        yield Borrowed(taken.link, lend, needs_savepoint=True)
        with suppress(Exception):  # the work has committed, whatever becomes of the connection
            await source.call(taken.give_back)
            is_reusable = True
    finally:
        stand_in.phase = "over"
        if not is_reusable:  # a task or a thread may be waiting to use it
            taken.link.cut()
            deadline = monotonic() + 1
            while stand_in.running and monotonic() < deadline:
                await pause(0.01, is_async=source.is_async)
            await source.call(taken.pooled.invalidate)


class _CheckOut:
    """A connection from an application's pool, whose driver begins no transaction for now."""

    def __init__(self, source: Source) -> None:
        self._pool = source.engine.pool
        self.pooled, self.link = _live_connection(source.engine)
        self.stand_in = _StandIn(self.pooled, self.link, is_async=source.is_async)
        self._dbapi = dbapi = self.pooled.dbapi_connection
        try:
            self.connection = _Connection(source.engine, self.stand_in)
            self.connection.rollback()  # its events may have run statements, or set the level
            # psycopg 3 sees for itself that a transaction is open.
            mode = "isolation_level" if isinstance(self.link, AsyncpgLink) else "autocommit"
            self._before = mode, getattr(dbapi, mode)
            if mode == "isolation_level" and dbapi.isolation_level not in (None, "autocommit"):
                self.link.wrappers_isolation = dbapi.isolation_level.replace("_", " ")
            if not isinstance(self.link, PsycopgLink):
                dbapi.autocommit = True
        except BaseException:
            self.pooled.invalidate()
            raise

    def give_back(self) -> None:
        if not isinstance(self.link, PsycopgLink):
            setattr(self._dbapi, *self._before)
        # The reset has undone what these set up, of which the baseline has only the usual settings.
        listeners = [each for each in self._pool.dispatch.connect if not _is_sqlalchemys(each)]
        for listener in listeners:
            listener(self._dbapi, self.pooled._connection_record)
        if listeners:
            self._dbapi.commit()
        self.pooled.close()


def _live_connection(engine: Engine) -> tuple[Any, DriverLink]:
    """One that the server has not closed, as it has all of them after a restart."""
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


def _is_sqlalchemys(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("sqlalchemy.")
