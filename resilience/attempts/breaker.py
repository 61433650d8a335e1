"""What a database outage means for an activity. No state passes from one attempt to the next."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Self

from resilience import settings
from resilience.attempts.admission import Calendar
from resilience.policy.faults import sqlstate
from resilience.policy.policy import Policy

if TYPE_CHECKING:
    from resilience.postgres.health import Watch

_CONTENTION = ("40001", "40P01", "55P03")


@dataclass(frozen=True)
class Outages:
    watch: "Watch"
    calendar: Calendar
    longest: float

    @classmethod
    def current(cls) -> Self | None:
        """None if the wait is off."""
        table = settings.current().postgres
        if not (table.url and table.outage_wait):
            return None
        from resilience.postgres.health import watch_on

        watch = watch_on(table.url.get_secret_value())
        return cls(watch, _calendar(watch), table.outage_wait)

    def hold(self) -> bool:
        """Whether the database is down, and still worth waiting for."""
        down_since = self.watch.down_since
        return down_since is not None and monotonic() - down_since < self.longest

    async def look_into(self, error: BaseException, *, is_async: bool) -> None:
        if sqlstate(error) not in _CONTENTION:
            await self.watch.look(is_async=is_async)

    def since_the_last(self, moment: float, *, unseen: bool) -> float:
        """How long before `moment` the last outage was over, and its last waiter due back.

        `unseen` says that there was one, though it may have ended before this process began.
        """
        began = self.watch.made if unseen else -inf
        return max(moment - max(self.watch.up_since, self.calendar.last, began), 0)


def attempt_by_the_clock(policy: Policy, error: BaseException, seconds: float, at_most: int) -> int:
    """The attempt that a job would be at, had it been failing for `seconds`.

    Waiting runs Temporal's count up, so after an outage the budget starts again, by the clock.
    """
    attempt = 1
    for delay in islice(policy.nominal_delays(error), at_most - 1):
        seconds -= max(delay, 1)  # a default server's timers take a second at least
        if seconds < 0:
            return attempt
        attempt += 1
    return at_most


@lru_cache(maxsize=1)
def _calendar(watch: "Watch") -> Calendar:
    return Calendar()
