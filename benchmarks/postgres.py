"""`once` and `advisory_lock`, beside the same SQL by hand and DBOS's transaction."""

import asyncio
import os

import psycopg

from benchmarks.contenders import INSERT, TABLE, dbos_queue
from benchmarks.rates import CALLS, each, each_async, keys, race
from resilience import AsyncDatabase, Database, advisory_lock
from resilience.testing import LocalStack


def insert(connection) -> None:
    connection.execute(INSERT, [1, ""])


async def insert_async(connection) -> None:
    await connection.execute(INSERT, [1, ""])


def transactions(runner, url, plain, plain_async):
    async def by_hand():
        await insert_async(plain_async)
        await plain_async.commit()

    many, db, adb = runner.run(dbos_queue.launch()), Database(url), AsyncDatabase(url)
    runs = {
        "resilience": each_async(runner, lambda: adb.once(next(keys), insert_async)),
        "no receipt": each_async(runner, by_hand),
        "DBOS": lambda calls: runner.run(many(calls)),
    }
    race("Commit-once transactions, async", runs)
    runs = {
        "resilience": each(lambda: db.once(next(keys), insert)),
        "no receipt": each(lambda: (insert(plain), plain.commit())),
    }
    race("Commit-once transactions, sync", runs)
    assert plain.execute("SELECT count(*) FROM rows").fetchone() == (5 * (20 + 5 * CALLS),)
    plain.commit()


def locks(runner, plain, plain_async):
    def ours():
        with advisory_lock(plain, 7):
            pass

    def by_hand():
        plain.execute("SELECT pg_advisory_lock(%s)", [7])
        plain.execute("SELECT pg_advisory_unlock(%s)", [7])

    async def ours_async():
        async with advisory_lock(plain_async, 7):
            pass

    async def by_hand_async():
        await plain_async.execute("SELECT pg_advisory_lock(%s)", [7])
        await plain_async.execute("SELECT pg_advisory_unlock(%s)", [7])

    plain.autocommit = True
    runner.run(plain_async.set_autocommit(True))
    race(
        "Locks taken and released, sync", {"resilience": each(ours), "by hand": each(by_hand)}, 2000
    )
    runs = {
        "resilience": each_async(runner, ours_async),
        "by hand": each_async(runner, by_hand_async),
    }
    race("Locks taken and released, async", runs, 2000)


with LocalStack() as stack, asyncio.Runner() as runner:
    url = os.environ["RESILIENCE_POSTGRES__URL"] = stack.postgres.url
    plain, plain_async = psycopg.connect(url), runner.run(psycopg.AsyncConnection.connect(url))
    plain.execute(TABLE)
    plain.commit()
    locks(runner, psycopg.connect(url), runner.run(psycopg.AsyncConnection.connect(url)))
    transactions(runner, url, plain, plain_async)
    dbos_queue.DBOS.destroy()
