"""Lets sync and async twins share their logic.

The logic is written once, as a coroutine. The async twin awaits it. The sync twin gives it
blocking parts, so that it never suspends, and `run_blocking` runs it to its end with no event loop.
"""

import asyncio
import ctypes
import threading
import time
from collections import deque
from collections.abc import Awaitable, Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from inspect import isawaitable
from math import inf
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_SLICE = 0.05
"""The longest that a thread blocks at a time: Temporal can't cancel one in the middle of a wait."""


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


async def pause(seconds: float, *, is_async: bool) -> None:
    if is_async:
        await asyncio.sleep(seconds)
        return
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _SLICE))


def interrupt(thread: int, error: type[BaseException] | None) -> None:
    """Raise `error` in a thread between two bytecodes, as Temporal does; None takes it back."""
    pending = ctypes.py_object(error) if error else None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), pending)


class Gate:
    """A first-come, first-served semaphore, for threads or for tasks."""

    def __init__(self, places: int, *, is_async: bool) -> None:
        self._free = places
        self._is_async = is_async
        self._queue: deque[asyncio.Event | threading.Event] = deque()
        self._mutex = threading.Lock()

    async def enter(self, timeout: float = inf) -> bool:
        """Take a place. False if none came free in time."""
        with self._mutex:
            if self._free > 0:
                self._free -= 1
                return True
            turn = asyncio.Event() if self._is_async else threading.Event()
            self._queue.append(turn)
        try:
            await _wait(turn, timeout)
        except BaseException:
            if self._stop_waiting(turn):
                self.leave()
            raise
        return self._stop_waiting(turn)

    def push_in(self) -> None:
        """Take a place even if none is free."""
        with self._mutex:
            self._free -= 1

    def leave(self) -> None:
        with self._mutex:
            if self._queue and self._free >= 0:
                self._queue.popleft().set()
            else:
                self._free += 1

    def _stop_waiting(self, turn: asyncio.Event | threading.Event) -> bool:
        with self._mutex:
            if not turn.is_set():
                self._queue.remove(turn)
            return turn.is_set()


async def _wait(event: asyncio.Event | threading.Event, timeout: float) -> None:
    if isinstance(event, asyncio.Event):
        with suppress(TimeoutError):
            async with asyncio.timeout(None if timeout == inf else timeout):
                await event.wait()
        return
    deadline = time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0 and not event.wait(min(left, _SLICE)):
        pass


class Blocking(Generic[T]):
    """`with` for an async context manager that never suspends."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._context = context

    def __enter__(self) -> T:
        return run_blocking(self._context.__aenter__())

    def __exit__(self, *exc_info: Any) -> None:
        run_blocking(self._context.__aexit__(*exc_info))
