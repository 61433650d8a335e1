"""A session-level advisory lock on the caller's connection."""

import math
import threading
from contextlib import suppress
from contextvars import ContextVar
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from psycopg import AsyncConnection, Connection, errors
from psycopg.pq import TransactionStatus

from resilience import settings
from resilience._internal.durations import DurationLike, format_duration, seconds
from resilience._internal.sync_bridge import FairSemaphore, run_blocking
from resilience.errors import LockTimeout, SetupError
from resilience.policy.faults import is_cancellation
from resilience.postgres.keys import LockKey, as_arguments, shown
from resilience.postgres.psycopg_internals import AnyConnection, is_in_block
from resilience.postgres.raw import ANSWER_TIMEOUT, CLEANUP_TIMEOUT, RawConnection
from resilience.telemetry import events

_REFUSALS: dict[str | None, tuple[type[Exception], str]] = {
    "pooler": (
        SetupError,
        "this connection goes through a pooler, and in transaction mode two clients could hold one "
        "advisory lock. Connect to PostgreSQL itself or, if the pooler is in session mode, set "
        "[postgres] session_pooler = true",
    ),
    "standby": (
        errors.ReadOnlySqlTransaction,
        "the server is a standby, and its advisory locks exclude nobody on the primary",
    ),
    "snapshot": (
        SetupError,
        "an advisory lock can't protect a REPEATABLE READ or SERIALIZABLE transaction that has "
        "already begun, since it would not see what the last holder committed. Take the lock "
        "before the transaction begins",
    ),
}

_turns: WeakValueDictionary[tuple[object, str], FairSemaphore] = WeakValueDictionary()
_turns_mutex = threading.Lock()
_held: ContextVar[tuple[AdvisoryLock, ...]] = ContextVar("held", default=())
"""The locks that this task or thread is inside, which it may take again."""


def advisory_lock(
    connection: AnyConnection,
    key: LockKey,
    *,
    timeout: DurationLike | None = None,
    shared: bool = False,
) -> AdvisoryLock:
    """Hold a PostgreSQL advisory lock for a `with` block (`async with` on an AsyncConnection).

    Raises `LockTimeout` if it isn't free within `timeout`; with none, it waits for as long as it
    takes. The release never raises and takes under 2 s: on a broken connection it logs a warning.
    Whenever the lock's state is in doubt, the connection is closed, which settles it.

    The lock lasts only as long as its connection, so it guards the work done on that connection.
    If the block ends well and leaves writes uncommitted, the lock stays until they are settled.
    It is refused on a standby, and in a REPEATABLE READ or SERIALIZABLE transaction that has begun.
    """
    if not isinstance(connection, Connection | AsyncConnection):
        raise TypeError(f"advisory_lock needs a psycopg 3 connection, not {type(connection)}")
    limit = math.inf if timeout is None else seconds(timeout)
    return AdvisoryLock(RawConnection(connection), key, limit, shared)


def timed_out(key: LockKey, timeout: float) -> LockTimeout:
    return LockTimeout(f"the lock {key!r} was not free within {format_duration(timeout)}")


