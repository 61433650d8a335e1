import os
import re
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from temporalio.client import Client

from resilience import Database, SetupError, SyncJobs, advisory_lock, configure
from resilience.devserver.process import Port
from tests.production.application import JOBS, check_it_runs
from tests.promises.clients import through
from tests.waiting import until

pytestmark = pytest.mark.timeout(120)


@contextmanager
def pgbouncer(url, mode, size=4):
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "these tests need PgBouncer"
    server = conninfo_to_dict(url)
    with tempfile.TemporaryDirectory() as folder, closing(Port()) as port:
        Path(folder).chmod(0o755)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n{server['dbname']} = {make_conninfo(**server)}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port.number}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\ndefault_pool_size = {size}\n"
        )
        process = subprocess.Popen([program, config], user="nobody" if os.getuid() == 0 else None)
        try:
            until(lambda: accepts(port.number))
            yield make_conninfo(url, port=port.number)
        finally:
            process.kill()
            process.wait()


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_session_lock_through_a_transaction_pooler_is_refused(url, sql):
    with pgbouncer(url, "transaction") as pooled, psycopg.connect(pooled) as connection:
        with pytest.raises(SetupError, match="pooler"), advisory_lock(connection, "k"):
            pass
        assert sql("SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []


def test_a_session_pooler_can_be_vouched_for(url, sql):
    configure(postgres={"session_pooler": True})
    with pgbouncer(url, "session") as pooled, psycopg.connect(pooled) as c, advisory_lock(c, "k"):
        assert len(sql("SELECT * FROM pg_locks WHERE locktype = 'advisory'")) == 1


def test_everything_runs_through_a_session_pooler(served, url, rows):
    with pgbouncer(url, "session", size=30) as pooled:
        served.environment["RESILIENCE_POSTGRES__URL"] = pooled
        served.environment["RESILIENCE_POSTGRES__SESSION_POOLER"] = "true"
        check_it_runs(served, rows)


@pytest.fixture
def pooled(served, url):
    """Both the project and this process go through a pooler in transaction mode."""
    with pgbouncer(url, "transaction") as pooled:
        served.write("activities.py", JOBS)
        served.environment["RESILIENCE_POSTGRES__URL"] = pooled
        yield pooled


def test_once_commits_once_among_more_clients_than_server_connections(pooled, rows):
    def insert(connection, n: int) -> int:
        connection.execute("INSERT INTO t VALUES (%s)", [n])
        return n

    numbers = sorted([*range(50)] * 4)
    with Database(pooled, pool_size=12) as db, ThreadPoolExecutor(12) as threads:
        assert list(threads.map(lambda n: db.once(f"key:{n}", insert, n), numbers)) == numbers
    assert rows() == list(range(50))


def test_db_jobs_and_the_outbox_run_through_a_transaction_pooler(
    served, pooled, queue, stack, rows
):
    worker = served.worker()
    configure(
        postgres={"url": pooled}, temporal={"address": stack.temporal.address, "task_queue": queue}
    )
    with SyncJobs.connect() as jobs, Database() as db:
        handles = [jobs.run("quick", n) for n in range(10)]
        for n in range(10, 30):
            with db.connection() as connection:
                jobs.enqueue("charge", -n, connection=connection)
                connection.rollback()
                handles.append(jobs.enqueue("charge", n, connection=connection))
        assert [handle.result("60s") for handle in handles] == rows() == list(range(30))
    assert not worker.events("outbox.delayed")


@through(on=["map item"], hosts=1)
async def test_exclusive_work_with_a_transaction_takes_turns_through_a_pooler(
    orm, host, jobs, working, stack, url, sql, rows
):
    """Each reads, waits and writes, on two workers that have only three backends between them."""

    async def body(n, db):
        count = await orm.value(db, "SELECT count(*) FROM t")
        await host.sleep(0.01)
        await orm.insert(db, count)

    with pgbouncer(url, "transaction", size=3) as pooled:
        parts = conninfo_to_dict(pooled)
        # What any application on asyncpg needs behind a pooler that loses prepared statements.
        unnamed = {"statement_cache_size": 0, "prepared_statement_cache_size": 0}
        unnamed["prepared_statement_name_func"] = lambda: ""
        options = {"connect_args": unnamed} if orm.name == "session on asyncpg" else {}
        await orm.use(re.sub(r":\d+/", f":{parts['port']}/", url), **options)
        await orm.serve(body, exclusive=True, max_retries=0)
        async with working(host.work, client=await Client.connect(stack.temporal.address)):
            assert (await (await jobs.map(host.work, range(40))).wait(60)).succeeded == 40
        await host.aclose()
        assert sql("SELECT FROM pg_locks WHERE locktype = 'advisory'") == []
    assert rows() == list(range(40))


def test_an_exclusive_job_with_no_transaction_is_refused_through_a_pooler(served, pooled, rows):
    served.write(
        "activities.py", "from resilience import job\n@job(exclusive=True)\ndef alone(n): ..."
    )
    served.worker()
    refused = served.run("run", "alone", "1", "--wait")
    assert refused.returncode != 0
    assert "goes through a pooler" in refused.stderr
    assert rows() == []
    assert served.run("check").returncode != 0


def test_a_setting_does_not_stay_on_a_transaction_poolers_connection(url):
    with pgbouncer(url, "transaction", size=1) as pooled, Database(pooled) as db:
        db.once("k", lambda connection: connection.execute("SET search_path = tenant") and None)
        with psycopg.connect(pooled) as other:
            assert other.execute("SHOW search_path").fetchone() != ("tenant",)
        with db.connection() as connection:
            with connection.transaction():
                connection.execute("SET search_path = tenant")
            with psycopg.connect(pooled) as other:
                assert other.execute("SHOW search_path").fetchone() != ("tenant",)


def test_a_full_session_pooler_is_a_wait_and_no_outage(served, url, queue, stack, rows):
    with pgbouncer(url, "session", size=4) as pooled:
        served.write("activities.py", JOBS)
        served.environment["RESILIENCE_POSTGRES__URL"] = pooled
        served.environment["RESILIENCE_POSTGRES__SESSION_POOLER"] = "true"
        configure(temporal={"address": stack.temporal.address, "task_queue": queue})
        with SyncJobs.connect() as jobs:
            handles = [jobs.run(("quick", "alone")[n % 2], n) for n in range(40)]
            worker = served.worker()
            assert [handle.result("90s") for handle in handles] == rows() == list(range(40))
    # An overloaded Temporal may mark an activity as started, and never hand it to the worker.
    assert {retry["error_type"] for retry in worker.events("retry.scheduled")} <= {"WorkerLost"}
    assert not worker.events("outage.started")
