"""What the receipt protocol needs from a connection, whichever driver made it."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from psycopg import OperationalError

# DISCARD ALL, spelled out so that it can share a round trip with COMMIT. It then also reaches the
# right backend through a transaction-mode pooler. Cached plans are harmless, and are kept.
RESET = (
    "SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; CLOSE ALL; DEALLOCATE ALL;"
    "UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES; SELECT pg_advisory_unlock_all()"
)
READ_COMMITTED = "BEGIN ISOLATION LEVEL READ COMMITTED"

DATABASE = "SELECT current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())"
"""Tells a database from its copies and standbys, with no privilege."""

SAVEPOINT = "resilience_work"
"""Stands in for the start of an ORM's own transaction."""


class CommitUnconfirmed(OperationalError):
    """The connection broke before the reply to COMMIT came."""


class Link(Protocol):
    """Our own statements on a connection. On a sync one, its coroutines never suspend."""

    @property
    def isolation(self) -> str | None:
        """The level that a transaction has by default here, if that is known."""

    @property
    def on_begin(self) -> str:
        """Calls of `set_config` that each transaction begins with, each followed by a comma."""

    @property
    def has_changed_user(self) -> bool:
        """Whether the work may have sent SET SESSION AUTHORIZATION."""

    @property
    def shows_only_last_result(self) -> bool:
        """Whether the query that `has_rows` is asked about must be the last statement."""

    @property
    def is_lost(self) -> bool: ...

    @property
    def in_transaction(self) -> bool: ...

    def quote(self, text: str) -> str: ...

    async def run(self, sql: str) -> object:
        """Run statements, in one round trip."""

    async def has_rows(self, sql: str) -> bool:
        """Run statements. Returns whether the last query found a row."""

    async def fetch_alone(self, query: str) -> str | None:
        """One value, from a READ COMMITTED transaction of its own."""

    async def commit(self, first: str) -> None:
        """Run the statements `first`, commit, and reset the session."""

    async def roll_back(self) -> None: ...

    def cancel(self) -> None:
        """Ask the server to stop the running statement. It blocks, and is for sync connections."""

    def cut(self) -> None:
        """End the session, and make whatever uses the connection fail."""


@dataclass
class Borrowed:
    """A connection that an adapter has borrowed for one transaction."""

    link: Link
    lend: Callable[[], AbstractAsyncContextManager[Any]]
    """Gives users' code its `db`. Leaving the block flushes it, and then it can't be used."""
    needs_savepoint: bool = False
    on_commit: list[Callable[[], object]] = field(default_factory=list)
    """What the work has asked to have called once its transaction has committed."""
