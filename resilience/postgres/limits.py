"""The rates and places that all processes share. One thread and one connection serve a process."""

import atexit
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any
from uuid import uuid4

from resilience._internal.sync_bridge import run_blocking
from resilience.postgres import schema
from resilience.postgres.connecting import Server
from resilience.postgres.lending import PooledConnection
from resilience.postgres.link import READ_COMMITTED
from resilience.postgres.raw import ANSWER_TIMEOUT

type Query[T] = Callable[[PooledConnection], Awaitable[T]]

LEASE = 15
RENEW_EVERY = 3.0
MAX_IDLE = 15.0

_NOW = "extract(epoch FROM clock_timestamp())"
_RELEASE = "UPDATE resilience.limits SET holders = holders - {holder} WHERE name = {name}"
# In order of their names, so that two processes can't deadlock.
_RENEW = f"""
    INSERT INTO resilience.limits (name, holders, keep_until)
    SELECT name, jsonb_object_agg(holder, {_NOW} + {LEASE}), {_NOW} + {2 * LEASE}
    FROM (VALUES {{}}) AS held (name, holder) GROUP BY name ORDER BY name
    ON CONFLICT (name) DO UPDATE SET
        holders = limits.holders || excluded.holders,
        keep_until = greatest(limits.keep_until, excluded.keep_until)
"""
_PRUNE = f"""
    DELETE FROM resilience.limits WHERE name = ANY (ARRAY(
        SELECT name FROM resilience.limits
        WHERE greatest(keep_until, extract(epoch FROM pg_postmaster_start_time()) + {LEASE}) < {_NOW}
        LIMIT 20000 FOR UPDATE SKIP LOCKED
    ))
"""


class SharedLimits:
    """Queries run in the order in which they are asked for, so a release comes before the next take."""

    def __init__(self) -> None:
        self._server, self._process = Server(), uuid4().hex
        self._queries = SimpleQueue[tuple[Query[Any], Future[Any]]]()
        self._session: PooledConnection | None = None
        self._held: dict[str, str] = {}
        """The resource of each place that this process has."""
        self._unreleased: dict[str, str] = {}
        self._thread: threading.Thread | None = None
        self._mutex = threading.Lock()

    def take_place(self, name: str, size: int, holder: str) -> Future[bool]:
        async def take(session: PooledConnection) -> bool:
            arguments = f"{session.quote(name)}, {size}, '{holder}', '{self._process}', {LEASE}"
            self._unreleased[holder] = name  # if the answer is lost
            answer = await _fetch(
                session, f"SELECT resilience.take_place({arguments})", durably=True
            )
            del self._unreleased[holder]
            if answer == "t":
                self._held[holder] = name
            return answer == "t"

        return self._submit(take)

    def release_place(self, name: str, holder: str) -> None:
        """It never waits. If the server is down, the place is released when it is back."""

        async def release(session: PooledConnection) -> None:
            if holder in self._held or holder in self._unreleased:
                await self._release(session, name, holder)

        def keep_trying(future: Future[None]) -> None:
            if future.exception() and self._held.pop(holder, None):
                self._unreleased[holder] = name

        self._submit(release, keep_trying)

    def book_turns(
        self, name: str, step: float, count: int, ahead: float
    ) -> Future[tuple[bool, float]]:
        async def book(session: PooledConnection) -> tuple[bool, float]:
            arguments = f"{session.quote(name)}, {step}, {count}, {ahead}"
            wait = float(await _fetch(session, f"SELECT resilience.book_turns({arguments})") or 0)
            return wait <= ahead, monotonic() + wait

        return self._submit(book)

    def _submit[T](
        self, query: Query[T], when_done: Callable[[Future[T]], None] = lambda _: None
    ) -> Future[T]:
        future = Future[T]()
        future.add_done_callback(when_done)
        with self._mutex:
            self._queries.put((query, future))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="limits", daemon=True)
                self._thread.start()
                atexit.register(self._finish)
        return future

    def _finish(self) -> None:
        """A script that ends must not keep its places for the rest of their leases."""
        with suppress(Exception):
            self._submit(_nothing).result(2)

    def _serve(self) -> None:
        used_at = renewed_at = monotonic()
        while True:
            with suppress(Empty):
                self._answer(*self._queries.get(timeout=RENEW_EVERY / 3))
                used_at = monotonic()
            if monotonic() - renewed_at > RENEW_EVERY or (self._held and not self._session):
                renewed_at = monotonic()
                self._answer(self._renew, Future())
            with self._mutex:
                if monotonic() - used_at > MAX_IDLE and not self._held and self._queries.empty():
                    self._disconnect()
                    self._thread = None
                    self._unreleased.clear()  # their leases have run out
                    atexit.unregister(self._finish)
                    return

    def _answer(self, query: Query[Any], future: Future[Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(run_blocking(self._run(query)))
        except Exception as error:
            self._disconnect()
            future.set_exception(error)
            with suppress(Empty):  # or each would wait for its own timeout, one after another
                while True:
                    if (waiting := self._queries.get_nowait()[1]).set_running_or_notify_cancel():
                        waiting.set_exception(copy(error))

    async def _run[T](self, query: Query[T]) -> T:
        if self._session and self._session.is_lost:
            self._disconnect()
        if self._session is None:
            self._session = await self._server.connect(is_async=False)
            await schema.migrate(self._session, schema.WITH_LIMITS)
            await self._renew(self._session)
        return await query(self._session)

    async def _renew(self, session: PooledConnection) -> None:
        if self._held:
            rows = (f"({session.quote(name)}, '{holder}')" for holder, name in self._held.items())
            await _fetch(session, _RENEW.format(", ".join(rows)))
        for holder, name in list(self._unreleased.items()):
            await self._release(session, name, holder)
        await _fetch(session, _PRUNE)

    async def _release(self, session: PooledConnection, name: str, holder: str) -> None:
        await _fetch(session, _RELEASE.format(holder=f"'{holder}'", name=session.quote(name)))
        self._held.pop(holder, None)
        self._unreleased.pop(holder, None)

    def _disconnect(self) -> None:
        if self._session:
            self._session.close()
            self._session = None


async def _fetch(session: PooledConnection, query: str, *, durably: bool = False) -> str | None:
    """A crash may lose what is not written durably, and that lets nobody past a limit for long."""
    quickly = "" if durably else "SET LOCAL synchronous_commit = off;"
    return await session.fetch_value(f"{READ_COMMITTED}; {quickly} {query}; COMMIT", ANSWER_TIMEOUT)


async def _nothing(_: PooledConnection) -> None:
    """A query that shows that those before it have been answered."""
