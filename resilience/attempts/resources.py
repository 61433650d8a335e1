"""A process's resources, and what it remembers about the work that has failed on them."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import cache
from math import inf
from time import monotonic

from resilience.attempts.resource import Limits, Resource
from resilience.settings import Settings
from resilience.telemetry import events

MAX_IDLE_KEYS = 5000
MAX_REMEMBERED = 50_000

type Use = tuple[str, str]
"""A resource's name, and its key or nothing."""


@dataclass
class Trouble:
    """What one piece of durable work has met in this process."""

    failures: int = 0
    """Those that spent a retry. Temporal's count of an activity's attempts has its waits too."""
    first_failure: float = inf
    failed_at: float = -inf
    """When it last found its resource unavailable."""
    refused_since: float = inf
    waits_for: Use | None = None
    """The resource of a function that it called."""


class Resources:
    """A resource that is well, and that nobody uses or waits for, takes no memory."""

    def __init__(self, settings: Settings, limits: Limits | None) -> None:
        self._table, self._limits = cache(settings.resource), limits
        self._live: dict[Use, Resource] = {}
        self._idle = OrderedDict[Use, None]()
        self._keys = Counter[str]()
        self._troubles = OrderedDict[str, Trouble]()
        self._swept_at = 0.0
        self._mutex = threading.Lock()

    def is_clear(self, name: str) -> bool:
        """Whether a call can go ahead, and need not report that it succeeded."""
        return name not in self._keys and not self._table(name).has_limits

    def open(self, use: Use) -> Resource:
        """The resource, which must be closed again."""
        table = self._table(use[0])
        with self._mutex:
            self._sweep()
            if (resource := self._live.get(use)) is None:
                resource = self._live[use] = Resource(*use, table, self._limits)
                self._keys[use[0]] += 1
            self._idle.pop(use, None)
            resource.users += 1
            return resource

    def close(self, resource: Resource) -> None:
        with self._mutex:
            resource.users -= 1
            if not resource.users:
                self._idle[use := (resource.name, resource.key)] = None
                if resource.can_be_forgotten():
                    self._forget(use)
                elif len(self._idle) > MAX_IDLE_KEYS:
                    self._forget(next(iter(self._idle)))

    @property
    def has_troubles(self) -> bool:
        return bool(self._troubles)

    def trouble_of(self, work: str) -> Trouble | None:
        return self._troubles.get(work)

    def remember(self, work: str) -> Trouble:
        with self._mutex:
            trouble = self._troubles.setdefault(work, Trouble())
            self._troubles.move_to_end(work)
            if len(self._troubles) > MAX_REMEMBERED:
                self._troubles.popitem(last=False)
            return trouble

    def forget(self, work: str) -> None:
        with self._mutex:
            self._troubles.pop(work, None)

    def _sweep(self) -> None:
        if monotonic() - self._swept_at > 5:
            self._swept_at = monotonic()
            for use in [use for use in self._idle if self._live[use].can_be_forgotten()]:
                self._forget(use)

    def _forget(self, use: Use) -> None:
        del self._idle[use]
        if self._live.pop(use).breaker.has_tripped:
            events.breaker_closed(use[0], None)
        self._keys[use[0]] -= 1
        if not self._keys[use[0]]:
            del self._keys[use[0]]
