"""How fast one process may call a resource that states no rate. It learns that from the refusals."""

from collections import deque
from collections.abc import Callable
from math import inf
from time import monotonic

MAX_PAUSE = 86400.0
"""The longest Retry-After that is honoured."""
MIN_PACE, FIRST_PACE = 0.2, 8.0
SLOW_TO = 0.85
WINDOW = 2.0
FORGET_AFTER = 120.0
RAMP = 3.0
"""After an outage the pace starts at `FIRST_PACE`, and rises fourfold each second for this long."""
CATCH_UP = 0.05
"""A call that was late lets the next come sooner, by up to this much."""


class Throttle:
    """A pace that drops below what the resource accepts when it refuses, and rises with each success.

    It does no I/O, and reads only the clock that it is given.
    """

    def __init__(self, clock: Callable[[], float] = monotonic) -> None:
        self._clock = clock
        self.paused_until = -inf
        self.refused_since: float | None = None
        """The time of the first refusal since the last success."""
        self._pace = inf
        self._ceiling = 0.0
        """What the resource was accepting when it last refused."""
        self._slowed_at = self._next_at = self._recovered_at = -inf
        self._successes = deque[float]()
        self._watched_since = clock()

    @property
    def pace(self) -> float:
        """Calls a second. It is infinite while nothing has been refused for a while."""
        now = self._clock()
        learnt = self._pace if now - max(self._slowed_at, self.paused_until) < FORGET_AFTER else inf
        rising = now - self._recovered_at
        return min(learnt, FIRST_PACE * 4.0**rising) if rising < RAMP else learnt

    def seconds_to_wait(self) -> float:
        return max(self.paused_until, self._next_at) - self._clock()

    def take(self) -> None:
        self._next_at = max(self._next_at, self._clock() - CATCH_UP) + 1 / self.pace

    def start_ramp(self) -> None:
        self._recovered_at = self._clock()

    def record_success(self) -> None:
        self._successes.append(now := self._clock())
        self._forget_before(now - WINDOW)
        self.refused_since = None
        # By a tenth each second near the last limit, and faster once that has been well passed.
        # A slow pace takes some successes to get there, or most of its calls would be refused.
        self._pace += min(self._pace / 7, 1) * (0.1 if self._pace < 1.4 * self._ceiling else 0.7)

    def record_refusal(self, began: float, retry_after: float | None) -> bool:
        """`began` is when the call was made. Returns whether the resource had not been slowed."""
        now, is_first = self._clock(), self.pace == inf
        self.refused_since = now if self.refused_since is None else self.refused_since
        self.paused_until = max(self.paused_until, now + min(retry_after or 0, MAX_PAUSE))
        if began < self._slowed_at or now - self._slowed_at < 1:  # one excess is refused many times
            return False
        self._forget_before(now - WINDOW)
        accepted = len(self._successes) / min(max(now - self._watched_since, 1), WINDOW)
        if is_first:  # so far there may have been few calls, or a burst that the resource allows
            self._pace, self._ceiling = max(SLOW_TO * accepted, FIRST_PACE), 0
        else:
            self._ceiling = min(self._pace, max(accepted, self._pace / 3))
            self._pace = max(SLOW_TO * self._ceiling, MIN_PACE)
        self._slowed_at = now
        return is_first

    def _forget_before(self, moment: float) -> None:
        while self._successes and self._successes[0] < moment:
            self._successes.popleft()
