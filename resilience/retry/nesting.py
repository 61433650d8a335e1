"""Makes nested layers add up instead of multiplying.

Each call collects the inner functions that use up their retries while it runs. In its further
attempts those are spent, and run once each.
"""

from contextlib import suppress
from contextvars import ContextVar

from resilience.retry.guard import Guard

Exhausted = dict[Guard, None]  # a set, but `{}` is quicker to make than `set()`

collecting: ContextVar[Exhausted] = ContextVar("collecting")
_spent: ContextVar[frozenset[Guard]] = ContextVar("spent", default=frozenset())


def is_spent(guard: Guard) -> bool:
    return guard in _spent.get()


def tell_outer_layer(exhausted: Exhausted) -> None:
    collecting.get({}).update(exhausted)


class FurtherAttempt:
    """A class, since `@contextmanager` sets an attribute on the error, which may be frozen."""

    def __init__(self, exhausted: Exhausted) -> None:
        self._exhausted = exhausted

    def __enter__(self) -> None:
        self._collecting = collecting.set(self._exhausted)
        self._spent = _spent.set(_spent.get().union(self._exhausted))

    def __exit__(self, *_: object) -> None:
        with suppress(ValueError):  # the garbage collector closed us, in some other context
            _spent.reset(self._spent)
            collecting.reset(self._collecting)
        tell_outer_layer(self._exhausted)
