"""The nine instruments. Eight read plain counters, and only when an exporter asks."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from opentelemetry import metrics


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