class AdvisoryLock:
    """One key on one connection, as a context manager."""

    def __init__(self, session: RawConnection, key: LockKey, timeout: float, shared: bool) -> None:
        self._session = session
        self._key = key
        self._shared = shared
        self.turn: FairSemaphore | None = None
        self._has_savepoint = False
        self._timeout = timeout
        self._call = f"{'_shared' if shared else ''}({as_arguments(key)})"

    def __enter__(self) -> None:
        if self._session.is_async:
            raise TypeError("use `async with advisory_lock(...)` on an AsyncConnection")
        run_blocking(self._acquire_or_raise())

    def __exit__(self, kind: object, *_: Any) -> None:
        run_blocking(self.release(failed=kind is not None))

    async def __aenter__(self) -> None:
        if not self._session.is_async:
            raise TypeError("use `with advisory_lock(...)` on a Connection")
        await self._acquire_or_raise()

    async def __aexit__(self, kind: object, *_: Any) -> None:
        await self.release(failed=kind is not None)

    async def _acquire_or_raise(self) -> None:
        since, timeout = monotonic(), self._timeout
        acquired = await self._take_turn()
        try:
            self._timeout = max(timeout - (monotonic() - since), 0)
            acquired = acquired and await self.acquire()
        except BaseException:
            self._end_turn()
            raise
        finally:
            self._timeout = timeout
        events.lock_waited(since, acquired=acquired)
        if not acquired:
            self._end_turn()
            raise timed_out(self._key, timeout)

    async def _take_turn(self) -> bool:
        """Wait for other tasks and threads on this connection, which the server would let in."""
        name = (self._session.pgconn, self._call)
        with _turns_mutex:
            turn = _turns.setdefault(name, FairSemaphore(1))
        if self._shared or any(held.turn is turn for held in _held.get()):
            return True
        if not await turn.acquire(self._timeout, is_async=self._session.is_async):
            return False
        self.turn = turn
        _held.set((*_held.get(), self))
        return True

    def _end_turn(self) -> None:
        if turn := self.turn:
            self.turn = None
            _held.set(tuple(held for held in _held.get() if held.turn))
            turn.release()

    async def acquire(self) -> bool:
        """False if the time ran out."""
        session = self._session
        if session.pgconn.pipeline_status:
            raise errors.ProgrammingError("take the advisory lock outside the pipeline")
        # A statement in a failed transaction fails, and takes nothing: there is no doubt to settle.
        doubtful = session.status != TransactionStatus.INERROR
        try:
            answer = await self._try()
            if answer == "false" and self._timeout and await self._wait():
                answer = "true"
            # Inside `with connection.transaction()`, the caller may recover from a failure by
            # rolling back to a savepoint, so our release must not roll back further than this.
            self._has_savepoint = bool(answer == "true" and is_in_block(session.connection))
            if self._has_savepoint:
                await session.run("SAVEPOINT resilience_lock", ANSWER_TIMEOUT)
        except BaseException:
            if doubtful:
                session.abandon()
            raise
        if answer in _REFUSALS:
            kind, reason = _REFUSALS[answer]
            raise kind(reason)
        return answer == "true"

    async def _try(self) -> str | None:
        """Take the lock if it is free. Returns "true", "false" or a key of `_REFUSALS`."""
        session = self._session
        checks = "WHEN pg_is_in_recovery() THEN 'standby'"
        if session.status != TransactionStatus.IDLE:
            checks += " WHEN current_setting('transaction_isolation') !~ '^read' THEN 'snapshot'"
        attempt = f"ELSE pg_try_advisory_lock{self._call}::text END"
        # A pooler gives its client a backend id of its own.
        pooler = f"WHEN pg_backend_pid() <> {session.pgconn.backend_pid} THEN 'pooler'"
        answer = await session.fetch_value(
            f"SELECT CASE {checks} {pooler} {attempt}", ANSWER_TIMEOUT
        )
        if answer == "pooler" and settings.current().postgres.session_pooler:
            answer = await session.fetch_value(f"SELECT CASE {checks} {attempt}", ANSWER_TIMEOUT)
        return answer

    async def _wait(self) -> bool:
        """Queue for the lock. A session lock outlives the rollback that undoes our settings."""
        session = self._session
        if session.status == TransactionStatus.IDLE:
            begin, undo = "BEGIN", "ROLLBACK"
        else:
            begin, undo = "SAVEPOINT resilience", "ROLLBACK TO resilience; RELEASE resilience"
        deadline = monotonic() + self._timeout
        while (left := min(deadline - monotonic(), 3600)) > 0:
            try:
                await session.run(
                    f"{begin}; SET LOCAL statement_timeout = 0;"
                    f"SET LOCAL lock_timeout = {math.ceil(left * 1000)};"
                    # Without this, the backend of a cancelled waiter would stay in the queue.
                    "SELECT set_config('client_connection_check_interval', '250', true)"
                    " WHERE version() !~* 'windows|visual|mingw';"
                    f"SELECT pg_advisory_lock{self._call}; {undo}",
                    left + CLEANUP_TIMEOUT,
                )
            except errors.LockNotAvailable:
                # The lock may have been granted just as the time ran out.
                await session.run(
                    f"{undo}; {begin}; SET LOCAL client_min_messages = error;"
                    f"SELECT pg_advisory_unlock{self._call}; {undo}",
                    ANSWER_TIMEOUT,
                )
            else:
                return True
        return False

    async def release(self, *, failed: bool) -> None:
        try:
            held = await self._unlock(failed)
        except BaseException as error:
            self._session.abandon()
            if is_cancellation(error):
                raise
            events.release_failed(shown(self._key), error)
        else:
            if not held:
                events.lock_lost(shown(self._key), "something else had released it")
        finally:
            self._end_turn()

    async def _unlock(self, failed: bool) -> bool:
        session, unlock = self._session, f"SELECT pg_advisory_unlock{self._call}"
        release = "RELEASE resilience_lock;" if self._has_savepoint else ""
        if session.status == TransactionStatus.INERROR:
            # A failed transaction takes no statement. Step out of it, then fail it again, so that
            # its owner finds it as they left it and can't commit the rest of their work alone.
            deadline = monotonic() + CLEANUP_TIMEOUT
            step_out = (
                f"ROLLBACK TO resilience_lock; {release}" if release else "ROLLBACK AND CHAIN;"
            )
            held = await session.fetch_value(step_out + unlock, CLEANUP_TIMEOUT)
            with suppress(errors.InvalidSavepointSpecification):
                await session.run("RELEASE transaction_had_failed", deadline - monotonic())
            return held == "t"
        if session.status == TransactionStatus.INTRANS and not failed:
            # The next holder must see this one's writes, so the transaction inherits the lock.
            unlock = (
                f"SELECT pg_try_advisory_xact_lock{self._call}"
                f" WHERE pg_current_xact_id_if_assigned() IS NOT NULL; {unlock}"
            )
        return await session.fetch_value(release + unlock, CLEANUP_TIMEOUT) == "t"
