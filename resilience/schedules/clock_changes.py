"""What a reading of a local clock means when the clock jumps.

A `wall` is a naive local reading. An instant is aware and in UTC, because Python compares two
times of one zone by their readings alone.
"""

import datetime as dt
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from zoneinfo import ZoneInfo

_DAY = 86400


@dataclass(frozen=True)
class ClockChange:
    """The clock would have read `before`, and reads `after`."""

    before: dt.datetime
    after: dt.datetime

    @property
    def repeats(self) -> bool:
        return self.after < self.before


def instants(wall: dt.datetime, zone: ZoneInfo, *, rhythm: bool) -> list[dt.datetime]:
    """When a firing set for `wall` happens, earliest first.

    A rhythm fires whenever the clock reads `wall`: never, once or twice. A time of day fires
    once: the first time, or as the gap ends.
    """
    first, second = (wall.replace(tzinfo=zone, fold=fold).astimezone(dt.UTC) for fold in (0, 1))
    if first == second:
        return [first]
    if first < second:
        return [first, second] if rhythm else [first]
    return [] if rhythm else [_jump(zone, int(second.timestamp()), int(first.timestamp()))]


def earliest_reading(instant: dt.datetime, zone: ZoneInfo) -> dt.datetime:
    """The clock's reading at `instant`, less the stretch that it is about to repeat."""
    local = instant.astimezone(zone)
    repeat = dt.timedelta(seconds=local.replace(fold=1).timestamp() - local.timestamp())
    return local.replace(tzinfo=None, fold=0) - repeat


@lru_cache(maxsize=256)
def clock_changes(zone: ZoneInfo, years: range) -> tuple[ClockChange, ...]:
    start, stop = (
        int(dt.datetime(y, 1, 1, tzinfo=zone).timestamp()) for y in (years[0], years.stop)
    )
    offsets = ((time, _offset(zone, time)) for time in range(start, stop + 1, _DAY))
    changes = []
    for (time, old), (next_time, new) in pairwise(offsets):
        if old != new:
            jump = _jump(zone, time, next_time).replace(tzinfo=None)
            changes.append(ClockChange(jump + old, jump + new))
    return tuple(changes)


def _offset(zone: ZoneInfo, time: int) -> dt.timedelta:
    return dt.datetime.fromtimestamp(time, zone).utcoffset() or dt.timedelta()


def _jump(zone: ZoneInfo, start: int, end: int) -> dt.datetime:
    """The instant of the one change between two Unix times."""
    old = _offset(zone, start)
    passed = bisect_left(range(start, end), True, key=lambda time: _offset(zone, time) != old)
    return dt.datetime.fromtimestamp(start + passed, dt.UTC)
