"""Files that only their owner may read, and locks on them."""

import fcntl
import os
from io import FileIO
from pathlib import Path
from socket import socket
from time import monotonic, sleep
from typing import TypeVar
from weakref import WeakSet

_File = TypeVar("_File", FileIO, socket)

_kept_from_forks: WeakSet[FileIO | socket] = WeakSet()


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


def keep_from_forks(file: _File) -> _File:
    """Close `file` in forked children, which would hold its lock, pipe or port after we die."""
    _kept_from_forks.add(file)
    return file


def _close_inherited() -> None:
    for file in _kept_from_forks:
        file.close()


os.register_at_fork(after_in_child=_close_inherited)
