"""Lends our connections to users' code, and takes them back for good.

A borrower gets a psycopg connection object of its own, around a libpq connection that we keep. When
the loan ends, the object is detached, so a task or thread that still has it can never send another
statement. What psycopg keeps in the object, such as adapters and prepared statements, goes with it.
"""

import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Self

from psycopg import (
    AsyncConnection,
    Connection,
    InterfaceError,
    OperationalError,
    errors,
    pq,
)
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from resilience._internal.nesting import Statements
from resilience._internal.sync_bridge import run_blocking
from resilience.errors import Permanent
from resilience.postgres.link import READ_COMMITTED, RESET, CommitUnconfirmed
from resilience.postgres.psycopg_internals import (
    DETACHED,
    AnyConnection,
    Steps,
    forget_prepared,
    is_in_block,
    keep_prepared,
    lend,
    run_steps,
    send,
)
from resilience.postgres.raw import (
    ANSWER_TIMEOUT,
    CLEANUP_TIMEOUT,
    RawConnection,
    has_hung_up,
    socket_of,
)
from resilience.postgres.sharing import Sharing
from resilience.settings import current


class ConnectionReturned(Permanent, InterfaceError):
    """A connection was used after the attempt or the block that borrowed it had ended."""

    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "this connection can't be used: the attempt or the block that it was given to has "
            "ended. Wait for every task and thread that uses it, and don't keep it"
        )


def still_in_use() -> Permanent:
    return Permanent(
        "nothing was committed: the work ended while a task, a thread or a stream that it "
        "began was still using its connection; wait for it first"
    )


@dataclass(frozen=True)
class Baseline:
    """The state that a connection had when it was opened, and is put back into after each loan."""

    is_direct: bool
    shares_backend: bool
    """Whether a pooler may give the backend to another client after each transaction."""
    is_read_committed: bool
    user: bytes | None
    reset: str
    server_timeouts: Mapping[str, str]
    client_timeout: int

    @classmethod
    def of(
        cls,
        session: RawConnection,
        is_direct: bool,
        is_read_committed: bool,
        settings: dict[str, str],
    ) -> Self:
        """`settings` are those that we or a pooler have SET, which RESET ALL would lose."""
        # SET is quicker, but would take a list for one item.
        again = [
            f"SET {name} = {value}"
            if name.isidentifier() and value.isdecimal() and value.isascii()
            else f"SELECT set_config({session.quote(name)}, {session.quote(value)}, false)"
            for name, value in settings.items()
        ]
        timeout = settings.get("tcp_user_timeout") if is_direct else None
        given = (o.val for o in session.pgconn.info if o.keyword == b"tcp_user_timeout")
        return cls(
            is_direct,
            not (is_direct or current().postgres.session_pooler),
            is_read_committed,
            session.pgconn.parameter_status(b"session_authorization"),
            "; ".join([RESET, *again]),
            {"tcp_user_timeout": timeout} if timeout else {},
            int(next(given, None) or 0),
        )


