"""Each undocumented part of psycopg that we rely on. A failure names what has changed."""

import psycopg
import pytest

from resilience.postgres import psycopg_internals as internals


@pytest.fixture
def connection(url):
    with psycopg.connect(url, autocommit=True) as connection:
        yield connection


@pytest.mark.parametrize("kind", [psycopg.Connection, psycopg.AsyncConnection])
@pytest.mark.parametrize("name", ["wait", "_check_connection_ok", "_start_query", "_exec_command"])
def test_the_methods_that_a_lent_connection_overrides(kind, name):
    assert callable(getattr(kind, name))


@pytest.mark.parametrize("name", ["_start_copy_gen", "_stream_send_gen"])
def test_the_generators_that_begin_a_stream(name):
    assert getattr(psycopg.Cursor, name).__name__ in internals._STREAMING


async def test_generators_execute_and_waiting_wait(connection):
    steps = internals.send(connection.pgconn, "SELECT 'é'")
    [result] = await internals.run_steps(steps, connection.pgconn, is_async=False)
    assert result.get_value(0, 0).decode(internals.encoding_of(connection.pgconn)) == "é"


@pytest.mark.parametrize("block", ["transaction", "pipeline"])
def test_num_transactions_and_pipeline(connection, block):
    with getattr(connection, block)():
        assert internals.is_in_block(connection)
    assert not internals.is_in_block(connection)


def test_prepared(connection):
    connection.execute("SELECT 1", prepare=True)
    internals.forget_prepared(connection)
    assert not connection._prepared._names and connection._prepared._to_flush
