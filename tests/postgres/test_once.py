import sys
from contextlib import suppress
from datetime import date
from decimal import Decimal

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from pydantic import BaseModel, SecretStr

from resilience import AsyncDatabase, Database, Permanent, SetupError, configure
from resilience._internal.sync_bridge import maybe_await
from resilience.postgres import schema
from tests.waiting import eventually, until


class Receipt(BaseModel):
    cents: Decimal
    day: date
    note: str


RECEIPT = Receipt(cents=Decimal("9.10"), day=date(2027, 1, 2), note="it's \\ \0 ☃")


@pytest.fixture
def rows(rows):
    return lambda: len(rows())


async def insert(connection, n=1) -> "list[Receipt]":  # noqa: UP037
    await maybe_await(connection.execute("INSERT INTO t VALUES (%s)", [n]))
    return [RECEIPT]


async def test_a_repeat_returns_the_typed_result(database, rows):
    key = "'); DROP TABLE t; --"
    assert await database().once(key, insert, n=1) == [RECEIPT]
    assert await database().once(key, insert, 2) == [RECEIPT]
    assert rows() == 1


async def test_a_lost_commit_reply_writes_one_row(database, proxy, rows):
    db = database(proxy.url)
    await db.once("first", insert)
    proxy.drop_next_commit_reply()
    assert await db.once("second", insert) == [RECEIPT]
    assert (rows(), proxy.dropped_commit_replies) == (2, 1)


async def test_an_unconfirmed_commit_is_settled_by_the_retry(database, proxy, rows):
    db = database(proxy.url)
    await db.once("first", insert)
    proxy.refuse()
    proxy.drop_next_commit_reply()
    with pytest.raises(psycopg.OperationalError, match="not confirmed"):
        await db.once("second", insert)
    proxy.heal()
    assert (await db.once("second", insert), rows()) == ([RECEIPT], 2)


MISDEEDS = {
    "commits": lambda c, kill: c.commit(),
    "rolls back": lambda c, kill: c.rollback(),
    "sends COMMIT": lambda c, kill: c.execute("COMMIT"),
    "sends ROLLBACK": lambda c, kill: c.execute("ROLLBACK"),
    "fails": lambda c, kill: c.execute("SELECT 1 / 0"),
    "closes": lambda c, kill: c.close(),
    "is killed": lambda c, kill: kill(c),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
async def test_success_is_never_reported_without_a_commit(database, rows, kill, misdeed):
    async def work(connection):
        await insert(connection)
        with suppress(psycopg.Error):
            await maybe_await(MISDEEDS[misdeed](connection, kill))

    db = database()
    with pytest.raises((psycopg.Error, Permanent)):
        await db.once("k", work)
    assert rows() == 0
    await db.once("k", insert)
    assert rows() == 1


def test_work_can_use_savepoints(url, rows):
    def work(connection) -> bytes:
        with suppress(psycopg.DataError), connection.transaction():
            connection.execute("SELECT 1 / 0")
        with connection.transaction():
            connection.execute("INSERT INTO t VALUES (1)")
        return b"\xff"

    with Database(url) as db:
        assert (db.once("k", work), db.once("k", work), rows()) == (b"\xff", b"\xff", 1)


@pytest.mark.parametrize(
    ("kind", "result"), [(int, "x"), (object, object()), (SecretStr, SecretStr("s"))]
)
async def test_a_result_that_cannot_be_stored_commits_nothing(database, rows, kind, result):
    async def work(connection) -> kind:
        await insert(connection)
        return result

    with pytest.raises(Permanent, match="nothing was committed"):
        await database().once("k", work)
    assert rows() == 0


RACER = """
    import pathlib, sys, time
    from resilience import Database

    def work(connection, n):
        connection.execute("INSERT INTO t VALUES (%s)", [n])
        time.sleep(float(sys.argv[1]))

    print("ready", flush=True)
    while not pathlib.Path("go").exists():
        time.sleep(0.002)
    with Database() as db:
        for n in range(30):
            db.once(str(n), work, n)
"""


def test_ten_processes_migrate_and_commit_once(served, sql, rows):
    served.write("racer.py", RACER)
    racers = [served.start("racer.py", "0", command=[sys.executable]) for _ in range(10)]
    until(lambda: all(racer.output for racer in racers), 60)
    served.write("go", "")
    assert [racer.wait(60) for racer in racers] == [0] * 10
    assert sql("SELECT count(*), count(DISTINCT n) FROM t") == [(30, 30)]


def test_an_overlapping_attempt_takes_over_from_a_killed_one(served, sql, rows):
    served.write("racer.py", RACER)
    served.write("go", "")
    first = served.start("racer.py", "600", command=[sys.executable])
    until(lambda: sql("SELECT FROM pg_locks WHERE relation = 't'::regclass"))
    second = served.start("racer.py", "0", command=[sys.executable])
    until(lambda: sql("SELECT FROM pg_locks WHERE NOT granted"))
    first.kill()
    assert (second.wait(60), rows()) == (0, 30)


async def test_receipts_are_pruned_after_their_retention(database, rows, sql):
    await database().once("kept", insert)
    configure(postgres={"receipt_retention": "50ms"})
    db = database()

    async def ran_again():
        await db.once("brief", insert)
        return rows() > 2

    await eventually(ran_again)
    assert ("kept",) in sql("SELECT key FROM resilience.receipts")


async def test_a_role_that_may_not_run_ddl(database, url, sql, rows, queue):
    sql(f"""CREATE ROLE "{queue}" LOGIN PASSWORD 'p'; GRANT ALL ON t TO "{queue}" """)
    db = database(make_conninfo(url, user=queue, password="p"))
    with pytest.raises(SetupError, match="resilience migrate"):
        await db.once("k", insert)
    sql(schema.script())
    sql(schema.script())
    sql(f'GRANT USAGE ON SCHEMA resilience TO "{queue}"')
    sql(f'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA resilience TO "{queue}"')
    assert await db.once("k", insert) == [RECEIPT]


async def test_plain_work_on_an_async_database_leaves_no_receipt(url, rows):
    async with AsyncDatabase(url) as db:
        with pytest.raises(TypeError, match="async def"):
            await db.once("k", lambda connection: None)
        await db.once("k", insert)
    assert rows() == 1
