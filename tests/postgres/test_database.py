import os
from urllib.parse import urlsplit

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from resilience import Database, SettingsError, advisory_lock, configure, is_transient
from resilience._internal.sync_bridge import maybe_await
from resilience.postgres import pool
from resilience.postgres.connecting import parameters
from tests.postgres.twins import entered, value


async def test_a_block_commits_or_rolls_back(database, sql):
    db = database()
    async with db.connection() as connection:
        await maybe_await(connection.execute("CREATE TABLE t AS SELECT 1"))
        backends = {connection.info.backend_pid}
    with pytest.raises(KeyError):
        async with db.connection() as again:
            await maybe_await(again.execute("DELETE FROM t"))
            backends.add(again.info.backend_pid)
            raise KeyError
    assert len(backends) == 1
    assert sql("TABLE t") == [(1,)]


async def test_a_swallowed_error_is_not_taken_for_a_commit(database):
    with pytest.raises(psycopg.errors.InFailedSqlTransaction, match="nothing was committed"):
        async with database().connection() as connection:
            with pytest.raises(psycopg.DataError):
                await value(connection, "SELECT 1 / 0")


async def test_one_users_modes_do_not_reach_the_next(database):
    db = database()
    async with db.connection() as connection:
        connection.row_factory = dict_row
        await maybe_await(connection.set_autocommit(True))
    async with db.connection() as connection:
        assert (connection.autocommit, await value(connection, "SELECT 1")) == (False, 1)


async def test_no_dead_connection_is_handed_out_after_a_crash(database, stack):
    db = database()
    async with db.connection(), db.connection(), db.connection():
        pass
    stack.postgres.crash()
    with pytest.raises(psycopg.OperationalError) as raised:
        async with db.connection():
            pass
    assert is_transient(raised.value)
    stack.postgres.start()
    async with db.connection() as a, db.connection() as b, db.connection() as c:
        assert [await value(each, "SELECT 1") for each in (a, b, c)] == [1, 1, 1]


async def test_a_failover_from_a_silent_host_is_followed(database, proxy, url, monkeypatch):
    monkeypatch.setattr(pool, "TRUSTED_FOR", 0)
    ports = f"{proxy.port},{urlsplit(url).port}"
    db = database(
        make_conninfo(proxy.url, host="127.0.0.1,127.0.0.1", port=ports, connect_timeout=2)
    )
    async with db.connection() as connection:
        assert connection.info.port == proxy.port
    proxy.go_silent()
    async with db.connection() as connection:
        assert connection.info.port == urlsplit(url).port


async def test_a_connection_to_a_demoted_server_is_dropped(database):
    db = database()
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        async with db.connection() as connection:
            demoted = connection.info.backend_pid
            await maybe_await(connection.execute("SET TRANSACTION READ ONLY; CREATE TABLE t ()"))
    async with db.connection() as connection:
        assert connection.info.backend_pid != demoted


async def test_a_wrong_password_is_permanent(database, url):
    with pytest.raises(psycopg.OperationalError, match="password") as raised:
        async with database(make_conninfo(url, password="wrong")).connection():
            pass
    assert not is_transient(raised.value)


async def test_both_ends_keep_alive_and_the_url_wins(database, url):
    async with database(f"{url}?keepalives_idle=77").connection() as connection:
        used = connection.info.get_parameters()
        assert (used["keepalives_idle"], used["tcp_user_timeout"]) == ("77", "11000")
        assert await value(connection, "SHOW tcp_keepalives_idle") == "5"


def test_an_unreadable_url_is_not_quoted():
    with pytest.raises(SettingsError) as raised:
        parameters("postgresql://app:hunter%zz@db/x")
    assert "hunter" not in str(raised.value)


async def test_a_full_pool_times_out_and_recovers(database):
    configure(postgres={"pool_timeout": "50ms"})
    db = database(pool_size=1)
    async with db.connection():
        with pytest.raises(psycopg.OperationalError, match="all 1 connections") as raised:
            async with db.connection():
                pass
    assert is_transient(raised.value)
    async with db.connection() as connection:
        assert await value(connection, "SELECT 1") == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_opens_its_own_connections(url):
    with Database(url) as db:
        with db.connection() as connection:
            parents = connection.info.backend_pid
        if (child := os.fork()) == 0:
            with db.connection() as connection:
                os._exit(connection.info.backend_pid == parents)
        assert os.waitpid(child, 0)[1] == 0
        with db.connection() as connection:
            assert connection.execute("SELECT pg_backend_pid()").fetchone() == (parents,)


async def test_a_swallowed_disconnection_is_not_taken_for_a_commit(database, kill):
    with pytest.raises(psycopg.OperationalError, match="nothing was committed"):
        async with database().connection() as connection:
            await maybe_await(connection.execute("CREATE TABLE t ()"))
            kill(connection)
            with pytest.raises(psycopg.OperationalError):
                await value(connection, "SELECT 1")


async def test_a_failed_release_with_nothing_to_commit_fails_no_block(database, kill):
    db = database()
    async with db.connection() as connection, entered(advisory_lock(connection, 1), db.is_async):
        kill(connection)
    assert connection.closed
