"""A transaction that commits once, by writing a receipt along with the work."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NoReturn

from psycopg import OperationalError, errors
from psycopg.pq import TransactionStatus

from resilience._internal.sync_bridge import maybe_await
from resilience.errors import Permanent
from resilience.postgres.lending import Loan, PooledConnection
from resilience.postgres.psycopg_internals import AnyConnection

MAX_KEY = 2000
_PRUNE_EVERY = 60.0
_PRUNE_AT_ONCE = 1000

# A held cursor is run when its transaction commits, so until we close it no COMMIT can succeed.
# Closing it also proves that the transaction is still the one that claimed the key.
_CLAIM = (
    "BEGIN; DECLARE resilience_guard CURSOR WITH HOLD FOR SELECT resilience.refuse_commit();"
    "SELECT coalesce({claims}) IS NOT NULL"
)
# The work may have taken a role with no rights on our table; deferred triggers need it back.
_AS_OURSELVES = """
    SELECT set_config('resilience.role', current_setting('role'), true); {user}
    SET LOCAL role TO DEFAULT; {statement};
    SELECT set_config('role', current_setting('resilience.role'), true);
"""
# `resilience.seal` reads the table, and SERIALIZABLE would make unrelated work conflict over that.
# This reads nothing, but has to be planned each time.
_SEAL_BLINDLY = """
    INSERT INTO resilience.receipts SELECT unnest(ARRAY[{keys}]), {result}, now()
    ON CONFLICT (key) DO UPDATE SET result = excluded.result
"""
# A receipt can be visible though its commit never reached a synchronous standby, and would then be
# lost in a failover. Locking it writes to the log, so our own commit waits for the standby.
_CONFIRM = "SELECT result FROM resilience.receipts WHERE key IN ({keys}) FOR KEY SHARE"
_READ_COMMITTED = "BEGIN ISOLATION LEVEL READ COMMITTED; {}; COMMIT"


class CommitUnconfirmed(OperationalError):
    """The connection broke before the reply to COMMIT came."""


class Receipts:
    """Writes, finds and prunes receipts. One piece of work may go by several keys."""

    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._next_prune = 0.0

    async def commit_once(
        self, session: PooledConnection, keys: Sequence[str], work: Callable[[AnyConnection], Any]
    ) -> str:
        """Run `work`, which returns JSON, unless a key has a receipt. The caller rolls back."""
        await self._prune(session)
        while not await self._claim(session, keys):
            await session.roll_back()
            if (stored := await self.look_up(session, keys)) is not None:
                return stored
        with Loan(session) as loan:
            vars(loan.connection).update(commit=_refuse, rollback=_refuse)
            result: str = await maybe_await(work(loan.connection))
            await loan.end_for_commit()
        await _seal(session, keys, result)
        return result

    async def look_up(self, session: PooledConnection, keys: Sequence[str]) -> str | None:
        query = _CONFIRM.format(keys=", ".join(map(session.quote, keys)))
        return await session.fetch_value(_READ_COMMITTED.format(query))

    async def _claim(self, session: PooledConnection, keys: Sequence[str]) -> bool:
        """Begin a transaction. Returns whether every key is now its own."""
        claims = (f"resilience.claim({session.quote(key)}, {self._retention})" for key in keys)
        try:
            return await session.fetch_value(_CLAIM.format(claims=", ".join(claims))) == "f"
        except errors.SerializationFailure:  # a rival committed after our snapshot was taken
            return False

    async def _prune(self, session: PooledConnection) -> None:
        if monotonic() >= self._next_prune:
            self._next_prune = monotonic() + min(_PRUNE_EVERY, self._retention)
            prune = f"SELECT resilience.prune_receipts({_PRUNE_AT_ONCE})"
            if await session.fetch_value(_READ_COMMITTED.format(prune)) == str(_PRUNE_AT_ONCE):
                self._next_prune = 0.0


async def _seal(session: PooledConnection, keys: Sequence[str], result: str) -> None:
    """Store the result, and commit."""
    same_user = session.pgconn.parameter_status(b"session_authorization") == session.baseline.user
    user = "" if same_user else "SET LOCAL SESSION AUTHORIZATION DEFAULT;"
    quoted, literal = [session.quote(key) for key in keys], session.quote(result)
    if session.baseline.is_read_committed:
        seal = "SELECT " + ", ".join(f"resilience.seal({key}, {literal})" for key in quoted)
    else:
        seal = _SEAL_BLINDLY.format(keys=", ".join(quoted), result=literal)
    try:
        await session.commit(
            "CLOSE resilience_guard;" + _AS_OURSELVES.format(user=user, statement=seal)
        )
    except errors.ReadOnlySqlTransaction:  # the claim could write, so this is no standby
        raise Permanent(
            "nothing was committed: the work made its transaction read-only, so its receipt can't "
            "be written; put SET TRANSACTION READ ONLY inside `with connection.transaction()`"
        ) from None
    except errors.InvalidCursorName:
        raise Permanent(
            "nothing was committed: the work ended its transaction, or sent CLOSE ALL, by itself"
        ) from None
    except OperationalError as error:
        if session.status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
            raise CommitUnconfirmed(f"the commit was not confirmed: {error}") from error
        raise


def check_key(key: str) -> None:
    if not isinstance(key, str) or not 0 < len(key.encode()) <= MAX_KEY or "\0" in key:
        raise ValueError(f"a receipt's key is a string of 1 to {MAX_KEY} bytes, with no NUL")


def _refuse() -> NoReturn:
    raise Permanent(
        "commit-once work must not commit or roll back by itself: return to commit, "
        "raise to roll back, and use connection.transaction() for a savepoint"
    )
