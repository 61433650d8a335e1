"""What is particular to SQLAlchemy. `tests/promises/test_clients.py` has the rest."""

import asyncio

import pytest
import sqlalchemy
import sqlmodel
from sqlalchemy import event, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from resilience import Database, SettingsError, SetupError, configure, job, resilient
from resilience._internal.sync_bridge import maybe_await, run_blocking
from tests.postgres.twins import entered
from tests.promises import clients
from tests.promises.clients import SESSIONS, SQLALCHEMY, through
from tests.promises.hosts import DURABLE

ENGINES = [name for name in SESSIONS if " on " in name]


class Model(DeclarativeBase): ...


class Row(Model):
    __tablename__ = "t"
    n: Mapped[int] = mapped_column(primary_key=True)


class Hero(sqlmodel.SQLModel, table=True):
    id: int | None = sqlmodel.Field(default=None, primary_key=True)


@through(SQLALCHEMY, hosts=1)
@pytest.mark.parametrize("fails", [False, True])
async def test_commits_and_rollbacks_are_savepoints(orm, host, rows, fails):
    async def body(_, db):
        async with entered(db.begin(), host.is_async):
            await orm.insert(db, 1)
        await orm.insert(db, -1)
        await maybe_await(db.rollback())
        await orm.insert(db, 2)
        await maybe_await(db.commit())
        with pytest.raises(sqlalchemy.exc.DBAPIError):
            await orm.value(db, "SELECT 1 / 0")
        await maybe_await(db.rollback())
        await orm.insert(db, 3)
        assert rows() == []
        if fails:
            raise KeyError

    outcome = await orm.run(body)
    assert (outcome and outcome.type, rows()) == (("KeyError", []) if fails else (None, [1, 2, 3]))


@through(SESSIONS, hosts=1)
async def test_pending_objects_are_flushed_before_the_result_is_read(orm, sql):
    sql("CREATE TABLE hero (id serial)")

    async def body(_, db):
        db.add(hero := Hero())
        return hero

    outcome = await orm.run(body, returns=Hero)
    assert (dict(outcome), sql("TABLE hero")) == ({"id": 1}, [(1,)])


@through(SESSIONS, hosts=1)
async def test_closing_the_session_keeps_what_it_committed_and_drops_the_rest(orm, host, rows):
    async def body(_, db):
        async with entered(db, host.is_async):
            db.add(Row(n=1))
            await maybe_await(db.commit())
            db.add(Row(n=-1))
            await maybe_await(db.flush())

    assert (await orm.run(body), rows()) == (None, [1])


@through(["session"])
async def test_a_retried_helper_does_not_add_an_object_twice(orm, host, sql):
    sql("CREATE TABLE hero (id serial)")
    errors = [ConnectionError()]

    async def record(db):
        db.add(Hero())
        if errors:
            raise errors.pop()

    async def body(_, db):
        helper = record if host.is_async else lambda db: run_blocking(record(db))
        await maybe_await(resilient(helper)(db))

    assert (await orm.run(body), len(sql("TABLE hero"))) == (None, 1)


@through(SESSIONS, hosts=1)
async def test_rows_can_be_streamed(orm, host, sql, rows):
    sql("INSERT INTO t SELECT generate_series(1, 100)")

    async def body(_, db):
        query = select(Row.n).execution_options(yield_per=7)
        if host.is_async:
            return sum([n async for n in await db.stream_scalars(query)])
        return sum(db.scalars(query))

    assert await orm.run(body) == 5050


@through(ENGINES, on=DURABLE, hosts=1)
async def test_the_applications_events_and_options_hold_for_us_and_afterwards(orm, host, url):
    await orm.use(url, isolation_level="REPEATABLE READ", pool_size=1, max_overflow=0)
    show = """SELECT concat_ws(' ', current_setting('transaction_isolation'),
        current_setting('search_path'), current_setting('app.region'),
        current_setting('app.user', true))"""

    @event.listens_for(getattr(orm.engine, "sync_engine", orm.engine), "connect")
    def set_up(connection, _):
        for statement in ("SET search_path = shop", "SET app.region = 'eu'"):
            connection.cursor().execute(statement)
        connection.commit()

    class Tagged(Session): ...

    @event.listens_for(Tagged, "after_begin")
    def tag(session, transaction, connection):
        connection.execute(text("SET LOCAL \"app.user\" = 'ada'"))

    if host.is_async:
        clients.factory.configure(sync_session_class=Tagged)
    else:
        clients.factory.class_ = Tagged

    async def body(_, db):
        found = await orm.value(db, show)
        await orm.value(db, "SET app.region = 'us'")
        return found

    assert await orm.run(body, 1) == await (await host.start(2)) == "repeatable read shop eu ada"
    async with entered(clients.factory(), host.is_async) as session:
        assert await orm.value(session, show) == "repeatable read shop eu ada"


