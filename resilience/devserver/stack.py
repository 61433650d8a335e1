"""PostgreSQL and Temporal together, for tests and for local work."""

import asyncio
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from io import FileIO
from pathlib import Path
from typing import Self

from resilience.devserver.postgres_server import PostgresServer
from resilience.devserver.process import Port, await_previous_run, open_private, try_lock
from resilience.devserver.temporal_server import TemporalServer
from resilience.errors import SetupError

_PORT_NAMES = ("postgres", "temporal", "ui", "http", "metrics")
_CUSTOMARY_PORTS = {"temporal": 7233, "ui": 8233}


class LocalStack:
    """A real PostgreSQL and a real Temporal on loopback, for the length of a `with` block.

    Data and ports are kept in `folder` from one run to the next; without one, nothing is kept.
    The servers are `postgres`, which has a `url`, and `temporal`, which has an `address`. Each can
    `start`, `stop`, `crash` and `restart`. With `with_postgres=False`, only Temporal is started.
    """

    folder: Path
    postgres: PostgresServer
    temporal: TemporalServer

    def __init__(self, folder: Path | str | None = None, *, with_postgres: bool = True) -> None:
        self._with_postgres = with_postgres
        self._kept_folder = None if folder is None else Path(folder).resolve()
        self._running: ExitStack | None = None

    @property
    def settings(self) -> dict[str, dict[str, str]]:
        """The settings tables that point at this stack: `configure(**stack.settings)`."""
        postgres = {"postgres": {"url": self.postgres.url}} if self._with_postgres else {}
        return postgres | {"temporal": {"address": self.temporal.address}}

    def start(self) -> None:
        """Return once both servers serve, or raise SetupError and leave neither running."""
        if self._running:
            return
        with ExitStack() as cleanup:
            self.folder = self._kept_folder or _temporary_folder(cleanup)
            # The lock on this file shows that the stack runs. It is empty until both servers are up.
            announcement = cleanup.enter_context(_claim(self.folder))
            self._create_servers(cleanup)
            if self._kept_folder:
                cleanup.callback(self.postgres.stop)
                cleanup.callback(self.temporal.stop)
            else:
                cleanup.callback(self.postgres.erase)
                cleanup.callback(self.temporal.crash)
            with ThreadPoolExecutor() as pool:
                starts = [pool.submit(self.postgres.start)] if self._with_postgres else []
                starts.append(pool.submit(self.temporal.start))
            for start in starts:
                start.result()
            announcement.write(json.dumps(self.settings).encode())
            cleanup.callback(announcement.truncate, 0)
            self._running = cleanup.pop_all()

    def stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        starting = asyncio.create_task(asyncio.to_thread(self.start))
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # A thread can't be cancelled: let it finish, then undo its work.
            await asyncio.gather(starting, return_exceptions=True)
            await asyncio.to_thread(self.stop)
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.to_thread(self.stop)

    def _create_servers(self, cleanup: ExitStack) -> None:
        # The servers of an owner that was just killed may still be on their ports.
        for name in (PostgresServer.name, TemporalServer.name):
            await_previous_run(self.folder, name).close()
        ports = self._reserve_ports(cleanup)
        self.postgres = PostgresServer(self.folder, ports["postgres"])
        self.temporal = TemporalServer(
            self.folder,
            ports["temporal"],
            ui_port=ports["ui"],
            http_port=ports["http"],
            metrics_port=ports["metrics"],
        )
        for server in (self.postgres, self.temporal):
            server.log.unlink(missing_ok=True)

    def _reserve_ports(self, cleanup: ExitStack) -> dict[str, int]:
        record = self.folder / "ports.json"
        try:
            remembered = json.loads(record.read_text())
        except FileNotFoundError, ValueError:
            remembered = {}
        customary = _CUSTOMARY_PORTS if self._kept_folder else {}
        ports = {}
        for name in _PORT_NAMES:
            port = Port(remembered.get(name), customary.get(name))
            ports[name] = cleanup.enter_context(closing(port)).number
        record.write_text(json.dumps(ports))
        return ports


def _temporary_folder(cleanup: ExitStack) -> Path:
    name = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="resilience-"))
    folder = Path(name).resolve()
    folder.chmod(0o711)  # under root, PostgreSQL's account has to pass through
    return folder


def _claim(folder: Path) -> FileIO:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not (gitignore := folder / ".gitignore").exists():
            gitignore.write_text("*\n")
        announcement = open_private(folder / "stack.json")
    except OSError as error:
        raise SetupError(f"Can't keep a local stack in {folder}: {error}") from error
    # Other processes take the lock for an instant to see whether a stack is alive.
    if not try_lock(announcement, timeout=1):
        announcement.close()
        raise SetupError(
            f"A local stack is already running in {folder}; stop it, or use another folder."
        )
    announcement.truncate(0)
    return announcement