class PooledConnection(RawConnection):
    """A connection that we opened. Users' code reaches it only through a `Loan`."""

    on_begin, shows_only_last_result = "", False

    def __init__(self, pgconn: PGconn, baseline: Baseline, *, is_async: bool) -> None:
        super().__init__(AsyncConnection(pgconn) if is_async else Connection(pgconn))
        self.baseline = baseline
        self.was_lent = False
        self.needs_reset = False
        self.is_for_lock = self.holds_lock = False
        """Whether the reset has to wait, since it would release a lock of ours."""
        self.sharing: Sharing | None = None
        self._status_before_ping: int | None = None
        self._timeouts = dict(baseline.server_timeouts)
        self._timeouts_suspended = False
        if not baseline.is_direct:  # many poolers lose a prepared statement between transactions
            self.connection.prepare_threshold = None

    @classmethod
    def taking_over(cls, connection: AnyConnection, baseline: Baseline, *, is_async: bool) -> Self:
        pgconn, connection.pgconn = connection.pgconn, DETACHED
        return cls(pgconn, baseline, is_async=is_async)

    def for_next_user(self, *, is_async: bool) -> PooledConnection:
        if not self.was_lent and is_async == self.is_async:
            return self
        successor = self.taking_over(self.connection, self.baseline, is_async=is_async)
        if not self.was_lent:  # so there has been no reset, and the server still has them
            keep_prepared(self.connection, successor.connection)
        return successor

    @property
    def isolation(self) -> str | None:
        return "read committed" if self.baseline.is_read_committed else None

    @property
    def has_changed_user(self) -> bool:
        return self.pgconn.parameter_status(b"session_authorization") != self.baseline.user

    @property
    def is_lost(self) -> bool:
        return self.connection.closed or has_hung_up(self.pgconn.socket)

    async def fetch_alone(self, query: str) -> str | None:
        return await self.fetch_value(f"{READ_COMMITTED}; {query}; COMMIT")

    async def commit(self, first: str = "") -> None:
        """Run the statements `first`, and commit. A reset that fails after that raises nothing."""
        reset = self._due_reset()
        try:
            results = await self.exchange(f"{first} COMMIT; {reset}")
        except OperationalError as error:
            if first and self.status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
                raise CommitUnconfirmed(f"the commit was not confirmed: {error}") from error
            raise
        tags = [result.command_status for result in results]
        if b"COMMIT" not in tags:
            self.raise_any(results)
            raise errors.InFailedSqlTransaction(
                "nothing was committed: a statement failed, and its error was swallowed"
            )
        if reset and results[-1].status != pq.ExecStatus.FATAL_ERROR:
            self._was_reset()

    async def roll_back(self) -> None:
        """Roll back what is open and, unless we hold a lock, undo what a borrower has set."""
        reset = self._due_reset()
        is_open = self.in_transaction or self.is_busy or self.has_uncommitted_work
        if is_open or reset:
            await self.run(f"{'ROLLBACK;' * is_open} {reset}", CLEANUP_TIMEOUT)
            # As psycopg's own rollback does: a table may have changed under a prepared statement.
            forget_prepared(self.connection)
        if reset:
            self._was_reset()

    async def roll_back_or_cut(self) -> None:
        """Roll back or, if that fails, end the session, which does just as well."""
        try:
            await self.roll_back()
        except errors.Error:
            self.cut()

    async def set_timeouts(self, timeouts: Mapping[str, str]) -> None:
        """Set timeouts on the server, which last until the reset."""
        self.needs_reset = True
        self._timeouts |= timeouts
        await self.run(_assignments(timeouts), ANSWER_TIMEOUT)

    def suspend_timeouts(self) -> str | None:
        """Turn our timeouts off for a COPY or a stream, and return the SQL that tells the server.

        Either end may then stop reading for as long as it likes, and we can't ping meanwhile.
        """
        self._timeouts_suspended = True
        self._set_client_timeout(0)
        if self._timeouts and self.status != TransactionStatus.INERROR:
            return "SELECT " + ", ".join(f"set_config('{n}', '0', false)" for n in self._timeouts)
        return None

    def shared(self, steps: Steps) -> Steps:
        return self.sharing.steps(steps) if self.sharing else steps

    @property
    def status(self) -> int:
        """As it was before a ping that is under way."""
        status = self.pgconn.transaction_status
        if status != TransactionStatus.ACTIVE:
            return status
        before = self._status_before_ping
        return self.pgconn.transaction_status if before is None else before

    def ping(self, timeout: float) -> None:
        """Make a round trip from a lease's thread, which leaves any transaction as it is."""
        assert self.sharing
        with self.sharing.between_statements() as is_free:
            status = self.status
            if not is_free or status == TransactionStatus.ACTIVE or self.pgconn.pipeline_status:
                return
            # Every ping sets suspended timeouts again, since a rollback undoes a SET.
            restore = self._timeouts_suspended and status != TransactionStatus.INERROR
            self._status_before_ping = status
            steps = self._exchange(_assignments(self._timeouts) * restore, monotonic() + timeout)
            try:
                self.raise_any(run_blocking(run_steps(steps, self.pgconn, is_async=False)))
            except errors.Error:
                if status == TransactionStatus.IDLE:
                    self.note_nothing_lost()
                self.cut()
                raise
            self._status_before_ping = None

    def close(self) -> None:
        if self._status_before_ping is None:
            super().close()
        else:  # another thread is inside libpq
            self.cut()

    def abandon(self, *, locked: bool = False) -> None:
        if self._status_before_ping is None:
            super().abandon(locked=locked)
        else:
            self.cut()

    def _due_reset(self) -> str:
        return self.baseline.reset if self.needs_reset and not self.holds_lock else ""

    def _was_reset(self) -> None:
        while self.pgconn.notifies():
            pass
        if self._timeouts_suspended:
            self._set_client_timeout(self.baseline.client_timeout)
        self.needs_reset = self._timeouts_suspended = False
        self._timeouts = dict(self.baseline.server_timeouts)

    def _set_client_timeout(self, milliseconds: int) -> None:
        if option := getattr(socket, "TCP_USER_TIMEOUT", None):
            with (
                suppress(OSError),
                socket_of(self.pgconn.socket) as wire,
            ):  # a unix socket has no such option
                wire.setsockopt(socket.IPPROTO_TCP, option, milliseconds)


