"""An exclusive job's lock, held by its transaction. That works on any driver, and through a pooler.

We can't ping a connection that another driver owns, so the server can't tell a holder that is frozen
from one that waits. Instead each holder marks its transaction with a token, and while it lives, its
worker renews a lease for that token. Whoever waits for a lock ends the holders whose lease has run out.
"""

import random
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

from psycopg import Error

from resilience._internal.contexts import context_manager
from resilience._internal.sync_bridge import run_blocking
from resilience.policy.faults import sqlstate
from resilience.postgres.advisory import timed_out
from resilience.postgres.connecting import Server
from resilience.postgres.keys import LockKey, as_arguments, shown, spellings
from resilience.postgres.lending import PooledConnection
from resilience.postgres.link import READ_COMMITTED, Link
from resilience.telemetry import events

LEASE = 20
RENEW_EVERY = 2.0
TURN = 2.0
"""How long a waiter keeps a connection before those who want other keys have their turn."""

_MARK = 0x7265736C
_MARKS = f"""
    FROM pg_locks WHERE locktype = 'advisory' AND classid = {_MARK} AND objsubid = 2
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
"""
# A lease is a row among the receipts, which are pruned when they expire.
_RENEW = f"""
    WITH renewed AS (
        INSERT INTO resilience.receipts
        SELECT DISTINCT 'resilience.lease:' || objid, objid::text, now() + interval '{LEASE} s'
        {_MARKS} AND objid IN ({{}})
        ON CONFLICT (key) DO UPDATE SET expires_at = excluded.expires_at RETURNING result
    ) SELECT string_agg(result, ' ') FROM renewed
"""
# A role sees when another session's transaction began only if it may also end that session.
_END_FROZEN = f"""
    SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
    WHERE xact_start < now() - interval '{LEASE} s' AND pid IN (
        SELECT pid {_MARKS} AND NOT EXISTS (
            SELECT FROM resilience.receipts
            WHERE key = 'resilience.lease:' || objid AND expires_at > now()
        )
    )
"""


@dataclass(eq=False)
class TransactionLock:
    """One attempt's claim to a key."""

    key: LockKey
    timeout: float
    on_loss: Callable[[], object]
    """Called from another thread."""
    token: int = field(default_factory=lambda: random.SystemRandom().randrange(1, 2**31))

    async def take(self, link: Link, begin: str, rest: str) -> bool:
        """Run `begin` and `rest` with the lock held. Returns `link.has_rows` of them.

        A session lock bridges the start, so that the snapshot is taken after the last holder's
        commit. It all is one message, so a pooler gives the backend to nobody else in between.
        """
        keys, since = [as_arguments(each) for each in spellings(self.key)], monotonic()
        wait = "".join(f"SELECT pg_advisory_lock({key});" for key in keys)
        keep = "".join(f"pg_advisory_xact_lock({k}), pg_advisory_unlock({k}), " for k in keys)
        while True:
            turn = min(max(since + self.timeout - monotonic(), 0.001), TURN)
            try:
                found = await link.has_rows(
                    f"BEGIN; SET LOCAL statement_timeout = 0;"
                    f"SET LOCAL lock_timeout = {round(1000 * turn)}; {wait} ROLLBACK; {begin}"
                    f"SELECT {keep} pg_advisory_xact_lock_shared({_MARK}, {self.token}); {rest}"
                )
            except Exception as error:
                if sqlstate(error) != "55P03":
                    raise
            else:
                events.lock_waited(since, acquired=True)
                return found
            await link.roll_back()
            await end_frozen_holders(link)
            if monotonic() - since >= self.timeout:
                events.lock_waited(since, acquired=False)
                raise timed_out(self.key, self.timeout)


async def end_frozen_holders(link: Link) -> None:
    try:
        await link.fetch_alone(_END_FROZEN)
    except Exception as error:
        if sqlstate(error) not in ("42P01", "42501"):  # our tables are missing, or our rights
            raise
        await link.roll_back()


class Leases:
    """Renews the leases of one process's holders from a thread, and notices a lock that was lost."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._held: dict[TransactionLock, float] = {}
        self._is_running = False
        self._mutex = threading.Lock()

    @context_manager
    def renewing(self, lock: TransactionLock) -> Generator[None]:
        with self._mutex:
            self._held[lock] = monotonic()
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._keep_renewing, name="leases", daemon=True).start()
        try:
            yield
        finally:
            with self._mutex:
                self._held.pop(lock, None)

    def _keep_renewing(self) -> None:
        session, is_needed = None, True
        while is_needed:
            time.sleep(RENEW_EVERY)
            with self._mutex:
                self._is_running = is_needed = bool(self._held)
                due = [k for k, since in self._held.items() if monotonic() - since > RENEW_EVERY]
            with suppress(Error):  # the next round has a new connection
                if due:
                    session = session or run_blocking(self._server.connect(is_async=False))
                    run_blocking(self._renew(session, due))
                    continue
            if session:
                session.close()
                session = None

    async def _renew(self, session: PooledConnection, locks: list[TransactionLock]) -> None:
        renew = _RENEW.format(", ".join(str(lock.token) for lock in locks))
        # A renewal must not wait for a synchronous standby, and a lost one does no harm.
        sql = f"{READ_COMMITTED}; SET LOCAL synchronous_commit = off; {renew}; COMMIT"
        held = (await session.fetch_value(sql, LEASE / 2) or "").split()
        for lock in locks:
            with self._mutex:
                if str(lock.token) not in held and lock in self._held:
                    del self._held[lock]
                    events.lock_lost(shown(lock.key), "its transaction has ended")
                    lock.on_loss()
