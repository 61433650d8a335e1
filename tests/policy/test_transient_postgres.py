import asyncio
import socket
import uuid
from contextlib import closing, contextmanager
from urllib.parse import quote, urlsplit

import asyncpg
import psycopg
import psycopg2
import psycopg2.pool
import psycopg_pool
import pytest
import sqlalchemy

from resilience.policy.faults import is_database_error, is_transient, sqlstate


@contextmanager
def with_psycopg(url):
    with closing(psycopg.connect(url, autocommit=True)) as connection:
        yield connection.execute


@contextmanager
def with_psycopg2(url):
    with closing(psycopg2.connect(url)) as connection:
        connection.autocommit = True
        yield lambda query: connection.cursor().execute(query)


@contextmanager
def with_asyncpg(url):
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(url))
        try:
            yield lambda query: runner.run(connection.execute(query))
        finally:
            connection.terminate()


@contextmanager
def with_sqlalchemy(url):
    with engine_for(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        yield connection.exec_driver_sql


def engine_for(url, **options):
    return sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url), **options
    )


@pytest.fixture(params=[with_psycopg, with_psycopg2, with_asyncpg, with_sqlalchemy])
def connect(request):
    return request.param


@pytest.fixture(params=[with_psycopg, with_psycopg2])
def libpq(request):
    return request.param


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def role(sql):
    """A role whose name reads like a denied login."""
    name = f'{uuid.uuid4().hex[:8]}" does not exist: authentication failed'
    quoted = psycopg.sql.Identifier(name).as_string()
    sql(f"CREATE ROLE {quoted} LOGIN PASSWORD 'secret' CONNECTION LIMIT 0")
    yield quote(name)
    sql(f"DROP ROLE {quoted}")


def error_of(action, *arguments):
    with pytest.raises(Exception) as caught:
        action(*arguments)
    assert is_database_error(caught.value)
    return caught.value


def error_at(connect, url, query="SELECT 1"):
    def run():
        with connect(url) as execute:
            execute(query)

    return error_of(run)


def altered(url, *, login=None, hosts="{}", database=None, query=""):
    parts = urlsplit(url)
    own_login, _, host = parts.netloc.rpartition("@")
    netloc = f"{login or own_login}@{hosts.format(host)}"
    return parts._replace(netloc=netloc, path=database or parts.path, query=query).geturl()


def test_a_refused_connection_is_transient(connect, closed_port):
    assert is_transient(error_at(connect, f"postgresql://app@127.0.0.1:{closed_port}/app"))


def test_a_missing_unix_socket_is_transient_whatever_its_name(libpq):
    assert is_transient(error_at(libpq, "host='/missing/certificate verify failed'"))


def test_a_connect_timeout_is_transient():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://app@127.0.0.1:{silent.getsockname()[1]}/app"
        assert is_transient(error_of(asyncio.run, asyncpg.connect(url, timeout=0.05)))
        assert is_transient(error_at(with_psycopg, f"{url}?connect_timeout=2"))


def test_a_cut_connection_is_transient_and_so_is_its_next_use(connect, proxy):
    with connect(altered(proxy.url)) as execute:
        proxy.reset()
        assert is_transient(error_of(execute, "SELECT 1"))
        # SQLAlchemy wants a rollback first, and to go on without one is a bug.
        assert is_transient(error_of(execute, "SELECT 1")) is (connect is not with_sqlalchemy)


def test_a_crash_is_transient(connect, url, stack):
    with connect(url) as execute:
        stack.postgres.crash()
        assert is_transient(error_of(execute, "SELECT 1"))


def test_a_session_that_was_ended_while_idle_is_transient(connect, url, sql):
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with connect(url) as execute:
        sql(f"SELECT pg_terminate_backend(pid, 10000) {others}")
        assert is_transient(error_of(execute, "SELECT 1"))


def test_a_terminated_backend_is_transient(connect, url):
    query = "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(10)"
    assert is_transient(error_at(connect, url, query))


def test_a_lock_timeout_and_a_serialization_failure_are_transient(connect, url, sql):
    sql("CREATE TABLE counter AS SELECT 0 AS n")
    with connect(url) as execute, psycopg.connect(url) as rival:
        execute("COMMIT")
        rival.execute("UPDATE counter SET n = 1")
        locked = error_of(execute, "SET lock_timeout = 10; UPDATE counter SET n = 2")
        execute("ROLLBACK")
        execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM counter")
        rival.commit()
        conflict = error_of(execute, "UPDATE counter SET n = 2")
    assert [(sqlstate(e), is_transient(e)) for e in (locked, conflict)] == [
        ("55P03", True),
        ("40001", True),
    ]


def raising(state):
    return f"DO $$ BEGIN RAISE 'server closed the connection' USING ERRCODE = '{state}'; END $$"


