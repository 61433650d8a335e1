"""`BackgroundQueue`."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable
from threading import get_ident
from types import FunctionType
from typing import Any, Self, overload

from opentelemetry import context, trace

from resilience._internal.durations import DurationLike, seconds
from resilience.background.item import Item, current
from resilience.background.state import QueueState, Signal
from resilience.background.telemetry import Events, Hooks
from resilience.errors import QueueFull

type Async[**P, T] = Callable[P, Coroutine[Any, Any, T]]

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Submitter:
    """Submits items to a queue, with the stop signals that it was given."""

    def __init__(self, queue: QueueState, signals: tuple[Signal, ...], parent_span: bool) -> None:
        self._queue, self._signals, self._parent_span = queue, signals, parent_span

    def using(
        self, *, cancel_on: Iterable[Signal] = (), parent_span: bool | None = None
    ) -> Submitter:
        """The same queue, for items that any of the events `cancel_on` cancels."""
        signals = (*self._signals, *cancel_on)
        if not all(hasattr(signal, "is_set") for signal in signals):
            raise TypeError("cancel_on takes events, such as asyncio.Event or threading.Event")
        parent_span = self._parent_span if parent_span is None else parent_span
        return Submitter(self._queue, signals, parent_span)

    @overload
    def submit[**P, T](
        self, function: Async[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[T]: ...
    @overload
    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[T]: ...
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Item[Any]:
        """Queue a call, from any thread. Raises `QueueFull` or `QueueClosed`, and never waits."""
        # `inspect` costs as much as the rest of an item, so plain functions go around it.
        if type(function) is FunctionType and not function.__code__.co_flags & _GENERATOR:
            is_async = function.__code__.co_flags & inspect.CO_COROUTINE != 0
        else:
            is_async = _is_async(function)
        item: Item[Any] = Item(self._queue, function, args, kwargs, is_async, self._signals)
        if item._context and not self._parent_span and context.get_current():
            item._context.run(context.attach, trace.set_span_in_context(trace.INVALID_SPAN))
        self._queue.add(item)
        return item

    @overload
    async def put[**P, T](
        self, function: Async[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[T]: ...
    @overload
    async def put[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[T]: ...
    async def put(self, function: Any, /, *args: Any, **kwargs: Any) -> Item[Any]:
        """`submit`, but wait while the queue is full."""
        while True:
            try:
                return self.submit(function, *args, **kwargs)
            except QueueFull:
                with self._queue.waiter_for_room() as room:
                    await asyncio.wrap_future(room)

    def put_blocking[**P](
        self, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[Any]:
        """`put`, for a thread other than the loop's."""
        if self._queue.phase == "open" and get_ident() == self._queue.runner.loop_thread:
            raise RuntimeError("put_blocking() would stop the queue's own loop; await put()")
        while True:
            try:
                return self.submit(function, *args, **kwargs)
            except QueueFull:
                with self._queue.waiter_for_room() as room:
                    room.result()


def _is_async(function: object) -> bool:
    if not callable(function):
        raise TypeError(
            f"submit a function and its arguments, not a {type(function).__name__}: "
            "submit(send, mail)"
        )
    bodies = (function, type(function).__call__)
    if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in bodies):
        raise TypeError("nothing would consume this generator; submit a function that does")
    return any(map(inspect.iscoroutinefunction, bodies))


TIME_TO_STOP = 1.0


class BackgroundQueue(Submitter):
    """Runs calls in this process, in order, `concurrency` at a time. It is not durable.

    At most `max_size` items wait. Closing drains for `grace`, then cancels what is left.
    """

    def __init__(
        self,
        name: str = "default",
        *,
        concurrency: int = 10,
        max_size: int = 10_000,
        grace: DurationLike = "30s",
        run_cancelled: bool = False,
        parent_span: bool = False,
        hooks: Hooks | None = None,
        log_items: bool = False,
    ) -> None:
        for option, value in (("concurrency", concurrency), ("max_size", max_size)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{option} should be a whole number from 1 up, not {value!r}")
        try:
            self._grace = seconds(grace)
        except ValueError as error:
            raise ValueError(f"grace {error}") from None
        events = Events(name, hooks or {}, log_items)
        super().__init__(
            QueueState(name, concurrency, max_size, run_cancelled, events), (), parent_span
        )

    @property
    def size(self) -> int:
        """How many items wait."""
        return self._queue.size

    @staticmethod
    def cancelled() -> bool:
        """Whether the item that calls this was cancelled. Long sync work should ask often."""
        item = current.get()
        return item is not None and not item.done and item._must_stop()

    async def __aenter__(self) -> Self:
        self._queue.open(asyncio.get_running_loop())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        await self.close(0 if interrupted else None)

    async def close(self, grace: DurationLike | None = None) -> None:
        """Refuse new items, drain for `grace`, then cancel and log what is left."""
        queue, limit = self._queue, self._grace if grace is None else seconds(grace)
        if queue.phase in ("not open yet", "closed"):
            return
        queue.stop_accepting()
        drained = asyncio.wrap_future(queue.drained)
        try:
            if limit:
                await asyncio.wait([drained], timeout=limit)
        finally:
            queue.abandon()
            try:
                if not drained.done():
                    await asyncio.wait([drained], timeout=TIME_TO_STOP)
            finally:
                queue.events.stuck(list(queue.active))
                queue.runner.threads.shutdown(wait=False)
