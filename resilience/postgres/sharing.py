"""Lets a lease's thread ping a connection whose holder is not running.

When some job blocks the event loop, the holder may be in the middle of a statement that the server has
long answered. The thread then reads that answer for it, and only then can it ping.
"""

import threading
from collections.abc import Callable, Generator
from typing import Any

from resilience._internal.contexts import context_manager
from resilience.postgres.psycopg_internals import READ, READ_OR_WRITE, Steps


class _Operation:
    """One of psycopg's operations, which either thread can advance."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.wanted: Any = None
        self.ending: BaseException | None = None

    def advance(self, ready: Any) -> None:
        if self.ending is None:
            try:
                self.wanted = self._steps.send(ready if self.wanted else None)
            except Exception as ending:
                self.ending = ending


class Sharing:
    """Gives one thread at a time the use of a libpq connection."""

    def __init__(self, has_input: Callable[[], bool]) -> None:
        self.is_over = False
        self._has_input = has_input
        self._mutex = threading.Lock()
        self._current: _Operation | None = None

    def steps(self, steps: Steps) -> Steps:
        """The holder's operation. It never blocks on the mutex, since it may be on an event loop."""
        self._current = operation = _Operation(steps)
        ready = None
        while True:
            if self._mutex.acquire(blocking=False):
                try:
                    operation.advance(ready)
                finally:
                    self._mutex.release()
            if isinstance(operation.ending, StopIteration):
                return operation.ending.value
            if operation.ending:
                raise operation.ending
            ready = yield operation.wanted or READ

    @context_manager
    def between_statements(self) -> Generator[bool]:
        """For the lease's thread. Yields False if the server has not answered the holder yet."""
        with self._mutex:
            operation = None if self.is_over else self._current
            while operation and operation.wanted and not operation.ending and self._has_input():
                operation.advance(READ_OR_WRITE)
            yield not (self.is_over or (operation and operation.wanted and not operation.ending))