def test_the_sqlstate_decides_whatever_the_text(connect, url):
    transient = {state: raising(state) for state in ["08P01", "40P01", "53200", "57P03"]} | {
        "57014": "SET statement_timeout = 10; SELECT pg_sleep(10)",
        "25006": "SET transaction_read_only = on; CREATE TABLE t ()",
    }
    permanent = {state: raising(state) for state in ["25P02", "53100", "54000", "P0001"]} | {
        "22012": "SELECT 1 / 0",
        "23505": "CREATE TABLE t (n int UNIQUE); INSERT INTO t VALUES (1), (1)",
        "42601": "connection timeout",
    }
    for state, query in (transient | permanent).items():
        error = error_at(connect, url, query)
        assert (sqlstate(error), is_transient(error)) == (state, state in transient)


def test_too_many_connections_is_transient_whatever_the_roles_name(connect, url, role):
    error = error_at(connect, altered(url, login=f"{role}:secret"))
    assert "too many connections" in str(error)
    assert is_transient(error)


def test_no_primary_is_transient(connect, url, sql):
    sql(f'ALTER DATABASE "{urlsplit(url).path[1:]}" SET default_transaction_read_only = on')
    assert is_transient(error_at(connect, altered(url, query="target_session_attrs=read-write")))


def test_a_denied_login_or_a_bad_setting_is_permanent(connect, url):
    for wrong in (
        altered(url, login="timeout:wrong"),
        altered(url, database="/timeout%20expired"),
        altered(url, query="sslmode=sometimes"),
        altered(url, query="sslmode=require"),
        altered(url, query="options=-cno_such_setting%3D1"),
    ):
        error = error_at(connect, wrong)
        assert not is_transient(error), error


def test_a_missing_password_is_permanent(libpq, url):
    assert not is_transient(error_at(libpq, altered(url, login="nobody")))


def test_several_hosts_are_transient_if_any_is(libpq, url, closed_port):
    def verdict(hosts):
        return is_transient(error_at(libpq, altered(url, login="app:wrong", hosts=hosts)))

    assert verdict(f"127.0.0.1:{closed_port},{{}}")
    assert not verdict("{0},{0}")


def test_a_host_that_denies_the_login_is_permanent_though_another_of_its_addresses_refuses():
    failures = {"::1": "Connection refused", "127.0.0.1": "FATAL:  password authentication failed"}
    from_libpq = [
        f'connection to server at "localhost" ({address}), port 5432 failed: {reason}'
        for address, reason in failures.items()
    ]
    from_psycopg = ["...", "Multiple connection attempts failed. All failures were:"] + [
        f"- host: 'localhost', port: None, hostaddr: '{address}': connection failed: "
        f'connection to server at "{address}", port 5432 failed: {reason}'
        for address, reason in failures.items()
    ]
    assert not is_transient(psycopg2.OperationalError("\n".join(from_libpq)))
    assert not is_transient(psycopg.OperationalError("\n".join(from_psycopg)))


@pytest.mark.parametrize(
    ("text", "transient"),
    [
        ("failed to resolve host 'db': [Errno -2] Name or service not known", True),
        ("failed to resolve host 'certificate': [Errno -3] Temporary failure in name res", True),
        ('could not translate host name "db" to address: Name or service not known\n', True),
        ('could not translate host name "db" to address: Temporary failure in name res\n', True),
        ("FATAL:  the database system is starting up", True),
        ("FATAL:  das Datenbanksystem fährt herunter", True),
        ('FATAL:  pg_hba.conf rejects connection for host "::1", user "app"', False),
        ("SSL error: certificate verify failed", False),
        ("SSL error: unexpected eof while reading", True),
    ],
)
def test_libpqs_words_decide_when_there_is_no_sqlstate(text, transient):
    assert is_transient(psycopg.OperationalError(text)) is transient


def test_misuse_of_a_driver_is_permanent(url):
    with psycopg.connect(url) as connection:
        assert not is_transient(error_of(connection.execute, "SELECT %s", []))
    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(url))
        assert not is_transient(error_of(runner.run, connection.fetch("SELECT $1::int")))
        runner.run(connection.close())


def test_an_exhausted_pool_is_transient_and_a_closed_one_is_not(url):
    with psycopg_pool.ConnectionPool(url, min_size=1) as pool, pool.connection():
        assert is_transient(error_of(pool.getconn, 0.01))
    assert not is_transient(error_of(pool.getconn))

    pool = psycopg2.pool.SimpleConnectionPool(1, 1, url)
    pool.getconn()
    assert is_transient(error_of(pool.getconn))
    pool.closeall()
    assert not is_transient(error_of(pool.getconn))

    engine = engine_for(url, pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        assert is_transient(error_of(engine.connect))
    engine.dispose()
