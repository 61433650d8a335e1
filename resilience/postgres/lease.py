"""Keeps a held lock alive, and notices when it is lost.

The server ends a session that has been idle for `LEASE` seconds, which frees the lock of a holder
that vanished. A live holder pings, and one that gets no answer knows before the server lets go.
"""

import asyncio
import threading
from collections.abc import Callable
from contextvars import copy_context
from time import monotonic

from psycopg import Error

from resilience.errors import LockLost
from resilience.postgres.keys import LockKey, shown
from resilience.postgres.session import ANSWER_TIMEOUT, Session
from resilience.telemetry import locks as telemetry
from resilience.twins import interrupt, pause, run_blocking

LEASE = 10
PING_EVERY = 2.0
LOOK_EVERY = 0.1

BEGIN_LEASE = (
    f"SET idle_session_timeout = '{LEASE}s'; SET idle_in_transaction_session_timeout = '{LEASE}s'"
)
END_LEASE = "RESET idle_session_timeout; RESET idle_in_transaction_session_timeout"


class Lease:
    def __init__(self, session: Session, key: LockKey, *, cancel_on_loss: bool) -> None:
        self.session = session
        self.key = key
        self.lost = False
        self.on_loss: Callable[[], object] = lambda: None
        self._cancel_on_loss = cancel_on_loss
        self._cancelled = False
        self._ended = False
        self._mutex = threading.Lock()
        self._holder_task = asyncio.current_task() if session.is_async else None
        self._holder_thread = threading.get_ident()
        self._keeper: asyncio.Task[None] | None = None
        if session.is_async:
            self._keeper = asyncio.create_task(self._keep())
        else:
            keep = (run_blocking, self._keep())
            threading.Thread(target=copy_context().run, args=keep, daemon=True).start()

    def end(self) -> bool:
        """The body is over. Returns whether we, and nobody else, had cancelled it."""
        with self._mutex:
            self._ended = True
            if not self._cancelled:
                return False
            if self._holder_task:
                return self._holder_task.uncancel() == 0
            interrupt(self._holder_thread, None)
            return True

    def dismiss_keeper(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    def error(self) -> LockLost:
        return LockLost(f"the lock {self.key!r} was lost with its connection")

    async def _keep(self) -> None:
        session, next_ping = self.session, monotonic() + PING_EVERY
        try:
            while True:
                await pause(LOOK_EVERY, is_async=session.is_async)
                if self._ended:
                    return
                session.check_open()
                if monotonic() >= next_ping:
                    next_ping = monotonic() + PING_EVERY
                    await session.ping(ANSWER_TIMEOUT)
        except Error as error:
            self._lose(error)

    def _lose(self, error: Error) -> None:
        with self._mutex:
            if self._ended:
                return
            self.lost = True
            self.session.cut()
            telemetry.lost(shown(self.key), error)
            self.on_loss()
            if self._cancel_on_loss:
                self._cancelled = True
                if self._holder_task:
                    self._holder_task.cancel()
                else:
                    interrupt(self._holder_thread, LockLost)
