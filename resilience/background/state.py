"""Who waits, who runs and who is next. Any thread may call; no user code runs under the lock."""

import asyncio
import itertools
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol

from resilience.background.item import Item, State
from resilience.background.runner import Runner
from resilience.background.telemetry import Events, counters_for
from resilience.errors import QueueClosed, QueueFull

INTERVAL = 0.05


class Signal(Protocol):
    """Anything that can tell an item to stop, such as a `threading.Event`."""

    def is_set(self) -> bool: ...


class Signals:
    """Polls, since a `threading.Event` takes no callback. The timer runs only while it's needed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._items: dict[Signal, set[Item[Any]]] = {}
        self._polling = False

    def watch(self, item: Item[Any]) -> None:
        with self._lock:
            for signal in item._signals:
                self._items.setdefault(signal, set()).add(item)
            if not self._polling:
                self._polling = True
                self._loop.call_soon_threadsafe(self._poll)

    def forget(self, item: Item[Any]) -> None:
        with self._lock:
            for signal in item._signals:
                if items := self._items.get(signal):
                    items.discard(item)
                    if not items:
                        del self._items[signal]

    def _poll(self) -> None:
        with self._lock:
            fired = [self._items.pop(signal) for signal in list(self._items) if signal.is_set()]
            self._polling = bool(self._items)
            if self._polling:
                self._loop.call_later(INTERVAL, self._poll)
        for items in fired:
            for item in items:
                item.cancel()


class QueueState:
    """A queue's waiting and running items, behind one lock."""

    runner: Runner
    _signals: Signals

    def __init__(
        self, name: str, concurrency: int, max_size: int, run_cancelled: bool, events: Events
    ) -> None:
        self.name, self.concurrency, self.max_size = name, concurrency, max_size
        self.run_cancelled, self.events = run_cancelled, events
        self.counters = counters_for(name)
        self.ids = itertools.count(1)
        self.phase = "not open yet"
        self.size = 0
        self.active: set[Item[Any]] = set()
        self.drained: Future[None] = Future()
        self._lock = self.counters.lock
        self._waiting: deque[Item[Any]] = deque()  # cancelled ones too, until they are swept
        self._wanting_room: OrderedDict[Future[None], None] = OrderedDict()

    def open(self, loop: asyncio.AbstractEventLoop) -> None:
        if self.phase != "not open yet":
            raise RuntimeError(f"queue {self.name} is {self.phase}; a queue opens only once")
        self.runner, self._signals, self.phase = Runner(self, loop), Signals(loop), "open"

    def add(self, item: Item[Any]) -> None:
        announced = self.events.wanted or item._signals
        with self._lock:
            if self.phase != "open":
                raise QueueClosed(f"queue {self.name} is {self.phase}; submit inside `async with`")
            if self.size >= self.max_size:
                raise QueueFull(
                    f"queue {self.name} has {self.size} items waiting; "
                    "use put() to wait for room, or raise max_size"
                )
            self.size += 1
            self.counters.queued += 1
            starts = not announced and self._place(item)
        if announced:  # before any thread can take it
            item._context.run(self.events.emit, "enqueued", item)
            if item._signals:
                self._signals.watch(item)
            with self._lock:
                starts = self._place(item)
            if item._cancelled or self.phase == "closed":
                self.cancel(item)
        if starts:
            self.runner.launch(item)

    def begin(self, item: Item[Any], task: asyncio.Task[Any] | None) -> bool:
        """Whether an item that has a slot is to run."""
        if item._signals and item._must_stop():
            item._cancelled = True
        with self._lock:
            if item._cancelled and not self._runs_cancelled():
                return False
            item.state, item._task = "running", task
            self.counters.started += 1
        return True

    def settle(self, item: Item[Any], state: State) -> None:
        """Fix the outcome, after which a cancellation does nothing."""
        with self._lock:
            self._settle(item, state)

    def release(self, item: Item[Any]) -> Item[Any] | None:
        """Let go of an item that was settled or has returned. Gives the next_item to its slot."""
        if item._signals:
            self._signals.forget(item)
        item._args = item._kwargs = item._context = None
        with self._lock:
            if item.state == "running":
                self._settle(item, "succeeded")
            if item._waiters:
                for waiter in item._waiters:
                    _wake(waiter)
                item._waiters = ()
            if item in self.active:
                self.active.remove(item)
                while self._waiting:
                    next_item = self._waiting.popleft()
                    if next_item._is_waiting:
                        next_item._is_waiting = False
                        self.active.add(next_item)
                        self._dequeue()
                        return next_item
            if self.phase != "open":
                self._note_if_drained()
        return None

    def cancel(self, item: Item[Any]) -> bool:
        with self._lock:
            if item.done:
                return False
            repeated, item._cancelled, task = item._cancelled, True, item._task
            if dropped := item._is_waiting and not self._runs_cancelled():
                item._is_waiting = False
                self._dequeue()
                if len(self._waiting) > 2 * self.size:
                    self._waiting = deque(self._still_waiting())
                item.state = "cancelled"
        if dropped:
            if self.events.wanted:
                item._context.copy().run(self.events.emit, "dequeued", item)
            self.release(item)
        elif task and (not repeated or self.phase == "closed"):
            task.get_loop().call_soon_threadsafe(task.cancel)
        return True

    @contextmanager
    def waiter_for(self, item: Item[Any]) -> Iterator[Future[None]]:
        waiter: Future[None] = Future()
        with self._lock:
            if item.done:
                _wake(waiter)
            else:
                item._waiters += (waiter,)
        try:
            yield waiter
        finally:
            if item._waiters:
                with self._lock:
                    item._waiters = tuple(w for w in item._waiters if w is not waiter)

    @contextmanager
    def waiter_for_room(self) -> Iterator[Future[None]]:
        waiter: Future[None] = Future()
        with self._lock:
            if self.size < self.max_size or self.phase != "open":
                _wake(waiter)
            else:
                self._wanting_room[waiter] = None
        try:
            yield waiter
        except asyncio.CancelledError, KeyboardInterrupt:
            with self._lock:  # it may have been woken already, and must pass that on
                self._wanting_room.pop(waiter, None)
                self._offer_room()
            raise

    def stop_accepting(self) -> None:
        with self._lock:
            if self.phase != "closed":
                self.phase = "closing"
            while self._wanting_room:
                self._offer_room()
            self._note_if_drained()

    def abandon(self) -> None:
        with self._lock:
            if self.phase == "closed":
                return
            self.phase = "closed"
            waiting, running = self._still_waiting(), list(self.active)
            for item in waiting:
                item._cancelled = True
        for item in waiting + running:
            self.cancel(item)
        if waiting or running:
            self.events.abandoned(waiting, running)

    def _place(self, item: Item[Any]) -> bool:
        if len(self.active) >= self.concurrency:
            self._waiting.append(item)
            item._is_waiting = True
            return False
        self.active.add(item)
        self._dequeue()
        return True

    def _settle(self, item: Item[Any], state: State) -> None:
        if item.state == "running":
            self.counters.completed += 1
            if state == "failed":
                self.counters.failed += 1
            elif item._cancelled:
                state = "cancelled"
            elif state == "succeeded":
                self.counters.succeeded += 1
        item.state, item._task = state, None

    def _still_waiting(self) -> list[Item[Any]]:
        return [item for item in self._waiting if item._is_waiting]

    def _dequeue(self) -> None:
        self.size -= 1
        self.counters.dequeued += 1
        if self._wanting_room:
            self._offer_room()

    def _offer_room(self) -> None:
        if self._wanting_room:
            _wake(self._wanting_room.popitem(False)[0])

    def _runs_cancelled(self) -> bool:
        return self.run_cancelled and self.phase != "closed"

    def _note_if_drained(self) -> None:
        if not (self.size or self.active or self.drained.done()):
            _wake(self.drained)


def _wake(waiter: Future[None]) -> None:
    if waiter.set_running_or_notify_cancel():
        waiter.set_result(None)
