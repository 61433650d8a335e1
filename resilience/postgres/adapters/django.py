"""Django's own connections: looked after as in a request, and lent to `atomic` work."""

import os
import threading
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf
from time import monotonic
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections, reset_queries, transaction

from resilience._internal.contexts import async_context_manager
from resilience._internal.nesting import Statements
from resilience._internal.sync_bridge import FairSemaphore, run_blocking
from resilience.attempts.identity import on_waiting_for_a_job
from resilience.errors import Permanent
from resilience.postgres import schema
from resilience.postgres.adapters import in_django_test
from resilience.postgres.adapters.drivers import DriverLink, link_to
from resilience.postgres.connecting import says_full
from resilience.postgres.link import Borrowed
from resilience.postgres.pool import PoolTimeout


@dataclass(eq=False)
class _Scope:
    """One attempt's use of Django's connections."""

    budget: Budget
    timeout: float = inf
    pid: int = field(default_factory=os.getpid)
    needs_place: bool = True
    place: list[FairSemaphore] = field(default_factory=list)
    is_over: bool = False
    opened: dict[Any, tuple[int, float]] = field(default_factory=dict)
    """By Django's wrapper: the thread that it belongs to, and when its connection was made."""
    mutex: threading.Lock = field(default_factory=threading.Lock)

    def release_place(self) -> None:
        with suppress(IndexError):  # it has none, or another thread has just released it
            self.place.pop().release()


_scope: ContextVar[_Scope | None] = ContextVar("django_scope", default=None)


class Budget:
    """Lets `size` attempts at a time have connections, and keeps those that may persist.

    Django keeps a connection for each thread, and a worker has many more threads than that.
    """

    def __init__(self, size: int) -> None:
        self._places = FairSemaphore(size)
        self._idle = defaultdict[str, list[tuple[Any, float]]](list)

    def close(self) -> None:
        for idle in self._idle.values():
            while idle:
                idle.pop()[0].close()

    @async_context_manager
    async def attempt(self, *, is_async: bool) -> AsyncGenerator[None]:
        """What a request's start and end do. An async attempt's ORM calls get a thread of its own."""
        _watch_connecting()
        token = _scope.set(scope := _Scope(self))
        waiting = on_waiting_for_a_job.set(scope.release_place)
        try:
            async with AsyncExitStack() as stack:
                if is_async:
                    await stack.enter_async_context(ThreadSensitiveContext())
                else:
                    _close_old_connections()
                try:
                    yield
                finally:
                    if not is_async:
                        self._finish(scope)
                    elif scope.opened:
                        await sync_to_async(self._finish)(scope)
        finally:
            scope.is_over = True
            scope.release_place()
            on_waiting_for_a_job.reset(waiting)
            _scope.reset(token)

    def connect(self, scope: _Scope, wrapper: Any, connect: Callable[[], Any]) -> Any:
        with scope.mutex:
            if scope.needs_place:
                if not run_blocking(self._places.acquire(scope.timeout, is_async=False)):
                    raise PoolTimeout("all of Django's connections were in use")
                scope.needs_place = False
                scope.place.append(self._places)
                if scope.is_over:  # an async attempt was cancelled while its thread waited
                    scope.release_place()
                    raise PoolTimeout("the attempt has ended")
        connection, made_at = self._reuse(wrapper.alias) or (connect(), monotonic())
        scope.opened[wrapper] = threading.get_ident(), made_at
        # Django sets a connection up again at each use, unless it has a pool.
        run_blocking(link_to(connection).learn_baseline(is_blank=not _has_pool(wrapper)))
        return connection

    def give_back(self, scope: _Scope, wrapper: Any, *, is_reset: bool = False) -> None:
        _, made_at = scope.opened.pop(wrapper, (0, -inf))
        max_age = wrapper.settings_dict["CONN_MAX_AGE"]
        persists = monotonic() - made_at < (inf if max_age is None else max_age)
        if wrapper.connection is not None and (persists or _has_pool(wrapper)):
            link = link_to(wrapper.connection)
            try:
                if not is_reset:
                    run_blocking(link.roll_back())
                if (
                    persists
                    and wrapper.autocommit
                    and not (wrapper.in_atomic_block or link.is_lost)
                ):
                    self._idle[wrapper.alias].append((wrapper.connection, made_at))
                    wrapper.connection = None
            except Exception:
                link.cut()
        with suppress(Exception):
            wrapper.close()
        # An interruption can leave these behind, and Django would then never connect again.
        wrapper.connection, wrapper.in_atomic_block = None, False

    def _finish(self, scope: _Scope) -> None:
        for wrapper, (thread, _) in list(scope.opened.items()):
            if (
                thread == threading.get_ident()
            ):  # as in a request, other threads are their starter's
                self.give_back(scope, wrapper)
        _close_old_connections()

    def _reuse(self, alias: str) -> tuple[Any, float] | None:
        with suppress(IndexError):
            while link_to((found := self._idle[alias].pop())[0]).is_lost:
                found[0].close()
            return found
        return None


def _has_pool(wrapper: Any) -> bool:
    return bool(wrapper.settings_dict["OPTIONS"].get("pool"))


