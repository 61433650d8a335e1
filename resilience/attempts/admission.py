"""Where an activity's attempt waits for the database, or is handed back if there is no seat."""

import random
import threading
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf
from time import monotonic

from temporalio import activity

from resilience._internal.sync_bridge import pause

RETURNS_PER_SECOND = 50
"""How fast handed-back attempts return: slow enough to leave the worker free for other jobs."""
SPREAD = 0.25
_HEARTBEAT_EVERY = 1.0

is_our_heartbeat = ContextVar("is_our_heartbeat", default=False)


@dataclass
class WaitingRoom:
    """One for each task queue and kind of activity, since threads are slots too."""

    is_async: bool
    slots: int | None = None
    """The worker's, if the plugin told us. Otherwise, it has at least as many as we have seen busy."""
    busiest: int = 2
    running: set[bytes] = field(default_factory=set)
    seated: set[bytes] = field(default_factory=set)

    @property
    def is_full(self) -> bool:
        return len(self.seated) >= ((self.slots or self.busiest) + 1) // 3

    def arrive(self, token: bytes) -> None:
        self.running.add(token)
        self.busiest = max(self.busiest, len(self.running))

    async def wait(
        self, info: activity.Info, held: Callable[[], bool], since: float, *, is_last: bool
    ) -> bool:
        """Wait while `held`. Returns whether this attempt can go on to run its body."""
        # A local activity can't heartbeat, and would hold up its workflow's task.
        if info.is_local or self.is_full:
            return False
        limit = info.start_to_close_timeout or info.schedule_to_close_timeout
        timeout = limit.total_seconds() if limit else inf
        # A heartbeat lets a cancellation in. An activity that has no heartbeat timeout expects none
        # in the middle of its body, so it runs either after no heartbeat or as a new attempt.
        heartbeats = bool(info.heartbeat_timeout) or not is_last
        self.seated.add(info.task_token)
        try:
            next_beat, every = 0.0, heartbeat_interval(info)
            while held():
                stopping = activity.is_worker_shutdown() or activity.is_cancelled()
                if stopping or monotonic() - since > 0.8 * timeout:
                    return False
                if heartbeats and monotonic() >= next_beat:
                    next_beat = monotonic() + every
                    _heartbeat(info)
                await pause(min(0.1, every), is_async=self.is_async)
        finally:
            self.seated.discard(info.task_token)
        await pause(random.uniform(0, min(SPREAD, every)), is_async=self.is_async)
        # The body may need its whole timeout, and the next attempt has a new one.
        return monotonic() - since < 0.1 * timeout and (bool(info.heartbeat_timeout) or is_last)


def _heartbeat(info: activity.Info) -> None:
    token = is_our_heartbeat.set(True)
    try:
        activity.heartbeat(*info.heartbeat_details)
    finally:
        is_our_heartbeat.reset(token)


def heartbeat_interval(info: activity.Info) -> float:
    timeout = info.heartbeat_timeout
    return min(timeout.total_seconds() / 3, _HEARTBEAT_EVERY) if timeout else _HEARTBEAT_EVERY


class Calendar:
    """Spaces out the returns of handed-back attempts, so their load is the same for any number."""

    def __init__(self) -> None:
        self.last = -inf
        self._mutex = threading.Lock()

    def book(self) -> float:
        """The delay until the next free moment."""
        with self._mutex:
            now = monotonic()
            self.last = max(self.last + 1 / RETURNS_PER_SECOND, now + 1)
            return self.last - now


rooms: dict[str, dict[bool, WaitingRoom]] = defaultdict(
    lambda: {is_async: WaitingRoom(is_async) for is_async in (True, False)}
)
