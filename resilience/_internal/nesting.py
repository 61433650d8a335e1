"""What a retried call must know about the work inside it.

Each call collects the inner functions that use up their retries while it runs. In its further
attempts those run once each, so nested layers add up instead of multiplying. It also collects the
transactions that it sends statements in, since it must not send those twice.
"""

from contextlib import suppress
from contextvars import ContextVar
from typing import Any

Collected = dict[Any, int | None]
"""An inner function with None, or a loan with its count of statements before the call's first."""

collecting: ContextVar[Collected] = ContextVar("collecting")
_spent: ContextVar[frozenset[object]] = ContextVar("spent", default=frozenset())


def is_spent(function: object) -> bool:
    return function in _spent.get()


def left_statements_behind(collected: Collected) -> bool:
    """Whether the call's statements stand in a transaction that outlives it."""
    return any(
        n is not None and loan.has_statements_after(n) for loan, n in list(collected.items())
    )


def note_loan(collected: Collected, loan: object, count: int) -> None:
    if loan not in collected:
        for other, before in list(collected.items()):  # or a long call would keep every loan
            if before is not None and not other.has_statements_after(before):
                collected.pop(other, None)
        collected[loan] = count


def tell_outer_layer(collected: Collected) -> None:
    outer = collecting.get({})
    for key, count in list(collected.items()):
        if count is None:
            outer[key] = None
        else:
            note_loan(outer, key, count)


class FurtherAttempt:
    """Surrounds each attempt of a call but its first."""

    def __init__(self, collected: Collected) -> None:
        self._collected = collected

    def __enter__(self) -> None:
        self._collecting = collecting.set(self._collected)
        self._spent = _spent.set(_spent.get().union(self._collected))

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # the garbage collector closed us, in some other context
            _spent.reset(self._spent)
            collecting.reset(self._collecting)
        tell_outer_layer(self._collected)
