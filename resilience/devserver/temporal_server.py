"""A real Temporal development server on loopback."""

import os
import shutil
import signal
from contextlib import closing
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from resilience.devserver.process import LOOPBACK, Server, TetheredProcess
from resilience.devserver.programs import temporal_program

_DYNAMIC_CONFIG = (
    "history.transferProcessorMaxPollRPS=2000",  # or each hop through the server takes 50 ms
    'history.timerProcessorMaxTimeShift="10ms"',  # or no timer is shorter than a second
    # With that shift it reads timers so often that it takes itself for stuck, and puts some off.
    "history.queueReaderStuckCriticalAttempts=1000000",
    "matching.enableFairness=true",
    "matching.enableMigration=true",  # or tasks that were stored without fairness would be stuck
    # Standalone activities, which a server before 1.32 has to be asked for.
    "activity.enableStandalone=true",
    "history.enableChasm=true",
    "history.enableTransitionHistory=true",
)
# Priority and fairness hold only within one of a queue's partitions. A store that was made with
# the default four keeps them, since it may have tasks in each.
_ONE_PARTITION = ("matching.numTaskqueueWritePartitions=1", "matching.numTaskqueueReadPartitions=1")


class TemporalServer(Server):
    """Temporal and its web UI, with their state in a SQLite file in `<folder>/temporal`."""

    name = "temporal"
    _stop_signal = signal.SIGTERM
    _crash_signal = signal.SIGKILL

    def __init__(
        self, folder: Path, port: int, *, ui_port: int, http_port: int, metrics_port: int
    ) -> None:
        super().__init__(folder)
        self.port = port
        self._home = folder / "temporal"
        self._unfinished = self._home / "unfinished"
        self._ui_port = ui_port
        self._http_port = http_port
        self._metrics_port = metrics_port

    @property
    def address(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @property
    def ui_url(self) -> str:
        return f"http://{LOOPBACK}:{self._ui_port}"

    def start(self) -> None:
        with self._changing:
            super().start()
            self._unfinished.unlink(missing_ok=True)

    @cached_property
    def _program(self) -> Path:
        return temporal_program()

    def _launch(self) -> TetheredProcess:
        # Temporal takes any existing file for a whole database, even if its first start was cut.
        if self._unfinished.exists():
            shutil.rmtree(self._home)
        if not self._home.exists():
            self._home.mkdir(mode=0o700)
            self._unfinished.touch()
            (self._home / "one-partition").touch()
        config = _DYNAMIC_CONFIG + _ONE_PARTITION * (self._home / "one-partition").exists()
        return self._spawn(
            [
                self._program,
                *("server", "start-dev"),
                f"--ip={LOOPBACK}",
                f"--port={self.port}",
                f"--ui-port={self._ui_port}",
                f"--http-port={self._http_port}",
                f"--metrics-port={self._metrics_port}",
                f"--db-filename={self._home / 'state.db'}",
                "--sqlite-pragma=journal_mode=WAL",
                *(f"--dynamic-config-value={setting}" for setting in config),
            ],
            # These variables describe the user's real cluster, not this server.
            env={key: value for key, value in os.environ.items() if "TEMPORAL_" not in key},
        )

    def _is_serving(self) -> bool:
        # The port opens before the services behind it know the namespace, so ask each of them.
        namespace = "/api/v1/namespaces/default"
        try:
            return (
                _status(self._http_port, namespace) == HTTPStatus.OK
                and _status(self._http_port, f"{namespace}/task-queues/probe") == HTTPStatus.OK
                and _status(self._http_port, f"{namespace}/workflows/resilience-probe")
                == HTTPStatus.NOT_FOUND
                and _status(self._ui_port, "/") == HTTPStatus.OK
            )
        except OSError, HTTPException:
            return False


def _status(port: int, path: str) -> int:
    with closing(HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status
