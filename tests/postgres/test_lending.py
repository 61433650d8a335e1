"""A borrower can do all that psycopg can, and leaves nothing behind."""

import asyncio
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.types.string import TextLoader

from resilience import AsyncDatabase, Database, LockLost, Permanent, configure, resilient
from resilience._internal.sync_bridge import maybe_await
from resilience.postgres import lease, schema
from resilience.postgres.lending import ConnectionReturned
from resilience.testing import LocalStack
from tests.conftest import execute
from tests.postgres.twins import value
from tests.waiting import eventually, until


async def insert(connection, n=1):
    await maybe_await(connection.execute("INSERT INTO t VALUES (%s)", [n]))


async def test_a_connection_and_its_cursors_are_useless_after_their_block(database, rows):
    db, kept = database(pool_size=1), []

    async def keep(connection):
        kept.append((connection, connection.cursor()))

    async with db.connection() as connection:
        await keep(connection)
    await db.once("a", keep)
    async with db.lock("k") as lock:
        await keep(lock.connection)
    async with db.lock("k") as second:
        await maybe_await(second.once("b", keep))
        for user in (user for pair in kept for user in pair):
            with pytest.raises(ConnectionReturned):
                await insert(user)
        with pytest.raises(ConnectionReturned):
            await maybe_await(lock.once("c", insert))
        await insert(second.connection, 2)
    assert rows() == [2]


async def test_rows_can_be_fetched_after_the_block(database):
    async with database().connection() as connection:
        cursor = await maybe_await(connection.execute("SELECT 'kept'"))
    assert await maybe_await(cursor.fetchall()) == [("kept",)]


