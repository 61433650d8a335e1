"""The ways to hand work to a queue."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable
from threading import get_ident
from types import FunctionType
from typing import Any, ParamSpec, TypeVar, overload

from opentelemetry import context, trace

from resilience.background.item import Item
from resilience.background.line import Line
from resilience.background.signals import Signal
from resilience.errors import QueueFull

P = ParamSpec("P")
T = TypeVar("T")
Async = Callable[P, Coroutine[Any, Any, T]]

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class Submitter:
    def __init__(self, line: Line, signals: tuple[Signal, ...], parent_span: bool) -> None:
        self._line, self._signals, self._parent_span = line, signals, parent_span

    def using(
        self, *, cancel_on: Iterable[Signal] = (), parent_span: bool | None = None
    ) -> "Submitter":
        """The same queue, for items that any of the events `cancel_on` cancels."""
        signals = (*self._signals, *cancel_on)
        if not all(hasattr(signal, "is_set") for signal in signals):
            raise TypeError("cancel_on takes events, such as asyncio.Event or threading.Event")
        parent_span = self._parent_span if parent_span is None else parent_span
        return Submitter(self._line, signals, parent_span)

    @overload
    def submit(self, function: Async[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Item[T]: ...
    @overload
    def submit(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Item[T]: ...
    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Item[Any]:
        """Queue a call, from any thread. Raises `QueueFull` or `QueueClosed`, and never waits."""
        # `inspect` costs as much as the rest of an item, so plain functions go around it.
        if type(function) is FunctionType and not function.__code__.co_flags & _GENERATOR:
            is_async = function.__code__.co_flags & inspect.CO_COROUTINE != 0
        else:
            is_async = _is_async(function)
        item: Item[Any] = Item(self._line, function, args, kwargs, is_async, self._signals)
        if item._context and not self._parent_span and context.get_current():
            item._context.run(context.attach, trace.set_span_in_context(trace.INVALID_SPAN))
        self._line.add(item)
        return item

    @overload
    async def put(self, function: Async[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Item[T]: ...
    @overload
    async def put(
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[T]: ...
    async def put(self, function: Any, /, *args: Any, **kwargs: Any) -> Item[Any]:
        """`submit`, but wait while the queue is full."""
        while True:
            try:
                return self.submit(function, *args, **kwargs)
            except QueueFull:
                with self._line.waiter_for_room() as room:
                    await asyncio.wrap_future(room)

    def put_blocking(
        self, function: Callable[P, Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> Item[Any]:
        """`put`, for a thread other than the loop's."""
        if self._line.phase == "open" and get_ident() == self._line.runner.loop_thread:
            raise RuntimeError("put_blocking() would stop the queue's own loop; await put()")
        while True:
            try:
                return self.submit(function, *args, **kwargs)
            except QueueFull:
                with self._line.waiter_for_room() as room:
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
