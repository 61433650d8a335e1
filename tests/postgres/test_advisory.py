import asyncio
import random
from contextlib import suppress

import psycopg
import pytest
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from resilience import LockTimeout, SetupError, advisory_lock
from resilience._internal.sync_bridge import maybe_await
from resilience.postgres.keys import as_arguments
from tests.postgres.twins import entered, is_async, value
from tests.waiting import eventually


@pytest.fixture(params=[psycopg.Connection, psycopg.AsyncConnection])
async def connect(request, url):
    opened = []

    async def connect(url=url, **options):
        opened.append(await maybe_await(request.param.connect(url, **options)))
        return opened[-1]

    yield connect
    for connection in opened:
        await maybe_await(connection.close())


def locked(connection, key="k", **options):
    return entered(advisory_lock(connection, key, **options), is_async(connection))


@pytest.mark.parametrize("key", ["it's; --\0", -(2**63), (-(2**31), 7)])
@pytest.mark.parametrize("timeout", [0, "50ms"])
async def test_one_holder_at_a_time(connect, locks, key, timeout):
    first, second = await connect(row_factory=dict_row), await connect()
    async with locked(first, key):
        with pytest.raises(LockTimeout):
            async with locked(second, key, timeout=timeout):
                pass
    assert first.info.transaction_status == second.info.transaction_status == TransactionStatus.IDLE
    assert locks() == 0


async def test_shared_holders_exclude_only_exclusive_ones(connect, locks):
    async with locked(await connect(), shared=True), locked(await connect(), shared=True):
        with pytest.raises(LockTimeout):
            async with locked(await connect(), timeout=0):
                pass
        assert locks() == 2


def test_the_hash_of_a_key_never_changes():
    assert as_arguments("customer:7") == "'-5554507206903781191'::int8"


@pytest.mark.parametrize("key", [True, 1.5, 2**63, (1, 2**31), ("a", 1), None])
def test_a_bad_key_is_refused(key):
    with pytest.raises((TypeError, ValueError), match="lock key"):
        as_arguments(key)


async def test_a_timeout_leaves_the_callers_transaction_as_it_was(connect):
    holder, waiter = await connect(), await connect()
    await maybe_await(waiter.execute("CREATE TABLE t AS SELECT 1; SET LOCAL lock_timeout = '7s'"))
    async with locked(holder):
        with pytest.raises(LockTimeout):
            async with locked(waiter, timeout=0.05):
                pass
    assert await value(waiter, "SELECT current_setting('lock_timeout') FROM t") == "7s"


@pytest.mark.parametrize("own_error", [None, KeyError])
@pytest.mark.parametrize("fault", ["killed", "closed", "reset", "silent"])
async def test_a_failed_release_changes_nothing(connect, proxy, kill, logs, fault, own_error):
    connection, raised = await connect(proxy.url), None
    faults = {
        "killed": lambda: kill(connection),
        "closed": connection.close,
        "reset": proxy.reset,
        "silent": proxy.go_silent,
    }
    try:
        async with locked(connection):
            await maybe_await(faults[fault]())
            if own_error:
                raise own_error
    except Exception as error:
        raised = type(error)
    assert raised is own_error
    assert connection.closed
    assert [(e["event"], e["lock"]) for e in logs] == [("lock.release_failed", "k")]


@pytest.mark.parametrize("fault", ["killed", "reset", "silent"])
async def test_a_failed_release_does_not_hide_a_lost_transaction(connect, proxy, kill, fault):
    connection = await connect(proxy.url)
    faults = {"killed": lambda: kill(connection), "reset": proxy.reset, "silent": proxy.go_silent}
    with pytest.raises(psycopg.OperationalError):
        async with entered(connection, is_async(connection)), locked(connection):
            await maybe_await(connection.execute("CREATE TABLE t ()"))
            faults[fault]()


