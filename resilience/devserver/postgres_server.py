"""A real PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import tempfile
from functools import cached_property
from pathlib import Path

from resilience.devserver.process import LOOPBACK, Server, TetheredProcess, open_private
from resilience.devserver.programs import (
    as_postgres_account,
    give_to_postgres_account,
    is_root,
    make_public_folder,
    postgres_account_reaches,
    postgres_programs,
)
from resilience.errors import SetupError

_REACHABLE_HOMES = Path("/var/lib/resilience")


class PostgresServer(Server):
    """PostgreSQL with its data in `<folder>/postgres`, and a generated password.

    Under root it runs as another account. If that account can't enter the folder,
    `<folder>/postgres` is a link to a folder in /var/lib/resilience.
    """

    name = "postgres"
    _stop_signal = signal.SIGINT  # PostgreSQL's "fast" shutdown
    _crash_signal = signal.SIGQUIT  # "immediate": the next start recovers from the WAL

    def __init__(self, folder: Path, port: int) -> None:
        super().__init__(folder)
        self.port = port
        self._home = folder / "postgres"
        self._password = _remembered_password(folder / "postgres.password")

    @property
    def url(self) -> str:
        return f"postgresql://postgres:{self._password}@{LOOPBACK}:{self.port}/postgres"

    def erase(self) -> None:
        """End the server and delete its data, wherever they are kept."""
        self.crash()
        shutil.rmtree(self._home.resolve(), ignore_errors=True)
        self._home.unlink(missing_ok=True)

    def follow(self, primary: PostgresServer) -> None:
        """Start again as a standby, from a new copy of `primary`. Both need the same password."""
        self.erase()
        self._make_home()
        options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-password")
        if self._run(
            "pg_basebackup", f"--pgdata={self._data}", f"--dbname={primary.url}", *options
        ).wait():
            raise self._failure("could not copy the primary")
        self.start()

    @cached_property
    def _programs(self) -> Path:
        return postgres_programs()

    @property
    def _data(self) -> Path:
        return self._home.resolve() / "data"

    def _launch(self) -> TetheredProcess:
        self._make_home()
        if not self._data.exists():
            self._create_cluster()
        return self._run(
            "postgres",
            *("-D", str(self._data)),
            f"--port={self.port}",
            f"--listen_addresses={LOOPBACK}",
            "--unix_socket_directories=",
            "--max_connections=200",
        )

    def _is_serving(self) -> bool:
        # What pg_ctl waits for: the pid file's first line is the pid, and its eighth the status.
        try:
            lines = (self._data / "postmaster.pid").read_bytes().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and int(lines[0]) == self.pid and lines[7].strip() == b"ready"

    def _make_home(self) -> None:
        if self._home.exists():
            if not postgres_account_reaches(self._home.resolve()):
                raise SetupError(
                    f"PostgreSQL's account can't enter {self._home}. Run this as the user who "
                    "created that folder, or delete it to start with an empty database."
                )
            return
        self._home.unlink(missing_ok=True)  # a link whose target has been deleted
        if is_root() and not postgres_account_reaches(self._folder):
            homes = make_public_folder(_REACHABLE_HOMES)
            self._home.symlink_to(tempfile.mkdtemp(prefix="postgres-", dir=homes))
        else:
            self._home.mkdir(mode=0o700)
        give_to_postgres_account(self._home)

    def _create_cluster(self) -> None:
        # Renamed when whole, so that an interrupted initdb is not mistaken for a cluster.
        unfinished = self._data.with_name("unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        with tempfile.NamedTemporaryFile("w", dir=unfinished.parent) as password_file:
            print(self._password, file=password_file, flush=True)
            give_to_postgres_account(password_file.fileno())
            initdb = self._run(
                "initdb",
                f"--pgdata={unfinished}",
                f"--pwfile={password_file.name}",
                "--username=postgres",
                "--auth=scram-sha-256",
                "--encoding=UTF8",
                "--locale=C",
            )
            if initdb.wait():
                raise self._failure("could not create its data folder")
        unfinished.rename(self._data)

    def _run(self, program: str, *arguments: str) -> TetheredProcess:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
        return self._spawn(
            [self._programs / program, *arguments],
            env=environment | {"LC_ALL": "C"},
            **as_postgres_account(),
        )


def _remembered_password(path: Path) -> str:
    with open_private(path) as file:
        if not (password := file.readall().decode().strip()):
            password = secrets.token_hex(16)
            file.write(password.encode())
            os.fsync(file)
        return password