@through(ENGINES, on=["job"])
@pytest.mark.parametrize(
    ("level", "shown"), [("SERIALIZABLE", "serializable"), ("AUTOCOMMIT", "read committed")]
)
async def test_an_engines_execution_options_set_the_level(orm, rows, level, shown):
    async def body(_, db):
        await orm.insert(db)
        raise KeyError(await orm.value(db, "SELECT current_setting('transaction_isolation')"))

    clients.factory.configure(bind=orm.engine.execution_options(isolation_level=level))
    assert ((await orm.run(body)).message, rows()) == (repr(shown), [])


@through(["session on psycopg2", "session on asyncpg"], on=["job"])
async def test_the_engine_has_transactions_of_its_own_afterwards(orm, host, url, rows):
    await orm.use(url, pool_size=1, max_overflow=0)
    await orm.run(lambda _, db: orm.insert(db))
    async with entered(clients.factory(), host.is_async) as session:
        await orm.insert(session, -1)
    assert rows() == [1]


@through(["session on psycopg2"], on=["job"])
async def test_a_session_that_chooses_its_own_engine_stays_in_the_transaction(orm, rows):
    class Routing(Session):
        def get_bind(self, *_, **__):
            return orm.engine

    async def body(_, db):
        db.add(Row(n=1))
        db.commit()
        raise KeyError

    clients.factory = sessionmaker(orm.engine, class_=Routing)
    assert ((await orm.run(body)).type, rows()) == ("KeyError", [])


def test_work_under_a_lock_runs_on_its_connection(url, rows):
    def add(db: Session) -> int:
        db.add(Row(n=1))
        return db.scalar(text("SELECT pg_backend_pid()"))

    with Database(url) as database, database.lock("key") as lock:
        assert lock.once("k", add) == lock.once("k", add) == lock.connection.info.backend_pid
    assert rows() == [1]


def sync_job(db: AsyncSession): ...
async def async_job(db: Session): ...
def unknown_job(db: dict): ...
def unresolved_job(db: Missing): ...  # noqa: F821
def quoted_job(db: "Missing"): ...  # noqa: F821, UP037
def generic_job(db: Missing[int]): ...  # noqa: F821
def sqlmodel_job(db: sqlmodel.Session): ...
async def awaiting_job(db: AsyncSession): ...


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (sync_job, "AsyncSession needs `async def`"),
        (async_job, "Session needs a plain `def`"),
        (unknown_job, "db should be annotated with psycopg's"),
        (unresolved_job, "Missing, can't be resolved"),
        (quoted_job, "Missing, can't be resolved"),
        (generic_job, r"Missing\[int\], can't be resolved"),
        (sqlmodel_job, "makes no sqlmodel"),
        (awaiting_job, "has a sync engine"),
    ],
)
async def test_a_db_that_cannot_be_given_stops_the_worker(working, url, function, message):
    clients.factory = sessionmaker(sqlalchemy.create_engine("postgresql+psycopg://"))
    configure(postgres={"url": url, "sessionmaker": "tests.promises.clients:factory"})
    with pytest.raises(SetupError, match=f"{function.__name__}: .*{message}"):
        working(job(function))


@pytest.mark.parametrize("name", ["os:sep", "nowhere:Sessions"])
async def test_a_wrong_sessionmaker_is_named(working, url, name):
    configure(postgres={"url": url, "sessionmaker": name})
    with pytest.raises(SettingsError, match=r"\[postgres\] sessionmaker (should name|names)"):
        working(job(sqlmodel_job))


@pytest.mark.parametrize("goes_on", [False, True])
@pytest.mark.parametrize("host", ["async job"], indirect=True)
@pytest.mark.parametrize(
    "orm", ["session", "session on psycopg", "session on asyncpg"], indirect=True
)
async def test_work_can_give_up_on_a_statement_and_go_on(orm, rows, goes_on):
    async def body(_, db):
        await orm.insert(db, 1)
        await db.commit()
        await orm.insert(db, -1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(orm.value(db, "SELECT pg_sleep(60)"), 0.1)
        await db.rollback()
        if goes_on:
            await orm.insert(db, 2)

    assert (await orm.run(body, max_retries=0), rows()) == (None, [1, 2][: 1 + goes_on])


@through(["session"], on=["job"])
async def test_work_can_commit_its_sessions_connection(orm, rows):
    async def body(_, db):
        await orm.insert(db)
        await maybe_await((await maybe_await(db.connection())).commit())

    assert (await orm.run(body), rows()) == (None, [1])
