"""Runs items that have a slot: each async one in a task of its own, and sync ones on threads."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from threading import get_ident
from time import perf_counter
from types import CoroutineType
from typing import TYPE_CHECKING, Any

from resilience.background.item import Item, State, current
from resilience.background.telemetry import duration
from resilience.errors import ItemCancelled

if TYPE_CHECKING:
    from resilience.background.state import QueueState

type Begun = tuple[Coroutine[Any, Any, Any], float]


class Runner:
    """One queue's tasks and threads."""

    def __init__(self, queue: QueueState, loop: asyncio.AbstractEventLoop) -> None:
        self.loop_thread = get_ident()
        self.threads = ThreadPoolExecutor(queue.concurrency, f"background-{queue.name}")
        self._queue, self._events, self._loop = queue, queue.events, loop
        self._tasks: dict[Item[Any], asyncio.Task[None]] = {}  # the loop holds tasks only weakly

    def launch(self, item: Item[Any]) -> None:
        if not item._is_async:
            self.threads.submit(self._work, item)
        elif get_ident() != self.loop_thread:
            self._loop.call_soon_threadsafe(self.launch, item)
        else:  # not `create_task`: an eager task factory would run the item inside `submit`
            task = asyncio.Task(self._run_async(item), loop=self._loop, context=item._context)
            task.add_done_callback(self._relaunch, context=item._context)
            self._tasks[item] = task

    def _relaunch(self, task: asyncio.Task[None]) -> None:
        """Somebody cancelled a task before it started, as by cancelling all tasks."""
        self.launch(next(item for item, its in self._tasks.items() if its is task))

    async def _run_async(self, item: Item[Any]) -> None:
        task, started = self._tasks[item], 0.0
        task.remove_done_callback(self._relaunch)
        try:
            if item.state == "running":  # a thread began it, and got a coroutine
                (rest, started), item._result, item._task = item._result, None, task
                if item._cancelled and not self._queue.run_cancelled:
                    task.cancel()
                item._result = await rest
            elif self._begin(item, task):
                function, args, kwargs = item._function, item._args, item._kwargs
                started = perf_counter()
                item._result = await (function(*args, **kwargs) if kwargs else function(*args))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._end(item, started, error)
        else:
            self._end(item, started, None)
        del self._tasks[item]
        if next_item := self._queue.release(item):
            self.launch(next_item)
        if isinstance(item.error, KeyboardInterrupt):
            raise item.error

    def _work(self, item: Item[Any] | None) -> None:
        """Go from one sync item straight to the next, with no trip through the loop."""
        while item and not item._is_async:
            if begun := item._context.run(self._run_sync, item):
                item._is_async, item._result = True, begun
                self.launch(item)
                return
            item = self._queue.release(item)
        if item:
            self.launch(item)

    def _run_sync(self, item: Item[Any]) -> Begun | None:
        started = 0.0
        try:
            if self._begin(item, None):
                function, args, kwargs = item._function, item._args, item._kwargs
                started = perf_counter()
                result = function(*args, **kwargs) if kwargs else function(*args)
                if isinstance(result, CoroutineType):  # as `lambda: send(mail)` gives
                    return result, started
                item._result = result
        except BaseException as error:
            self._end(item, started, error)
        else:
            self._end(item, started, None)
        return None

    def _begin(self, item: Item[Any], task: asyncio.Task[None] | None) -> bool:
        current.set(item)
        if self._events.wanted:
            self._events.emit("dequeued", item)
        runs = self._queue.begin(item, task)
        if runs and self._events.wanted:
            self._events.emit("running", item)
        return runs

    def _end(self, item: Item[Any], started: float, error: BaseException | None) -> None:
        if item._signals and item._must_stop():
            item._cancelled = True
        if item.state == "waiting":
            self._queue.settle(item, "cancelled")
            return
        duration.record(perf_counter() - started, self._queue.counters.labels)
        if error is None and not self._events.wanted:
            return  # `release` settles it, which saves taking the lock twice
        state: State = "succeeded"
        if error is not None:
            if isinstance(error, asyncio.CancelledError) or (
                item._cancelled and isinstance(error, ItemCancelled)
            ):
                state = "cancelled"
            else:
                state, item.error = "failed", error
        self._queue.settle(item, state)
        if item.error is not None:
            self._events.failed(item, item.error)
        if self._events.wanted:
            self._events.emit("completed", item)
