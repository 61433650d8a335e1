"""A transaction that commits once, by writing a receipt along with the work."""

from collections.abc import Callable
from time import monotonic
from typing import Any, NoReturn

from psycopg import OperationalError
from psycopg.pq import TransactionStatus

from resilience.errors import Permanent
from resilience.postgres.session import Session
from resilience.twins import settle

LONGEST_KEY = 2000
_PRUNE_EVERY = 60.0
_PRUNE_AT_ONCE = 1000

# A held cursor is run when its transaction commits, so until we close it no COMMIT can succeed.
# Closing it also proves that the transaction is still the one that claimed the key.
_CLAIM = (
    "BEGIN; DECLARE resilience_guard CURSOR WITH HOLD FOR SELECT resilience.refuse_commit();"
    "SELECT resilience.claim({}, {})"
)
_SEAL = "CLOSE resilience_guard; SELECT resilience.seal({}, {}); COMMIT"
# A receipt can be visible though its commit never reached a synchronous standby, and would then be
# lost in a failover. Locking it writes to the log, so our own commit waits for the standby.
_CONFIRM = "SELECT result FROM resilience.receipts WHERE key = {} FOR KEY SHARE"


class CommitUnconfirmed(OperationalError):
    """The connection broke before the reply to COMMIT came."""


class Receipts:
    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._next_prune = 0.0

    async def commit_once(self, session: Session, key: str, work: Callable[[], Any]) -> str:
        """Run `work`, which returns JSON, unless `key` has a receipt. The caller rolls back."""
        await self._prune(session)
        literal = session.quote(key)
        stored = await session.ask(_CLAIM.format(literal, self._retention))
        if stored is not None:
            await session.run(f"CLOSE resilience_guard; {_CONFIRM.format(literal)}; COMMIT")
            return stored
        methods = vars(session.connection)
        methods.update(commit=_refuse, rollback=_refuse)
        try:
            result: str = await settle(work())
        finally:
            del methods["commit"], methods["rollback"]
        try:
            await session.run(_SEAL.format(literal, session.quote(result)))
        except OperationalError as error:
            if session.status in (TransactionStatus.ACTIVE, TransactionStatus.UNKNOWN):
                raise CommitUnconfirmed(f"the commit was not confirmed: {error}") from error
            raise
        return result

    async def look_up(self, session: Session, key: str) -> str | None:
        return await session.ask(_CONFIRM.format(session.quote(key)))

    async def _prune(self, session: Session) -> None:
        if monotonic() >= self._next_prune:
            self._next_prune = monotonic() + min(_PRUNE_EVERY, self._retention)
            pruned = await session.ask(f"SELECT resilience.prune_receipts({_PRUNE_AT_ONCE})")
            if pruned == str(_PRUNE_AT_ONCE):
                self._next_prune = 0.0


def check_key(key: str) -> None:
    if not isinstance(key, str) or not 0 < len(key.encode()) <= LONGEST_KEY or "\0" in key:
        raise ValueError(f"a receipt's key is a string of 1 to {LONGEST_KEY} bytes, with no NUL")


def _refuse() -> NoReturn:
    raise Permanent(
        "commit-once work must not commit or roll back by itself: return to commit, "
        "raise to roll back, and use connection.transaction() for a savepoint"
    )
