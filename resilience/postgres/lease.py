"""Keeps a held lock alive, and notices when it is lost.

The server ends a session that has been idle for `LEASE` seconds, which frees the lock of a holder
that vanished. A live holder pings, and one that gets no answer knows before the server lets go.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Generator
from contextvars import copy_context

from psycopg import Error, ProgrammingError

from resilience._internal.contexts import context_manager
from resilience._internal.sync_bridge import interrupt
from resilience.errors import LockLost
from resilience.postgres.keys import LockKey, shown
from resilience.postgres.lending import ConnectionReturned, Loan, PooledConnection
from resilience.postgres.raw import ANSWER_TIMEOUT
from resilience.postgres.sharing import Sharing
from resilience.telemetry import events

LEASE = 10
PING_EVERY = 2.0
LOOK_EVERY = 0.1

TIMEOUTS = dict.fromkeys(
    ("idle_session_timeout", "idle_in_transaction_session_timeout"), f"{LEASE}s"
)


class LossInterrupt(BaseException):
    """Interrupts a thread that has lost its lock. `except Exception` and retries let it pass."""


class Lease:
    """A lock that is held, from the start of its block to the end."""

    def __init__(self, session: PooledConnection, key: LockKey, *, cancel_on_loss: bool) -> None:
        self.session = session
        self.loan = Loan(session)
        self.key = key
        self.lost = False
        self.interrupted = False
        self.on_loss: Callable[[], object] = lambda: None
        self._cancel_on_loss = cancel_on_loss
        self._ended = threading.Event()
        self._mutex = threading.Lock()
        self._in_once = threading.Lock()
        self._holder_task = asyncio.current_task() if session.is_async else None
        self._earlier_cancellations = self._holder_task.cancelling() if self._holder_task else 0
        self._holder_thread = threading.get_ident()
        self._sharing = session.sharing = Sharing(session.has_input)
        threading.Thread(target=copy_context().run, args=[self._keep], daemon=True).start()

    @context_manager
    def one_transaction(self) -> Generator[None]:
        """Reserve the connection for one `once`. A second would share its transaction."""
        if self._ended.is_set():
            raise ConnectionReturned("this lock can't be used: its block has ended")
        if not self._in_once.acquire(blocking=False):
            raise ProgrammingError("a lock runs one once() at a time; wait for the one before")
        try:
            yield
        finally:
            self._in_once.release()

    @property
    def is_in_use(self) -> bool:
        """Whether a `once` is running on the lock's connection."""
        return self._in_once.locked()

    def stop_interrupting(self) -> None:
        """From now on, a loss is only recorded."""
        with self._mutex:
            self._cancel_on_loss = False

    def end(self) -> bool:
        """The block is over. Returns whether we, and nobody else, had cancelled its task."""
        with self._mutex:
            self._sharing.is_over = True
            self._ended.set()
            if self.interrupted and self._holder_task:
                return self._holder_task.uncancel() <= self._earlier_cancellations
            if self.interrupted:
                interrupt(self._holder_thread, None)
            return False

    def error(self) -> LockLost:
        return LockLost(f"the lock {self.key!r} was lost with its connection")

    def _keep(self) -> None:
        """In a thread even for async code, so that a blocked event loop loses no lock."""
        session, next_ping = self.session, time.monotonic() + PING_EVERY
        try:
            while not self._ended.wait(LOOK_EVERY):
                session.check_open()
                if time.monotonic() >= next_ping:
                    next_ping = time.monotonic() + PING_EVERY
                    session.ping(ANSWER_TIMEOUT)
        except Error as error:
            if self._holder_task is None:
                self._lose(error)
            elif not (loop := self._holder_task.get_loop()).is_closed():
                loop.call_soon_threadsafe(self._lose, error)

    def _lose(self, error: Error) -> None:
        with self._mutex:
            if self._ended.is_set():
                return
            self.lost = True
            self.session.cut()
            events.lock_lost(shown(self.key), error)
            self.on_loss()
            if self._cancel_on_loss:
                self.interrupted = True
                if self._holder_task:
                    self._holder_task.cancel()
                else:
                    interrupt(self._holder_thread, LossInterrupt)
