"""Runs items that have a slot: async ones on worker tasks, sync ones on threads."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from threading import get_ident
from time import perf_counter
from types import CoroutineType, coroutine
from typing import TYPE_CHECKING, Any

from resilience.background.instruments import duration
from resilience.background.item import Item, State, current
from resilience.errors import ItemCancelled

if TYPE_CHECKING:
    from resilience.background.state import QueueState

Begun = tuple[Coroutine[Any, Any, Any], float]
Steps = Generator[Any, None, None]

ENDED = object()
TURN = 0.001  # how long items that never await may keep the loop from its other work


class Runner:
    def __init__(self, queue: "QueueState", loop: asyncio.AbstractEventLoop) -> None:
        self.loop_thread = get_ident()
        self.threads = ThreadPoolExecutor(queue.concurrency, f"background-{queue.name}")
        self._queue, self._events, self._loop = queue, queue.events, loop
        self._ready: deque[Item[Any]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        self._unstarted = 0

    def launch(self, item: Item[Any]) -> None:
        if not item._is_async:
            self.threads.submit(self._work, item)
            return
        self._ready.append(item)
        if get_ident() != self.loop_thread:
            self._loop.call_soon_threadsafe(self._hire, 1)
        elif not self._unstarted:
            self._hire(1)

    def _hire(self, wanted: int) -> None:
        for _ in range(wanted - self._unstarted):
            self._unstarted += 1
            # Not `create_task`: an eager task factory would run items inside `submit`.
            task = asyncio.Task(self._work_async(), loop=self._loop, context=Context())
            task.add_done_callback(self._replace)
            self._tasks.add(task)

    def _replace(self, task: "asyncio.Task[None]") -> None:
        """Somebody cancelled a worker before it started, as by cancelling all tasks."""
        self._tasks.discard(task)
        self._unstarted -= 1
        self._hire(min(len(self._ready), 1))

    async def _work_async(self) -> None:
        """Go from one async item to the next, since a task costs more than the rest of an item."""
        self._unstarted -= 1
        task: Any = asyncio.current_task()
        task.remove_done_callback(self._replace)
        ready, release, turn_ends = self._ready, self._queue.release, perf_counter() + TURN
        while ready:
            item = ready.popleft()
            steps = self._run_async(item, task)
            awaited = item._context.run(next, steps, ENDED)
            if awaited is not ENDED:
                if ready:
                    self._hire(len(ready))
                await _resume(steps, awaited, item._context)
                turn_ends = perf_counter() + TURN
            if next_item := release(item):
                if next_item._is_async:
                    ready.append(next_item)
                else:
                    self.launch(next_item)
            if item.error is not None and isinstance(item.error, KeyboardInterrupt):
                raise item.error
            # A cancellation that was meant for one item must not reach the next.
            if item._cancelled or task.cancelling() or perf_counter() > turn_ends:
                self._hire(min(len(ready), 1))
                break
        self._tasks.discard(task)

    @coroutine
    def _run_async(self, item: Item[Any], task: "asyncio.Task[None]") -> Steps:
        started = 0.0
        try:
            if item.state == "running":  # a thread began it, and got a coroutine
                (rest, started), item._result, item._task = item._result, None, task
                if item._cancelled and not self._queue.run_cancelled:
                    task.cancel()
                item._result = yield from rest
            elif self._begin(item, task):
                function, args, kwargs = item._function, item._args, item._kwargs
                started = perf_counter()
                item._result = yield from function(*args, **kwargs) if kwargs else function(*args)
        except GeneratorExit:
            raise
        except BaseException as error:
            self._end(item, started, error)
        else:
            self._end(item, started, None)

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

    def _begin(self, item: Item[Any], task: "asyncio.Task[None] | None") -> bool:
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


@coroutine
def _resume(steps: Steps, awaited: object, context: Context) -> Steps:
    """Await the rest of `steps`, taking each in the item's context rather than the task's."""
    while awaited is not ENDED:
        try:
            yield awaited
        except GeneratorExit:
            raise
        except BaseException as error:
            thrown = error
        else:
            awaited = context.run(next, steps, ENDED)
            continue
        try:
            awaited = context.run(steps.throw, thrown)
        except StopIteration:
            return
