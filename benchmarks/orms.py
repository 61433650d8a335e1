"""A commit-once transaction through each client, beside the same one with no receipt, and DBOS's."""

import asyncio
import os

import asyncpg
import psycopg
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from benchmarks.contenders import TABLE, dbos_queue
from benchmarks.rates import each, each_async, keys, race
from resilience import AsyncDatabase, Database, configure
from resilience.testing import LocalStack

ROW = {"n": 1, "note": ""}
factory = None


def insert(session: Session) -> None:
    session.execute(text("INSERT INTO rows (n, note) VALUES (:n, :note)"), ROW)


async def insert_async(session: AsyncSession) -> None:
    await session.execute(text("INSERT INTO rows (n, note) VALUES (:n, :note)"), ROW)


async def insert_asyncpg(connection: asyncpg.Connection) -> None:
    await connection.execute("INSERT INTO rows (n, note) VALUES ($1, $2)", 1, "")


def through_sqlalchemy(runner, url, dbos, driver, *, is_async, own_engine):
    global factory
    engine_url = url.replace("postgresql:", f"postgresql+{driver}:")
    configure(postgres={"sessionmaker": f"{__name__}:factory"} if own_engine else {})
    if is_async:
        factory, db = async_sessionmaker(create_async_engine(engine_url)), AsyncDatabase()

        async def bare():
            async with factory.begin() as session:
                await insert_async(session)

        runs = {
            "resilience": each_async(runner, lambda: db.once(next(keys), insert_async)),
            "no receipt": each_async(runner, bare),
            "DBOS": lambda calls: runner.run(dbos(calls)),
        }
    else:
        factory, db = sessionmaker(create_engine(engine_url)), Database()

        def bare():
            with factory.begin() as session:
                insert(session)

        runs = {"resilience": each(lambda: db.once(next(keys), insert)), "no receipt": each(bare)}
    where = f"the application's engine on {driver}" if own_engine else "our pool"
    race(f"SQLAlchemy, {'async' if is_async else 'sync'}, {where}", runs)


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
    dbos = runner.run(dbos_queue.launch())
    for driver, is_async, own_engine in [
        ("psycopg", True, False),
        ("psycopg", True, True),
        ("asyncpg", True, True),
        ("psycopg", False, False),
        ("psycopg", False, True),
        ("psycopg2", False, True),
    ]:
        through_sqlalchemy(runner, url, dbos, driver, is_async=is_async, own_engine=own_engine)
    through_asyncpg(runner, url)
    dbos_queue.DBOS.destroy()
