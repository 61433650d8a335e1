import asyncio
import select
import socket
from contextlib import closing

import psycopg
import pytest

from resilience.devserver.proxy import FaultProxy
from tests.waiting import until


def connect(proxy, **options):
    return closing(psycopg.connect(proxy.url, **options))


def has_backend(sql, pid):
    return bool(sql("SELECT 1 FROM pg_stat_activity WHERE pid = %s", [pid]))


def hears_anything(connection):
    return bool(select.select([connection.fileno()], [], [], 0.2)[0])


def test_large_messages_pass_both_ways(proxy):
    text = "é" * 3_000_000
    with connect(proxy) as connection:
        assert connection.execute("SELECT %s", [text]).fetchone() == (text,)


async def test_it_serves_async_code(url):
    async with FaultProxy(url) as proxy:
        connection = await psycopg.AsyncConnection.connect(proxy.url)
        proxy.reset()
        with pytest.raises(psycopg.OperationalError):
            await connection.execute("SELECT 1")


def test_the_urls_own_options_are_kept(url):
    with (
        FaultProxy(f"{url}?application_name=my%20app&sslmode=require") as proxy,
        connect(proxy) as connection,
    ):
        assert connection.execute("SHOW application_name").fetchone() == ("my app",)


def test_a_client_that_offers_tls_is_declined(proxy):
    with connect(proxy, sslmode="prefer") as connection:
        assert not connection.pgconn.ssl_in_use


@pytest.mark.parametrize("address", ["postgresql:///db", "dbname=db", "postgresql://a:1,b:2/db"])
def test_a_url_without_one_tcp_host_is_refused(address):
    with pytest.raises(ValueError, match="one TCP host"):
        FaultProxy(address)


def test_refusing_spares_existing_connections(proxy):
    with connect(proxy) as connection:
        proxy.refuse()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", proxy.port))
        connection.execute("SELECT 1")
    proxy.heal()
    with connect(proxy) as connection:
        connection.execute("SELECT 1")


def test_a_reset_reaches_both_sides(proxy, sql):
    with connect(proxy) as connection, socket.create_connection(("127.0.0.1", proxy.port)) as new:
        pid = connection.info.backend_pid
        proxy.reset()
        until(lambda: not has_backend(sql, pid))
        with pytest.raises(ConnectionResetError):
            new.recv(1)
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")


def test_silence_holds_a_query_back_until_healed(proxy, sql):
    with connect(proxy) as connection:
        proxy.go_silent()
        connection.pgconn.send_query(b"CREATE TABLE late ()")
        assert not hears_anything(connection)
        assert sql("SELECT to_regclass('late')") == [(None,)]
        proxy.heal()
        until(lambda: hears_anything(connection))
        assert sql("TABLE late") == []


async def test_silence_holds_a_new_connection_back_until_healed(proxy):
    proxy.go_silent()
    connecting = asyncio.create_task(psycopg.AsyncConnection.connect(proxy.url))
    await asyncio.wait([connecting], timeout=0.2)
    assert not connecting.done()
    proxy.heal()
    await (await connecting).close()


def test_silence_hides_the_clients_close(proxy, sql):
    with connect(proxy) as connection, connect(proxy) as bystander:
        pid = connection.info.backend_pid
        proxy.go_silent()
        connection.close()
        assert not hears_anything(bystander)
    assert has_backend(sql, pid)
    proxy.heal()
    until(lambda: not has_backend(sql, pid))


def test_silence_hides_the_servers_close(proxy, sql):
    with connect(proxy) as connection:
        proxy.go_silent()
        sql("SELECT pg_terminate_backend(%s, 5000)", [connection.info.backend_pid])
        assert not hears_anything(connection)
        proxy.heal()
        with pytest.raises(psycopg.errors.AdminShutdown):
            connection.execute("SELECT 1")


def commit_alone(connection):
    with connection.transaction():
        connection.execute("INSERT INTO charges VALUES (1)")


def commit_last_of_several(connection):
    connection.execute("BEGIN; INSERT INTO charges VALUES (1); COMMIT")


def commit_in_a_pipeline(connection):
    with connection.pipeline():
        for statement in ("BEGIN", "INSERT INTO charges VALUES (1)", "COMMIT"):
            connection.execute(statement)


@pytest.mark.parametrize("commit", [commit_alone, commit_last_of_several, commit_in_a_pipeline])
def test_a_commit_whose_reply_is_dropped_has_committed(proxy, sql, commit):
    sql("CREATE TABLE charges (id int)")
    proxy.drop_next_commit_reply()
    with connect(proxy, autocommit=True) as connection, pytest.raises(psycopg.OperationalError):
        commit(connection)
    assert sql("TABLE charges") == [(1,)]
    assert proxy.dropped_commit_replies == 1


def test_drops_add_up(proxy):
    proxy.drop_next_commit_reply()
    proxy.drop_next_commit_reply()
    for _ in range(2):
        with connect(proxy) as connection, pytest.raises(psycopg.OperationalError):
            connection.execute("COMMIT")
    with connect(proxy) as connection:
        connection.execute("COMMIT")
    assert proxy.dropped_commit_replies == 2


def test_only_a_real_commit_reply_is_dropped(proxy):
    lookalike = b"C\0\0\0\x0bCOMMIT\0"
    proxy.drop_next_commit_reply()
    with connect(proxy) as connection:
        assert connection.execute("SELECT %s", [lookalike], binary=True).fetchone() == (lookalike,)
        with pytest.raises(psycopg.errors.DivisionByZero):
            connection.execute("SELECT 1 / 0")
        connection.commit()  # answered with ROLLBACK
    assert proxy.dropped_commit_replies == 0


def test_healing_calls_off_a_drop(proxy):
    proxy.drop_next_commit_reply()
    proxy.heal()
    with connect(proxy) as connection:
        connection.execute("COMMIT")


def test_it_outlasts_a_stopped_server(stack, proxy):
    stack.postgres.stop()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(proxy.url)
    stack.postgres.start()
    psycopg.connect(proxy.url).close()


def test_leaving_ends_even_silent_connections(url, sql):
    with FaultProxy(url) as proxy:
        connection = psycopg.connect(proxy.url)
        proxy.go_silent()
    with closing(connection):
        until(lambda: not has_backend(sql, connection.info.backend_pid))
    with pytest.raises(RuntimeError, match="not running"):
        proxy.heal()


def test_a_dropped_reply_can_be_aimed_at_one_transaction(proxy):
    proxy.drop_next_commit_reply(containing=b"aimed at")
    with psycopg.connect(proxy.url) as connection:
        connection.execute("SELECT 'aimed at'")
        connection.rollback()
        connection.execute("SELECT 'spared'")
        connection.commit()
        connection.execute("SELECT 'aimed at'")
        with pytest.raises(psycopg.OperationalError):
            connection.commit()
