"""Work that has lost two workers is a suspect: it may be what killed them.

A worker runs one suspect at a time. A lost worker then counts only against the one that was running.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from time import monotonic

from temporalio import activity

from resilience.attempts.admission import FairQueue
from resilience.attempts.attempt import Attempt, Outcome, Proceed

MAX_WAIT = 600.0
"""Then a suspect runs beside the others, or long jobs could hold each other up for days."""


class Suspects:
    """One worker's place for a suspect."""

    def __init__(self) -> None:
        self._queue = FairQueue(1, "its turn among the jobs that have lost two workers")

    def places_for_this_activity(self) -> list[FairQueue]:
        info = activity.info()
        waited = (info.started_time - info.scheduled_time).total_seconds()
        return [self._queue] if waited < MAX_WAIT else []

    @asynccontextmanager
    async def turn(self, map_id: str) -> AsyncIterator[None]:
        """For a map's item, which waits in its shard."""
        has_place = await self._queue.acquire(map_id, monotonic(), MAX_WAIT)
        try:
            yield
        finally:
            if has_place:
                self._queue.release(map_id)


class BegunMark:
    """Shows in a suspect's heartbeat for as long as it has the place. `messages.had_begun` reads it."""

    def __init__(self, deliver_heartbeat: Callable[[], Awaitable[None]]) -> None:
        self.details: dict[str, bool] = {}
        self._deliver = deliver_heartbeat

    async def stage(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        self.details = {"begun": True}
        try:
            await self._deliver()
            return await proceed()
        finally:  # the next suspect may kill the worker before Temporal has this one's outcome
            self.details = {}
            await self._deliver()