def _assignments(settings: Mapping[str, str]) -> str:
    return "".join(f"SET {name} = '{value}';" for name, value in settings.items())


class _EndedLoan:
    """What a connection has in place of its loan, once that has ended."""

    def check(self) -> None:
        raise ConnectionReturned

    def on_statement(self) -> None:
        self.check()

    def on_command(self, command: bytes) -> None:
        self.check()


_ENDED = _EndedLoan()


class Loan:
    """One borrower's use of a session, from now until `end()` or the end of a `with` block."""

    def __init__(self, session: PooledConnection, *, counts: bool = True) -> None:
        """An ORM's adapter counts the statements itself, since it knows their savepoints."""
        self.session, pgconn = session, session.pgconn
        session.was_lent = session.needs_reset = True
        self._handlers = pgconn.notice_handler, pgconn.notify_handler
        self.connection = lent = lend(session.connection, self)
        self._statements = Statements(
            lambda: counts and lent.pgconn is not DETACHED and session.has_uncommitted_work
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        if self.connection.pgconn is not DETACHED:
            pgconn, self.connection.pgconn = self.connection.pgconn, DETACHED
            pgconn.notice_handler, pgconn.notify_handler = self._handlers
            self.connection.lender = _ENDED  # a cycle would leave both to the garbage collector

    def check(self) -> None:
        if self.connection.pgconn is DETACHED:
            raise ConnectionReturned

    def wrap(self, steps: Steps, *, is_streaming: bool) -> Steps:
        return self.session.shared(self._without_timeouts(steps) if is_streaming else steps)

    def _without_timeouts(self, steps: Steps) -> Steps:
        session = self.session
        if not session.pgconn.pipeline_status and (statement := session.suspend_timeouts()):
            session.raise_any((yield from send(session.pgconn, statement)))
        return (yield from steps)

    def on_statement(self) -> None:
        self._statements.note()

    def on_command(self, command: bytes) -> Steps | None:
        """Follow psycopg's own transaction commands. Returns what to run instead, if anything."""
        if command.startswith((b"SAVEPOINT", b"ROLLBACK TO", b"RELEASE")):
            self._statements.note(command[:11].decode("ascii", "replace"))
        elif command == b"COMMIT" and self.session.baseline.shares_backend:
            return None if self.session.pgconn.pipeline_status else self._commit_and_reset()
        return None

    def _commit_and_reset(self) -> Steps:
        """The backend goes to the pooler's next client as soon as this is answered."""
        results = yield from send(self.session.pgconn, f"COMMIT; {self.session.baseline.reset}")
        self.session.raise_any(results[:1])

    async def end_for_commit(self) -> None:
        """End the loan between two statements, and refuse to commit work that is half done."""
        session = self.session
        busy = session.is_busy
        idle = not busy or await session.lock_connection(ANSWER_TIMEOUT)
        self.end()
        if busy and idle:
            session.connection.lock.release()
        if not idle or is_in_block(self.connection):
            raise still_in_use()

    async def commit(self) -> None:
        """End the loan and commit, raising where psycopg would drop the work in silence."""
        await self.end_for_commit()
        session = self.session
        if session.may_have_lost_work and not self.connection.autocommit:
            raise OperationalError("nothing was committed: the connection was lost")
        if session.in_transaction or session.has_uncommitted_work:
            await session.commit()
