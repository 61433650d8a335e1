"""How the work on the outbox's table goes on through an outage, and logs that once."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from resilience.policy.faults import is_transient
from resilience.telemetry import log
from resilience.telemetry.redaction import Redacted

PAUSE = 0.5


class Retrying:
    """Repeats steps until they succeed. Of a run of failures, in any of them, it logs the first."""

    def __init__(self) -> None:
        self._failing: set[object] = set()

    async def once[T](self, step: Callable[[], Awaitable[T]]) -> T:
        """Raises the step's error, after a pause."""
        try:
            answer = await step()
        except Exception as error:
            if not self._failing:
                report_delay(error)
            self._failing.add(step)
            await asyncio.sleep(PAUSE)
            raise
        self._failing.discard(step)
        return answer

    async def until_done[T](self, step: Callable[[], Awaitable[T]]) -> T:
        while True:
            with suppress(Exception):
                return await self.once(step)


def report_delay(error: Exception) -> None:
    report, shown = log.warning if is_transient(error) else log.error, Redacted.of(error)
    report("outbox.delayed", error_type=shown.type, error=shown.message)
