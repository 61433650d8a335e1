"""One piece of work, as its submitter and the hooks see it."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from resilience.errors import ItemCancelled

if TYPE_CHECKING:
    from resilience.background.state import QueueState, Signal

State = Literal["waiting", "running", "succeeded", "failed", "cancelled"]

current: ContextVar[Item[Any] | None] = ContextVar("resilience_background_item", default=None)


class Item[T]:
    """A call that was submitted to a `BackgroundQueue`. Await it for its result or its error."""

    __slots__ = (
        "_args",
        "_cancelled",
        "_context",
        "_function",
        "_is_async",
        "_is_waiting",
        "_kwargs",
        "_queue",
        "_result",
        "_signals",
        "_task",
        "_waiters",
        "error",
        "id",
        "state",
    )

    def __init__(
        self,
        queue: "QueueState",  # noqa: UP037 (or `inspect.signature` would raise)
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_async: bool,
        signals: "tuple[Signal, ...]",  # noqa: UP037
    ) -> None:
        self.id = next(queue.ids)
        """Its number in its queue."""
        self.state: State = "waiting"
        """"waiting", "running", "succeeded", "failed" or "cancelled"."""
        self.error: BaseException | None = None
        """What it raised, if it failed."""
        self._queue = queue
        self._function = function
        self._args: Any = args
        self._kwargs: Any = kwargs or None
        self._is_waiting = False
        self._context: Any = copy_context()
        self._is_async = is_async
        self._signals = signals
        self._cancelled = False
        self._result: Any = None
        self._task: asyncio.Task[Any] | None = None
        self._waiters: tuple[Future[None], ...] = ()

    def __repr__(self) -> str:
        return f"<Item {self.id} {self.name} {self.state}>"

    @property
    def name(self) -> str:
        """The name of its function."""
        function = self._function
        while isinstance(function, partial):
            function = function.func
        return getattr(function, "__qualname__", type(function).__name__)

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self.state not in ("waiting", "running")

    def cancel(self) -> bool:
        """Ask the item to stop, from any thread. False if it has finished already."""
        return self._queue.cancel(self)

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done:
            with self._queue.waiter_for(self) as finished:
                yield from asyncio.wrap_future(finished).__await__()
        if self.error is not None:
            raise self.error
        if self.state == "cancelled":
            raise ItemCancelled(f"item {self.id} ({self.name}) was cancelled")
        result: T = self._result
        return result

    def _must_stop(self) -> bool:
        return self._cancelled or any(signal.is_set() for signal in self._signals)
