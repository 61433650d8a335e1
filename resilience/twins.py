"""Lets sync and async twins share their logic.

The logic is written once, as a coroutine. The async twin awaits it. The sync twin gives it
blocking parts, so that it never suspends, and `run_blocking` runs it to its end with no event loop.
"""

from collections.abc import Awaitable, Coroutine
from contextlib import AbstractAsyncContextManager
from inspect import isawaitable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("async code was given to a blocking call; use the call's async twin")


async def settle(value: Awaitable[T] | T) -> T:
    """The result of a call that may have been sync or async."""
    return await value if isawaitable(value) else value


class Blocking(Generic[T]):
    """`with` for an async context manager that never suspends."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._context = context

    def __enter__(self) -> T:
        return run_blocking(self._context.__aenter__())

    def __exit__(self, *exc_info: Any) -> None:
        run_blocking(self._context.__aexit__(*exc_info))
