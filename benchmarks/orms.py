"""A commit-once transaction through each client, beside the same one with no receipt, and DBOS's."""

import asyncio
import os

import asyncpg
import psycopg
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from benchmarks.contenders import TABLE, dbos_queue
from benchmarks.rates import each, each_async, keys, race
from resilience import AsyncDatabase, Database, configure
from resilience.testing import LocalStack

ROW = {"n": 1, "note": ""}
factory = None


class Model(DeclarativeBase): ...


class Payment(Model):
    __tablename__ = "payments"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


def add(session: Session) -> None:
    session.add(Payment(cents=5))


async def add_async(session: AsyncSession) -> None:
    session.add(Payment(cents=5))


def insert(session: Session) -> None:
    session.execute(text("INSERT INTO rows (n, note) VALUES (:n, :note)"), ROW)


async def insert_async(session: AsyncSession) -> None:
    await session.execute(text("INSERT INTO rows (n, note) VALUES (:n, :note)"), ROW)


async def insert_asyncpg(connection: asyncpg.Connection) -> None:
    await connection.execute("INSERT INTO rows (n, note) VALUES ($1, $2)", 1, "")


def through_sqlalchemy(runner, url, dbos, driver, *, is_async, own_engine, as_object):
    global factory
    engine_url = url.replace("postgresql:", f"postgresql+{driver}:")
    configure(postgres={"sessionmaker": f"{__name__}:factory"} if own_engine else {})
    work = [[insert, add], [insert_async, add_async]][is_async][as_object]
    if is_async:
        factory, db = async_sessionmaker(create_async_engine(engine_url)), AsyncDatabase()

        async def bare():
            async with factory.begin() as session:
                await work(session)

        runs = {
            "resilience": each_async(runner, lambda: db.once(next(keys), work)),
            "no receipt": each_async(runner, bare),
        }
        if not as_object:  # DBOS's transaction sends that same statement
            runs["DBOS"] = lambda calls: runner.run(dbos(calls))
    else:
        factory, db = sessionmaker(create_engine(engine_url)), Database()

        def bare():
            with factory.begin() as session:
                work(session)

        runs = {"resilience": each(lambda: db.once(next(keys), work)), "no receipt": each(bare)}
    where = f"the application's engine on {driver}" if own_engine else "our pool"
    what = "an object" if as_object else "a statement"
    race(f"SQLAlchemy, {'async' if is_async else 'sync'}, {where}, {what}", runs)


def through_asyncpg(runner, url):
    async def connect():
        return await asyncpg.create_pool(url, min_size=1)

    async def bare():
        async with pool.acquire() as connection, connection.transaction():
            await insert_asyncpg(connection)

    pool, db = runner.run(connect()), AsyncDatabase()
    runs = {
        "resilience": each_async(runner, lambda: db.once(next(keys), insert_asyncpg)),
        "no receipt": each_async(runner, bare),
    }
    race("asyncpg", runs)


with LocalStack() as stack, asyncio.Runner() as runner:
    url = os.environ["RESILIENCE_POSTGRES__URL"] = stack.postgres.url
    with psycopg.connect(url) as connection:
        connection.execute(TABLE)
        connection.execute("CREATE TABLE payments (id serial PRIMARY KEY, cents int)")
    dbos = runner.run(dbos_queue.launch())
    for driver, is_async, own_engine in [
        ("psycopg", True, False),
        ("psycopg", True, True),
        ("asyncpg", True, True),
        ("psycopg", False, False),
        ("psycopg", False, True),
        ("psycopg2", False, True),
    ]:
        for as_object in (False, True):
            options = {"is_async": is_async, "own_engine": own_engine, "as_object": as_object}
            through_sqlalchemy(runner, url, dbos, driver, **options)
    through_asyncpg(runner, url)
    dbos_queue.DBOS.destroy()