def _close_old_connections() -> None:
    """Not inside a test's transaction, which that would end."""
    reset_queries()
    if not any(each.in_atomic_block for each in connections.all(initialized_only=True)):
        close_old_connections()


@cache
def _watch_connecting() -> None:
    """Django has no hook before it connects. Outside an attempt, this changes nothing."""
    from django.db.backends.postgresql.base import DatabaseWrapper

    original = DatabaseWrapper.get_new_connection

    def get_new_connection(wrapper: Any, parameters: Any) -> Any:
        scope, connect = _scope.get(), partial(original, wrapper, parameters)
        if scope is None or scope.is_over or scope.pid != os.getpid():
            return connect()
        return scope.budget.connect(scope, wrapper, connect)

    DatabaseWrapper.get_new_connection = get_new_connection


def check_alias(alias: str) -> None:
    if alias not in connections.settings:
        raise ValueError(f"atomic names {alias!r}, which is not in Django's DATABASES")
    if connections[alias].vendor != "postgresql":
        raise ValueError(f"atomic needs PostgreSQL, and Django's database {alias!r} is not")


@async_context_manager
async def borrow(alias: str, timeout: float) -> AsyncGenerator[Borrowed]:
    scope, wrapper = _scope.get(), connections[alias]
    assert scope
    scope.budget.give_back(scope, wrapper)  # one that other code has left on this thread
    scope.timeout, is_reset = timeout, False
    try:
        while (
            link := _connect(wrapper)
        ).is_lost:  # Django's pool may keep one from before a restart
            scope.budget.give_back(scope, wrapper)
        scope.timeout, wrapper.connection.autocommit = inf, True
        on_commit: list[Callable[[], object]] = []
        try:
            yield Borrowed(link, partial(_lend, wrapper, link, on_commit), on_commit=on_commit)
            is_reset = True
        finally:
            if not is_reset:
                link.cut()
    finally:
        scope.timeout = inf
        scope.budget.give_back(scope, wrapper, is_reset=is_reset)


def _connect(wrapper: Any) -> DriverLink:
    try:
        wrapper.ensure_connection()
    except Exception as error:
        if says_full(error) or isinstance(error.__cause__, PoolTimeout):
            raise PoolTimeout("there was no room for another connection") from error
        raise
    return link_to(wrapper.connection)


@async_context_manager
async def _lend(wrapper: Any, link: DriverLink, on_commit: list[Any]) -> AsyncGenerator[None]:
    """Told that autocommit is off, `atomic` joins our transaction, and leaves its end to us."""
    statements = Statements(lambda: link.connection is wrapper.connection)

    def count(execute: Callable[..., Any], sql: str, *rest: Any) -> Any:
        statements.note(sql)
        return execute(sql, *rest)

    block = transaction.atomic(wrapper.alias, savepoint=False)
    block._from_testcase = True  # which lets `atomic(durable=True)` run inside it
    before, wrapper.autocommit = wrapper.autocommit, False
    wrapper.close_if_unusable_or_obsolete = lambda: None
    try:
        with wrapper.execute_wrapper(count), block:
            yield
            if wrapper.needs_rollback:
                raise Permanent(
                    "nothing was committed: the work called set_rollback(), or swallowed a database "
                    "error outside an atomic() block of its own"
                )
            on_commit += [callback for _, callback, *_ in wrapper.run_on_commit]
    finally:
        del wrapper.close_if_unusable_or_obsolete
        wrapper.autocommit, wrapper.run_on_commit = before, []


def call_atomically(
    alias: str, isolation: str | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """`atomic` work in a plain call, which has no receipt. It closes only a broken connection."""
    wrapper = connections[alias]
    if is_outermost := not wrapper.in_atomic_block:
        is_open = wrapper.connection is not None and wrapper.vendor == "postgresql"
        if is_open and link_to(wrapper.connection).is_lost:
            wrapper.close()
    block = transaction.atomic(alias)
    block._from_testcase = True
    with block:
        if isolation and is_outermost:
            with wrapper.cursor() as cursor:
                cursor.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        return function(*args, **kwargs)


async def prepare_test_database(wrapper: Any, *, emptied: bool = False) -> bool:
    """Under Django's test runner or pytest-django, no worker and no `[postgres] url` knows of it."""
    if not in_django_test() or wrapper.vendor != "postgresql":
        return False
    own = wrapper.copy()  # the test's transaction would take the schema with it
    try:
        await schema.migrate(link := _connect(own))
        if emptied:
            await link.run("DELETE FROM resilience.jobs; DELETE FROM resilience.receipts")
    finally:
        own.close()
    return True


@cache
def watch_test_databases() -> None:
    """Django sends this signal when it has made a test database, and when it has flushed one."""
    from django.db.models.signals import post_migrate

    def prepare(app_config: Any, using: str, **_: object) -> None:
        wrapper, apps = connections[using], app_config.apps.get_app_configs()
        name, test = wrapper.settings_dict["NAME"], wrapper.settings_dict["TEST"]
        is_for_tests = str(name).startswith(test["NAME"] or "test_")
        if is_for_tests and app_config is next(app for app in apps if app.models_module):
            run_blocking(prepare_test_database(wrapper, emptied=True))

    post_migrate.connect(prepare, weak=False)
