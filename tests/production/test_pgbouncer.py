import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from resilience import SetupError, advisory_lock, configure
from resilience.testing.ports import Port
from tests.waiting import until


@contextmanager
def pgbouncer(url, mode):
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "these tests need PgBouncer"
    server = conninfo_to_dict(url)
    with tempfile.TemporaryDirectory() as folder, closing(Port()) as port:
        Path(folder).chmod(0o755)
        config = Path(folder, "pgbouncer.ini")
        config.write_text(
            f"[databases]\n{server['dbname']} = {make_conninfo(url)}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port.number}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\ndefault_pool_size = 4\n"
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
