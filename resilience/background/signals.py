"""Cancels items when events of the caller's are set."""

import asyncio
import threading
from typing import Any, Protocol

from resilience.background.item import Item

INTERVAL = 0.05


class Signal(Protocol):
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