async def test_a_query_that_a_failed_attempt_left_running_does_not_hold_the_retry_up(
    url, rows, sql
):
    strays = []

    async def fails(connection):
        strays.append(asyncio.create_task(connection.execute("SELECT pg_sleep(600)")))
        await eventually(lambda: sql("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        raise KeyError

    async with AsyncDatabase(url) as db:
        with pytest.raises(KeyError):
            await db.once("k", fails)
        await asyncio.wait_for(db.once("k", insert), 20)
    with pytest.raises(psycopg.OperationalError):
        await strays[0]
    assert rows() == [1]


async def test_half_of_a_stray_tasks_savepoint_is_not_committed(url, rows):
    half, strays = asyncio.Event(), []

    async def transfer(connection):
        async with connection.transaction():
            await insert(connection)
            half.set()
            await asyncio.Event().wait()

    async def work(connection):
        strays.append(asyncio.create_task(transfer(connection)))
        await half.wait()

    async with AsyncDatabase(url) as db:
        with pytest.raises(Permanent, match="still using its connection"):
            await db.once("k", work)
    strays[0].cancel()
    await asyncio.gather(*strays, return_exceptions=True)
    assert rows() == []


async def test_a_lock_runs_one_once_at_a_time(url, rows):
    async with AsyncDatabase(url) as db, db.lock("k") as lock:
        calls = (lock.once(key, insert) for key in "ab")
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert ([type(each) for each in outcomes], rows()) == (
        [type(None), psycopg.ProgrammingError],
        [1],
    )


@pytest.mark.parametrize("ending", ["commit", "error", "lock"])
async def test_nothing_that_a_borrower_sets_reaches_the_next(database, url, sql, queue, ending):
    sql(f'CREATE ROLE "{queue}"')
    db = database(make_conninfo(url, options="-c search_path=given"), pool_size=1)
    notified = []
    with suppress(KeyError):
        async with db.lock("k") if ending == "lock" else db.connection() as first:
            connection = first.connection if ending == "lock" else first
            backend = connection.info.backend_pid
            connection.adapters.register_loader("int4", TextLoader)
            statements = f'SET search_path = a; SET ROLE "{queue}"; LISTEN n; COMMIT'
            await maybe_await(connection.execute(statements))
            sql("NOTIFY n")
            if ending == "error":
                raise KeyError
    async with db.connection() as connection:
        connection.add_notify_handler(notified.append)
        state = "SELECT ARRAY[current_setting('search_path'), current_setting('role')]"
        assert await value(connection, state) == ["given", "none"]
        assert await value(connection, "SELECT pg_backend_pid()") == backend
        assert await value(connection, "SHOW tcp_keepalives_idle") == "5"
        assert await value(connection, "SHOW idle_session_timeout") == "0"
    assert notified == []


async def test_a_new_column_fails_no_borrower(database, sql, rows):
    async def read(connection):
        for _ in range(8):  # psycopg prepares it at the sixth
            await maybe_await(connection.execute("SELECT * FROM t"))

    db = database()
    await db.once("before", read)
    sql("ALTER TABLE t ADD COLUMN more int")
    await db.once("after", read)
    assert sql("SELECT count(*) FROM resilience.receipts") == [(2,)]


@pytest.mark.parametrize("switch", ["LOCAL ROLE", "ROLE", "LOCAL SESSION AUTHORIZATION"])
async def test_work_can_take_a_role_with_no_rights_on_our_tables(
    database, sql, rows, queue, switch
):
    sql(f'CREATE ROLE "{queue}"; GRANT INSERT ON t TO "{queue}"')

    async def work(connection):
        await maybe_await(connection.execute(f'SET {switch} "{queue}"'))
        await insert(connection)

    for _ in range(2):
        await database().once("k", work)
    assert rows() == [1]


async def test_a_deferred_trigger_runs_in_the_works_role(database, sql, rows, queue):
    sql(f"""
        CREATE ROLE "{queue}"; CREATE TABLE audit (who text); GRANT INSERT ON t, audit TO "{queue}";
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO audit VALUES (current_user); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()
    """)

    async def work(connection):
        await maybe_await(connection.execute(f'SET LOCAL ROLE "{queue}"'))
        await insert(connection)

    await database().once("k", work)
    assert sql("TABLE audit") == [(queue,)]


async def test_work_that_turns_read_only_is_told_how_to(database):
    async def work(connection):
        await maybe_await(connection.execute("SET TRANSACTION READ ONLY"))

    with pytest.raises(Permanent, match=r"inside a savepoint"):
        await database().once("k", work)


async def test_receipts_cause_no_conflict_under_serializable(url, sql, rows):
    sql(schema.script())
    sql("INSERT INTO resilience.receipts VALUES ('old', '1', 'infinity'); ANALYZE")
    together = asyncio.Barrier(5)

    async def work(connection, n):
        await insert(connection, n)
        await together.wait()
        return await value(connection, "SHOW transaction_isolation")

    serializable = make_conninfo(url, options="-c default_transaction_isolation=serializable")
    async with AsyncDatabase(serializable) as db:
        levels = await asyncio.gather(*(db.once(f"k{n % 5}", work, n % 5) for n in range(10)))
    assert (levels, rows()) == (["serializable"] * 10, list(range(5)))


def test_a_copy_turns_off_the_timeout_for_a_client_that_stops_reading(url):
    with Database(url) as db:
        export = "COPY (SELECT current_setting('tcp_user_timeout')) TO STDOUT"
        with db.connection() as connection, connection.cursor().copy(export) as copy:
            assert list(copy.rows()) == [("0",)]
        with db.connection() as connection:
            assert connection.execute("SHOW tcp_user_timeout").fetchone() == ("11000",)


async def test_a_slow_stream_keeps_its_lock_and_the_lease_then_holds_again(url, monkeypatch):
    for name in lease.TIMEOUTS:
        monkeypatch.setitem(lease.TIMEOUTS, name, "1s")
    monkeypatch.setattr(lease, "PING_EVERY", 0.1)
    async with AsyncDatabase(url) as db, db.lock("k", cancel_on_loss=True) as lock:
        async for _ in lock.connection.cursor().stream("SELECT generate_series(1, 4)"):
            await asyncio.sleep(0.5)

        async def is_leased():
            return await value(lock.connection, "SHOW idle_in_transaction_session_timeout") == "1s"

        await eventually(is_leased)


async def test_a_full_server_is_a_wait(url, sql, queue):
    sql(f"""CREATE ROLE "{queue}" LOGIN PASSWORD 'p' CONNECTION LIMIT 2""")

    async def use(block):
        async with block as held:
            return await value(getattr(held, "connection", held), "SELECT 1 FROM pg_sleep(0.1)")

    async with AsyncDatabase(make_conninfo(url, user=queue, password="p")) as db:
        blocks = [db.lock(n) if n % 2 else db.connection() for n in range(12)]
        assert await asyncio.gather(*map(use, blocks)) == [1] * 12


@pytest.mark.parametrize("source", ["settings", "passfile"])
def test_a_rotated_password_is_picked_up(url, sql, queue, project, source):
    def rotate(password):
        sql(f"""ALTER ROLE "{queue}" PASSWORD '{password}'""")
        project.write("passfile", f"*:*:*:*:{password}")
        Path("passfile").chmod(0o600)
        secret = {"password": password} if source == "settings" else {"passfile": "passfile"}
        conninfo = make_conninfo(url, **{"user": queue, "password": ""} | secret)
        project.write(".env", f'RESILIENCE_POSTGRES__URL="{conninfo}"')

    sql(f'CREATE ROLE "{queue}" LOGIN')
    rotate("first")
    with Database() as db, db.connection():
        rotate("second")
        with db.connection() as connection:
            assert connection.info.password == "second"


def test_no_lock_is_granted_on_a_standby():
    with LocalStack() as stack, Database(stack.postgres.url) as db:
        [(data,)] = execute(stack.postgres.url, "SHOW data_directory")
        stack.postgres.stop()
        Path(data, "standby.signal").touch()
        stack.postgres.start()
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match="standby"), db.lock("k"):
            pytest.fail("it was granted")


@pytest.mark.parametrize("swallow", [Exception, BaseException])
async def test_the_loss_of_a_lock_cannot_be_swallowed(database, kill, swallow):
    db = database()
    with pytest.raises(LockLost):
        async with db.lock("k", cancel_on_loss=True) as lock:
            kill(lock.connection)
            with suppress(swallow):
                await db.sleep(600)


def test_a_retried_function_is_not_run_again_without_its_lock(url, kill):
    configure(retry={"initial_delay": 0})
    calls = []

    @resilient
    def send():
        calls.append(True)
        kill(lock.connection)
        until(lambda: False)

    with pytest.raises(LockLost), Database(url) as db, db.lock("k", cancel_on_loss=True) as lock:
        send()
    assert len(calls) == 1
