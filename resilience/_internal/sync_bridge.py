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
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, suppress
from inspect import isawaitable
from math import inf
from typing import Any

_SLICE = 0.05
"""The longest that a thread blocks at a time: Temporal can't cancel one in the middle of a wait."""


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise TypeError("async code was given to a blocking call; use the call's async twin")


async def maybe_await[T](value: Awaitable[T] | T) -> T:
    """The result of a call that may have been sync or async."""
    return await value if isawaitable(value) else value


async def pause(seconds: float, *, is_async: bool) -> None:
    if is_async:
        await asyncio.sleep(seconds)
        return
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, _SLICE))


async def await_future[T](future: Future[T], *, is_async: bool) -> T:
    """The result of another thread's work."""
    if is_async:
        return await asyncio.wrap_future(future)
    while not wait([future], _SLICE).done:
        pass
    return future.result()


def interrupt(thread: int, error: type[BaseException] | None) -> None:
    """Raise `error` in a thread between two bytecodes, as Temporal does; None takes it back."""
    pending = ctypes.py_object(error) if error else None
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), pending)


class FairSemaphore:
    """A first-come, first-served semaphore that threads and tasks can share."""

    def __init__(self, places: int) -> None:
        self.places = self._free = places
        self._queue: deque[Waiter] = deque()
        self._mutex = threading.Lock()

    @property
    def is_full(self) -> bool:
        return self._free <= 0

    async def acquire(self, timeout: float = inf, *, is_async: bool) -> bool:
        """Take a place. False if none came free in time."""
        with self._mutex:
            if self._free > 0:
                self._free -= 1
                return True
            waiter = Waiter(is_async)
            self._queue.append(waiter)
        try:
            await waiter.wait(timeout)
        except BaseException:
            if self._stop_waiting(waiter):
                self.release()
            raise
        return self._stop_waiting(waiter)

    def acquire_beyond_limit(self) -> None:
        """Take a place even if none is free."""
        with self._mutex:
            self._free -= 1

    def release(self) -> None:
        with self._mutex:
            while self._queue and self._free >= 0:
                if self._queue.popleft().admit():
                    return
            self._free += 1

    def _stop_waiting(self, waiter: Waiter) -> bool:
        with self._mutex:
            if not waiter.admitted and waiter in self._queue:
                self._queue.remove(waiter)
            return waiter.admitted


class Waiter:
    """A task or a thread in a queue, which any other can wake."""

    def __init__(self, is_async: bool) -> None:
        self.admitted = False
        self._loop = asyncio.get_running_loop() if is_async else None
        self._thread = threading.get_ident()
        self._event = asyncio.Event() if is_async else threading.Event()

    def admit(self) -> bool:
        """Wake the waiter. False if its event loop has closed."""
        if self._loop and self._loop.is_closed():
            return False
        self.admitted = True
        if self._loop and self._thread != threading.get_ident():
            self._loop.call_soon_threadsafe(self._event.set)
        else:
            self._event.set()
        return True

    def sleep_again(self) -> None:
        """Forget having been woken. Only the waiter itself calls this."""
        self._event.clear()

    async def wait(self, timeout: float) -> None:
        event = self._event
        if isinstance(event, asyncio.Event):
            with suppress(TimeoutError):
                async with asyncio.timeout(None if timeout == inf else timeout):
                    await event.wait()
            return
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0 and not event.wait(min(left, _SLICE)):
            pass


class Blocking[T]:
    """`with` for an async context manager that never suspends."""

    def __init__(self, context: AbstractAsyncContextManager[T]) -> None:
        self._context = context

    def __enter__(self) -> T:
        return run_blocking(self._context.__aenter__())

    def __exit__(self, *exc_info: Any) -> None:
        run_blocking(self._context.__aexit__(*exc_info))