async def test_uncommitted_writes_keep_the_lock(connect, locks):
    connection = await connect()
    async with locked(connection):
        await value(connection, "SELECT 1")
    assert locks() == 0
    async with locked(connection):
        await maybe_await(connection.execute("CREATE TABLE t ()"))
    assert locks() == 1
    await maybe_await(connection.commit())
    assert locks() == 0


async def test_a_failed_transaction_is_unlocked_and_stays_failed(connect, locks, logs):
    connection = await connect()
    with pytest.raises(psycopg.errors.DivisionByZero):
        async with locked(connection):
            await value(connection, "SELECT 1 / 0")
    assert (locks(), logs) == (0, [])
    assert connection.info.transaction_status == TransactionStatus.INERROR
    await maybe_await(connection.rollback())
    assert await value(connection, "SELECT 1") == 1


def test_a_pool_never_gets_back_a_connection_that_holds_the_lock(url, locks):
    with ConnectionPool(url, min_size=1, close_returns=True) as pool:
        with suppress(psycopg.Error), pool.connection() as connection, advisory_lock(connection, 1):
            connection.execute("SELECT 1 / 0")
        assert locks() == 0


async def test_a_cancelled_waiter_leaves_the_queue(url, locks):
    async def wait():
        async with locked(waiter):
            pass

    waiter = await psycopg.AsyncConnection.connect(url)
    with psycopg.connect(url) as holder, advisory_lock(holder, "k"):
        task = asyncio.create_task(wait())
        await eventually(lambda: locks(False))
        task.cancel()
        await eventually(lambda: not locks(False))
    assert task.cancelled()
    assert locks() == 0


@pytest.mark.parametrize("ending", ["cancelled", "timed out"])
async def test_a_wait_that_races_the_grant_holds_nothing(url, locks, ending):
    dice = random.Random(7)
    async with await psycopg.AsyncConnection.connect(url) as holder:
        for _ in range(40):
            async with await psycopg.AsyncConnection.connect(url) as waiter:

                async def wait(waiter=waiter):
                    async with locked(waiter, timeout=0.005 if ending == "timed out" else None):
                        pass

                async with locked(holder):
                    task = asyncio.create_task(wait())
                    await asyncio.sleep(dice.uniform(0.004, 0.007))
                if ending == "cancelled":
                    task.cancel()
                with suppress(LockTimeout, asyncio.CancelledError):
                    await task
                await eventually(lambda: not locks(), timeout=5)


@pytest.mark.parametrize("fails", [True, False])
async def test_the_callers_savepoints_survive_the_lock(connect, rows, locks, fails):
    connection = await connect()
    async with entered(connection.transaction(), is_async(connection)):
        await maybe_await(connection.execute("INSERT INTO t VALUES (1)"))
        with suppress(psycopg.DataError):
            async with entered(connection.transaction(), is_async(connection)), locked(connection):
                await maybe_await(
                    connection.execute("INSERT INTO t VALUES (2 / %s)", [int(not fails)])
                )
        assert locks() == (not fails)
    assert (rows(), locks()) == ([1] if fails else [1, 2], 0)


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_a_transaction_with_an_old_snapshot_is_refused(connect, locks, level):
    connection = await connect()
    await maybe_await(connection.execute(f"SET TRANSACTION ISOLATION LEVEL {level}"))
    with pytest.raises(SetupError, match="before the transaction begins"):
        async with locked(connection):
            pass
    assert (locks(), await value(connection, "SELECT 1")) == (0, 1)


async def test_tasks_that_share_a_connection_take_turns(url):
    inside, seen = [], []

    async def hold():
        async with advisory_lock(connection, "k"), advisory_lock(connection, "k"):
            inside.append(True)
            await connection.execute("SELECT pg_sleep(0.02)")
            seen.append(len(inside))
            inside.pop()

    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await asyncio.gather(hold(), hold(), hold())
    assert seen == [1, 1, 1]
