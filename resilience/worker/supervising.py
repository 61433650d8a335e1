"""Runs workers as child processes, for `--processes` and `--reload`."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import watchfiles

from resilience import settings
from resilience.settings.sources import LOCAL_FOLDER
from resilience.telemetry import log

REFUSED = 2
RELOAD_GRACE = "1s"


class Children:
    """Copies of `resilience worker`."""

    def __init__(self, count: int, arguments: Sequence[str]) -> None:
        self._count, self._arguments = count, arguments
        self._workers: list[subprocess.Popen[bytes]] = []
        self._environment = dict(os.environ)
        self._stop = threading.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.set())

    def keep_running(self) -> int:
        """Until told to stop. One that dies is replaced, unless its settings were refused."""
        self._start_all()
        while not self._stop.wait(0.5) and REFUSED not in [each.poll() for each in self._workers]:
            self._replace_dead()
        return self._stop_all()

    def keep_reloading(self) -> int:
        """Until told to stop. They are restarted whenever the code or the settings change."""
        if "shutdown_grace" not in settings.current().worker.model_fields_set:
            self._environment["RESILIENCE_WORKER__SHUTDOWN_GRACE"] = RELOAD_GRACE
        # Python takes its bytecode for current after a second edit within a second.
        self._environment["PYTHONDONTWRITEBYTECODE"] = "1"
        has_failed = False
        for changed in self._changes():
            if changed:
                log.info("worker.reloading", changed=sorted(changed)[:5])
            if changed or not self._workers:
                self._stop_all()
                self._start_all()
                has_failed = False
            elif any((each.poll() or 0) > 0 for each in self._workers):
                if not has_failed:  # its code or settings are wrong, and it has said how
                    log.error("worker.waiting_for_a_change")
                has_failed = True
            else:
                self._replace_dead()
        self._stop_all()
        return 0

    def _changes(self) -> Iterator[set[str]]:
        """The files that have changed, and none every half second."""
        named = Path(os.environ.get("RESILIENCE_SETTINGS") or "settings.toml").absolute()
        is_source = watchfiles.PythonFilter(
            extra_extensions=[f"{os.sep}.env", f"{os.sep}{named.name}"],
            ignore_paths=[Path(LOCAL_FOLDER).absolute()],
        )
        for changes in watchfiles.watch(
            Path.cwd(),
            *([named] if named.exists() and not named.is_relative_to(Path.cwd()) else []),
            watch_filter=is_source,
            stop_event=self._stop,
            rust_timeout=500,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            yield {os.path.relpath(path) for _, path in changes}

    def _start_all(self) -> None:
        self._workers = [self._start(index) for index in range(self._count)]

    def _replace_dead(self) -> None:
        for index, worker in enumerate(self._workers):
            if worker.poll() not in (None, REFUSED):
                log.error("worker.replaced", exit_code=worker.returncode)
                self._workers[index] = self._start(index)

    def _stop_all(self) -> int:
        for worker in self._workers:
            worker.terminate()
        codes = [worker.wait() for worker in self._workers]
        return max((abs(code) for code in codes if code != -signal.SIGTERM), default=0)

    def _start(self, index: int) -> subprocess.Popen[bytes]:
        environment = dict(self._environment)
        if index and (port := settings.current().worker.health_port):
            environment["RESILIENCE_WORKER__HEALTH_PORT"] = str(port + index)
        command = [sys.executable, "-m", "resilience", "worker", *self._arguments]
        return subprocess.Popen(command, env=environment)
