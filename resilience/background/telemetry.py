"""Tells hooks, the log and the metrics what happens to a queue's items.

Eight of the nine instruments read plain counters, and only when an exporter asks.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

from opentelemetry import metrics

from resilience.background.item import Item
from resilience.telemetry import log
from resilience.telemetry.redaction import Redacted

Event = Literal["enqueued", "dequeued", "running", "completed", "failed"]
Hooks = Mapping[Event, Callable[[Item[Any]], object]]


class Events:
    """A queue's hooks and log events."""

    def __init__(self, queue: str, hooks: Hooks, log_items: bool) -> None:
        for event, hook in hooks.items():
            if event not in get_args(Event):
                raise ValueError(f"{event!r} is not an event; use {', '.join(get_args(Event))}")
            if not callable(hook) or inspect.iscoroutinefunction(hook):
                raise TypeError(f"the {event} hook must be a plain function, not {hook!r}")
        self._queue, self._hooks, self._log_items = queue, dict(hooks), log_items
        self.wanted = bool(hooks) or log_items

    def emit(self, event: Event, item: Item[Any]) -> None:
        if self._log_items:
            log.debug(f"background.{event}", **self._fields(item), state=item.state)
        self._call_hook(event, item)

    def failed(self, item: Item[Any], error: BaseException) -> None:
        log.error("background.failed", **self._fields(item), **_described(error, item))
        self._call_hook("failed", item)

    def abandoned(self, waiting: list[Item[Any]], running: list[Item[Any]]) -> None:
        log.warning(
            "background.abandoned",
            queue=self._queue,
            waiting=len(waiting),
            running=len(running),
            functions=dict(Counter(item.name for item in waiting + running).most_common(20)),
        )

    def stuck(self, items: list[Item[Any]]) -> None:
        for item in items:
            log.warning("background.stuck", **self._fields(item))

    def _call_hook(self, event: Event, item: Item[Any]) -> None:
        if hook := self._hooks.get(event):
            try:
                hook(item)
            except BaseException as error:  # even SystemExit would cost the queue a slot
                fields = self._fields(item) | _described(error, item)
                log.error("background.hook_failed", hook=event, **fields)

    def _fields(self, item: Item[Any]) -> dict[str, Any]:
        return {"queue": self._queue, "item": item.id, "function": item.name}


def _described(error: BaseException, item: Item[Any]) -> dict[str, Any]:
    function, arguments = item._function, [item._args, item._kwargs]
    while isinstance(function, partial):
        arguments += [function.args, function.keywords]
        function = function.func
    redacted = Redacted.of(error, arguments)
    return {"error_type": redacted.type, "error": redacted.message, "exception": redacted.render()}


@dataclass(slots=True)
class Counters:
    """The counts of all queues of one name, which outlive them, and the lock that guards them."""

    labels: dict[str, str]
    lock: threading.Lock = field(default_factory=threading.Lock)
    queued: int = 0
    dequeued: int = 0
    started: int = 0
    completed: int = 0
    succeeded: int = 0
    failed: int = 0

    @property
    def running(self) -> int:
        return self.started - self.completed

    @property
    def size(self) -> int:
        return self.queued - self.dequeued


_counters: dict[str, Counters] = {}


def counters_for(name: str) -> Counters:
    return _counters.setdefault(name, Counters({"queue": name}))


def _reader(count: str) -> Callable[[metrics.CallbackOptions], list[metrics.Observation]]:
    def read(counters: Counters) -> metrics.Observation:
        with counters.lock:
            return metrics.Observation(getattr(counters, count), counters.labels)

    return lambda _: [read(counters) for counters in list(_counters.values())]


_meter = metrics.get_meter("resilience")
for _create, _count, _description in (
    (_meter.create_observable_counter, "queued", "Items accepted"),
    (_meter.create_observable_counter, "dequeued", "Items that left the queue, to run or not"),
    (_meter.create_observable_counter, "started", "Items that began to run"),
    (_meter.create_observable_counter, "completed", "Items that ran and ended, in any way"),
    (_meter.create_observable_counter, "succeeded", "Items that returned"),
    (_meter.create_observable_counter, "failed", "Items that raised an error"),
    (_meter.create_observable_up_down_counter, "running", "Items running"),
    (_meter.create_observable_up_down_counter, "size", "Items waiting"),
):
    _create(f"resilience.background.{_count}", [_reader(_count)], "{item}", _description)

duration = _meter.create_histogram(
    "resilience.background.duration",
    "s",
    "How long items ran",
    explicit_bucket_boundaries_advisory=[0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600],
)
