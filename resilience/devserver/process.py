"""Server processes that a terminal's Ctrl-C doesn't reach, and that don't outlive their owner."""

import fcntl
import os
import random
import socket
import subprocess
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from io import FileIO
from itertools import chain
from pathlib import Path
from signal import Signals
from time import monotonic, sleep
from typing import Any, ClassVar
from weakref import WeakSet

from resilience.errors import SetupError

LOOPBACK = "127.0.0.1"

# Below the range that kernels give to outgoing connections, which could take a port mid-restart.
_CANDIDATES = range(20_000, 32_000)


class Port:
    """A free TCP port, which no other `Port` in any process gets until this one is closed.

    The claim is a UDP socket with the same number: it leaves TCP alone, and dies with its owner.
    """

    def __init__(self, *preferred: int | None) -> None:
        for number in chain(filter(None, preferred), random.SystemRandom().sample(_CANDIDATES, 99)):
            self._claim = keep_from_forks(socket.socket(type=socket.SOCK_DGRAM))
            try:
                self._claim.bind((LOOPBACK, number))
                socket.create_server((LOOPBACK, number)).close()
            except OSError:
                self._claim.close()
            else:
                self.number = number
                return
        raise SetupError(f"Found no free port on {LOOPBACK}.")

    def close(self) -> None:
        self._claim.close()


_kept_from_forks: WeakSet[FileIO | socket.socket] = WeakSet()


def open_private(path: Path) -> FileIO:
    """Open `path` for reading and appending, with mode 0600."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    os.fchmod(descriptor, 0o600)
    return keep_from_forks(FileIO(descriptor, "r+"))


def try_lock(file: FileIO, timeout: float) -> bool:
    """Lock `file` until it is closed. False if somebody else held it for the whole timeout."""
    deadline = monotonic() + timeout
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if monotonic() >= deadline:
                return False
            sleep(0.01)
        else:
            return True


def keep_from_forks[File: (FileIO, socket.socket)](file: File) -> File:
    """Close `file` in forked children, which would hold its lock, pipe or port after we die."""
    _kept_from_forks.add(file)
    return file


def _close_inherited() -> None:
    for file in _kept_from_forks:
        file.close()


os.register_at_fork(after_in_child=_close_inherited)


_START_TIMEOUT = 90.0
_STOP_TIMEOUT = 20.0

# `read` returns when the owner's end of the pipe closes, however the owner died.
_WATCHDOG = 'read -r _; kill -s "$1" "$2"'


class TetheredProcess:
    """A child in its own session, which is sent `last_signal` if this process dies first."""

    def __init__(self, command: Sequence[str | Path], last_signal: Signals, **options: Any) -> None:
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, **{"cwd": "/", **options}
        )
        self.pid = self._child.pid
        read_end, write_end = os.pipe()
        self._tether = keep_from_forks(FileIO(write_end, "w"))
        with FileIO(read_end) as watched:
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "watchdog", last_signal.name[3:], str(self.pid)],
                stdin=watched,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        if self._child.poll() is None:
            return True
        self._untie()
        return False

    def wait(self) -> int:
        status = self._child.wait()
        self._untie()
        return status

    def end(self, *signals: Signals) -> None:
        """Send each signal in turn, and SIGKILL last, until the child has exited."""
        for signal in signals:
            self._child.send_signal(signal)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_STOP_TIMEOUT)
        self._child.kill()
        self.wait()

    def _untie(self) -> None:
        # The watchdog goes first, or it would signal a pid that may be somebody else's by now.
        self._watchdog.kill()
        self._watchdog.wait()
        self._tether.close()


def await_previous_run(folder: Path, name: str) -> FileIO:
    """Wait until every process of a server's previous run has gone, and return its lock."""
    lock = open_private(folder / f"{name}.lock")
    if not try_lock(lock, _STOP_TIMEOUT):
        lock.close()
        raise SetupError(f"A {name} server of an earlier run is still using {folder}; stop it.")
    return lock


class Server(ABC):
    """A server that keeps its data and log in a folder. Every method is safe to repeat."""

    name: ClassVar[str]
    _stop_signal: ClassVar[Signals]
    _crash_signal: ClassVar[Signals]

    def __init__(self, folder: Path) -> None:
        self.log = folder / f"{self.name}.log"
        self._folder = folder
        self._process: TetheredProcess | None = None
        self._changing = threading.RLock()

    @property
    def pid(self) -> int | None:
        """The id of the server's main process, or None while it is down."""
        process = self._process
        return process.pid if process and process.alive else None

    def start(self) -> None:
        """Return once the server serves; raise SetupError with the end of its log if it can't."""
        with self._changing:
            if self.pid:
                return
            self._process = self._launch()
            try:
                self._await_serving(self._process)
            except BaseException:
                self.crash()
                raise

    def stop(self) -> None:
        """Disconnect the clients and shut down cleanly."""
        self._end(self._stop_signal, self._crash_signal)

    def crash(self) -> None:
        """End the server at once, with no chance to tidy up."""
        self._end(self._crash_signal)

    def restart(self) -> None:
        with self._changing:
            self.stop()
            self.start()

    @abstractmethod
    def _launch(self) -> TetheredProcess: ...

    @abstractmethod
    def _is_serving(self) -> bool: ...

    def _spawn(self, command: Sequence[str | Path], **options: Any) -> TetheredProcess:
        # The child inherits the lock, which is thus held until the last of its processes exits.
        with await_previous_run(self._folder, self.name) as lock, open_private(self.log) as log:
            try:
                return TetheredProcess(
                    command,
                    self._crash_signal,
                    stdout=log,
                    stderr=log,
                    pass_fds=[lock.fileno()],
                    **options,
                )
            except OSError as error:
                raise SetupError(f"Could not run {command[0]}: {error}") from error

    def _await_serving(self, process: TetheredProcess) -> None:
        deadline = monotonic() + _START_TIMEOUT
        while process.alive:
            if self._is_serving():
                return
            if monotonic() > deadline:
                raise self._failure(f"was not ready after {_START_TIMEOUT:.0f} s")
            sleep(0.02)
        raise self._failure(f"exited with status {process.wait()} while starting")

    def _end(self, *signals: Signals) -> None:
        with self._changing:
            if self._process:
                self._process.end(*signals)
                self._process = None

    def _failure(self, what: str) -> SetupError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-15:])
        return SetupError(f"The local {self.name} server {what}. The end of {self.log}:\n{tail}")
