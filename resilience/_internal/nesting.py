"""What a retried call must know about the work inside it.

Each call collects the inner functions that use up their retries while it runs. In its further
attempts those run once each, so nested layers add up instead of multiplying. It also collects the
transactions that it sends statements in, since it must not send those twice.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from uuid import uuid4

from resilience._internal.contexts import context_manager

type Collected = dict[Any, Any]
"""An inner function with None, or `Statements` with their count before the call's first.

Under `OUTER` is what the call around this one has collected, and under `ID` the call's own id.
`MADE` and `USED` are for `same_in_each_attempt`.
"""
OUTER, ID, MADE, USED = "outer", "id", "made", "used"

collecting: ContextVar[Collected] = ContextVar("collecting")
_spent: ContextVar[frozenset[object]] = ContextVar("spent", default=frozenset())


def is_spent(function: object) -> bool:
    return function in _spent.get()


class Statements:
    """Counts the statements that stand in a transaction that was lent to users' code."""

    def __init__(self, is_open: Callable[[], bool]) -> None:
        self.count = 0
        self._is_open = is_open
        self._savepoints: list[int] = []

    def note(self, sql: object = "") -> None:
        """A savepoint's commands are followed, and are not counted themselves."""
        command = sql[:11].upper() if isinstance(sql, str) else ""
        if command.startswith("SAVEPOINT"):
            self._savepoints.append(self.count)
        elif command == "ROLLBACK TO":
            self.count = self._savepoints[-1] if self._savepoints else self.count
        elif command.startswith("RELEASE"):
            del self._savepoints[-1:]
        else:
            if (caller := collecting.get(None)) is not None:
                _note_use(caller, self, self.count)
            self.count += 1

    def stand_after(self, count: int) -> bool:
        """Whether the open transaction holds statements beyond the first `count`."""
        return self.count > count and self._is_open()


def _uses(collected: Collected) -> list[tuple[Statements, int]]:
    return [each for each in list(collected.items()) if isinstance(each[0], Statements)]


def left_statements_behind(collected: Collected) -> bool:
    """Whether the call's statements stand in a transaction that outlives it."""
    return any(statements.stand_after(count) for statements, count in _uses(collected))


def _note_use(collected: Collected, statements: Statements, count: int) -> None:
    if statements not in collected:
        for other, before in _uses(collected):  # or a long call would keep every transaction
            if not other.stand_after(before):
                collected.pop(other, None)
        collected[statements] = count


def tell_outer_layer(collected: Collected) -> None:
    outer = collecting.get({})
    for key, count in list(collected.items()):
        if count is None:
            outer[key] = None
        elif isinstance(key, Statements):
            _note_use(outer, key, count)


def outermost_id() -> str | None:
    """A random id of the outermost call that is running, which all of its attempts share."""
    if (collected := collecting.get(None)) is None:
        return None
    while OUTER in collected:
        collected = collected[OUTER]
    return str(collected.setdefault(ID, uuid4()))


def same_in_each_attempt(key: object, make: Callable[[], int]) -> int:
    """A new number for each request, but a call's further attempts get those of its first again."""

    def within(collected: Collected | None) -> int:
        if collected is None:
            return make()
        made = collected.setdefault(MADE, {}).setdefault(key, [])
        used = collected.setdefault(USED, {})
        index = used[key] = used.get(key, -1) + 1
        if index == len(made):
            made.append(within(collected.get(OUTER)))
        return int(made[index])

    return within(collecting.get(None))


@context_manager
def one_call() -> Generator[None]:
    """Have `outermost_id` answer in this block."""
    token = collecting.set(collecting.get({}))
    try:
        yield
    finally:
        with suppress(ValueError):  # the garbage collector closed us, in some other context
            collecting.reset(token)


class FurtherAttempt:
    """Surrounds each attempt of a call but its first."""

    def __init__(self, collected: Collected) -> None:
        self._collected = collected

    def __enter__(self) -> None:
        self._collected.pop(USED, None)
        self._collecting = collecting.set(self._collected)
        self._spent = _spent.set(_spent.get().union(self._collected))

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # the garbage collector closed us, in some other context
            _spent.reset(self._spent)
            collecting.reset(self._collecting)
        tell_outer_layer(self._collected)
