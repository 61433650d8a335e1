"""A transaction that commits once, by writing a receipt along with the work. It knows no driver."""

from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from resilience.errors import Permanent
from resilience.policy.faults import sqlstate
from resilience.postgres import schema
from resilience.postgres.link import SAVEPOINT, Borrowed, Link
from resilience.postgres.transaction_locks import TransactionLock

MAX_KEY = 2000
_PRUNE_EVERY = 60.0
_PRUNE_AT_ONCE = 1000

# A held cursor is run when its transaction commits, so until we close it no COMMIT can succeed.
# Closing it also proves that the transaction is still the one that claimed the key.
_CLAIM = """
    DECLARE resilience_guard CURSOR WITH HOLD FOR SELECT resilience.refuse_commit();
    SELECT {on_begin} set_config('resilience.claimant', current_setting('role'), true)
    WHERE coalesce({claims}) IS NULL;
"""
_HAS_CLAIMED = "SELECT WHERE current_setting('resilience.claimant', true) <> ''"
# The work may have taken a role with no rights on our table; deferred triggers need it back.
_AS_THE_CLAIMANT = """
    SELECT set_config('resilience.role', current_setting('role'), true); {user}
    SELECT set_config(
        'role', coalesce(nullif(current_setting('resilience.claimant'), ''), 'none'), true
    );
    {statement}; SELECT set_config('role', current_setting('resilience.role'), true);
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

_NOT_COMMITTED: dict[str | None, str] = {
    "25006": "the work made its transaction read-only, so its receipt can't be written; "
    "put SET TRANSACTION READ ONLY inside a savepoint",  # the claim could write, so it is no standby
    "34000": "the work ended its transaction, or sent CLOSE ALL, by itself",
}


class Receipts:
    """Writes, finds and prunes one database's receipts. One piece of work may go by several keys."""

    def __init__(self, retention: float) -> None:
        self._retention = retention
        self._next_prune = 0.0
        self._is_migrated = False
        self._changes_role = False
        """Whether some work has ended in a role that may not write a receipt."""

    async def migrate(self, link: Link) -> None:
        if not self._is_migrated:
            await schema.migrate(link, schema.WITHOUT_LIMITS)
            self._is_migrated = True

    async def commit_once(
        self,
        borrowed: Borrowed,
        keys: Sequence[str],
        work: Callable[[], Awaitable[str]],
        isolation: str | None = None,
        lock: TransactionLock | None = None,
    ) -> str:
        """Run `work`, which returns JSON, unless a key has a receipt. The caller rolls back."""
        link = borrowed.link
        await self.migrate(link)
        await self._prune(link)
        isolation = isolation or link.isolation
        begin = f"BEGIN ISOLATION LEVEL {isolation};" if isolation else "BEGIN;"
        while not await self._claim(link, keys, begin, borrowed.needs_savepoint, lock):
            await link.roll_back()
            if (stored := await self.look_up(link, keys)) is not None:
                return stored
        result = await work()
        await self._seal(link, keys, result, blindly=isolation != "read committed")
        return result

    async def look_up(self, link: Link, keys: Sequence[str]) -> str | None:
        return await link.fetch_alone(_CONFIRM.format(keys=", ".join(map(link.quote, keys))))

    async def await_rival(self, link: Link, keys: Sequence[str]) -> None:
        """Wait for a transaction that has claimed the keys to end, for up to 5 s."""
        await self._claim(link, keys, "BEGIN; SET LOCAL lock_timeout = '5s';")
        await link.roll_back()

    async def _claim(
        self,
        link: Link,
        keys: Sequence[str],
        begin: str,
        savepoint: bool = False,
        lock: TransactionLock | None = None,
    ) -> bool:
        """Begin a transaction. Returns whether every key is now its own."""
        claims = (f"resilience.claim({link.quote(key)}, {self._retention})" for key in keys)
        claim = _CLAIM.format(on_begin=link.on_begin, claims=", ".join(claims))
        if savepoint:
            claim += f"SAVEPOINT {SAVEPOINT};" + _HAS_CLAIMED * link.shows_only_last_result
        try:
            return await (lock.take(link, begin, claim) if lock else link.has_rows(begin + claim))
        except Exception as error:
            if sqlstate(error) != "40001":  # a rival committed after our snapshot was taken
                raise
            return False

    async def _prune(self, link: Link) -> None:
        if monotonic() >= self._next_prune:
            self._next_prune = monotonic() + min(_PRUNE_EVERY, self._retention)
            pruned = await link.fetch_alone(f"SELECT resilience.prune_receipts({_PRUNE_AT_ONCE})")
            if pruned == str(_PRUNE_AT_ONCE):
                self._next_prune = 0.0

    async def _seal(self, link: Link, keys: Sequence[str], result: str, *, blindly: bool) -> None:
        """Store the result, and commit."""
        quoted, literal = [link.quote(key) for key in keys], link.quote(result)
        if blindly:
            seal = _SEAL_BLINDLY.format(keys=", ".join(quoted), result=literal)
        else:
            seal = "SELECT " + ", ".join(f"resilience.seal({key}, {literal})" for key in quoted)
        first = "CLOSE resilience_guard;"
        try:
            if not self._changes_role:
                try:
                    return await link.commit(f"{first} SAVEPOINT resilience_seal; {seal};")
                except Exception as error:
                    if sqlstate(error) != "42501" or not link.in_transaction:
                        raise
                    self._changes_role, first = True, "ROLLBACK TO resilience_seal;"
            user = "SET LOCAL SESSION AUTHORIZATION DEFAULT;" * link.has_changed_user
            await link.commit(first + _AS_THE_CLAIMANT.format(user=user, statement=seal))
        except Exception as error:
            if reason := _NOT_COMMITTED.get(sqlstate(error)):
                raise Permanent(f"nothing was committed: {reason}") from None
            raise


def check_key(key: str) -> None:
    if not isinstance(key, str) or not 0 < len(key.encode()) <= MAX_KEY or "\0" in key:
        raise ValueError(f"a receipt's key is a string of 1 to {MAX_KEY} bytes, with no NUL")
