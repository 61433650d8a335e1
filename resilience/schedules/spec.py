"""A timetable as a Temporal schedule spec.

Left to itself, Temporal drops a skipped time, and around a repeated hour it fires twice or at
times that nobody named. So those hours are cut out of the calendars, and the firings that belong
in them are pinned one by one.
"""

import datetime as dt
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from zoneinfo import ZoneInfo

from temporalio.client import (
    ScheduleCalendarSpec,
    ScheduleIntervalSpec,
    ScheduleRange,
    ScheduleSpec,
)

from resilience.schedules.calendars import HOURS, YEARS, Calendar, Timetable
from resilience.schedules.clock_changes import ClockChange, clock_changes, instants

YEARS_AHEAD = 20
MAX_PINS = 500

_TEMPORAL_YEARS = frozenset(range(2000, 2100))
_HOUR = dt.timedelta(hours=1)


def to_spec(timetable: Timetable, this_year: int) -> ScheduleSpec:
    """The same firings as `next_after`, through the clock changes of `YEARS_AHEAD` years.

    A calendar that needs more than `MAX_PINS` has only its nearest changes fixed.
    """
    zone, years = timetable.zone, range(this_year, this_year + YEARS_AHEAD)
    changes = clock_changes(zone, years)
    if changes and (in_utc := _in_utc(timetable, changes, years)):
        return ScheduleSpec(calendars=[_calendar_spec(in_utc)], time_zone_name="UTC")
    calendars: list[Calendar] = []
    pins: set[dt.datetime] = set()
    for calendar in timetable.calendars:
        hours, firings = _corrections(calendar, zone, changes)
        calendars += _without(calendar, hours)
        pins |= firings
    return ScheduleSpec(
        calendars=[_calendar_spec(each) for each in calendars if each.years & _TEMPORAL_YEARS],
        # Intervals count from 1970: this one fires at the pin, and not again for as long.
        intervals=[ScheduleIntervalSpec(dt.timedelta(seconds=p.timestamp())) for p in sorted(pins)],
        time_zone_name=zone.key,
    )


def _in_utc(timetable: Timetable, changes: Sequence[ClockChange], years: range) -> Calendar | None:
    """One calendar in UTC with the same firings, if these go round the clock unmoved."""
    calendar = timetable.calendars[0]
    if timetable.calendars != (Calendar(calendar.seconds, calendar.minutes, HOURS),):
        return None
    offset = timetable.zone.utcoffset(dt.datetime(years[0], 1, 1)) or dt.timedelta()
    jumps = {change.after - change.before for change in changes}
    if any(_earlier(calendar.minutes, jump) != calendar.minutes for jump in jumps):
        return None
    return replace(calendar, minutes=_earlier(calendar.minutes, offset))


def _earlier(minutes: frozenset[int], by: dt.timedelta) -> frozenset[int]:
    return frozenset((minute - by // dt.timedelta(minutes=1)) % 60 for minute in minutes)


def _corrections(
    calendar: Calendar, zone: ZoneInfo, changes: Sequence[ClockChange]
) -> tuple[list[dt.datetime], set[dt.datetime]]:
    """The local hours to cut out of a calendar, and the firings that they hold."""
    cut: list[dt.datetime] = []
    pins: set[dt.datetime] = set()
    for change in changes:
        hours = [
            h for h in _unsafe_hours(change) if h.hour in calendar.hours and calendar.includes(h)
        ]
        firings = {
            firing
            for hour, minute, second in product(hours, calendar.minutes, calendar.seconds)
            for firing in instants(
                hour.replace(minute=minute, second=second), zone, rhythm=calendar.keeps_rhythm
            )
        }
        if len(pins) + len(firings) > MAX_PINS:
            break
        cut += hours
        pins |= firings
    return cut, pins


def _unsafe_hours(change: ClockChange) -> Iterator[dt.datetime]:
    start, end = sorted((change.before, change.after))
    # East of Greenwich, Temporal takes the hour before a repeated one for the repeated one.
    hour = (start - _HOUR if change.repeats else start).replace(minute=0, second=0)
    while hour < end:
        yield hour
        hour += _HOUR


def _without(
    calendar: Calendar,
    hours: Sequence[dt.datetime],
    units: Sequence[str] = ("hour", "month", "day", "year"),
) -> Iterator[Calendar]:
    """Calendars for all but the given local hours, split off one unit at a time."""
    if not units:
        return
    unit, field = units[0], f"{units[0]}s"
    touched = defaultdict(list)
    for hour in hours:
        touched[getattr(hour, unit)].append(hour)
    if untouched := getattr(calendar, field).difference(touched):
        yield replace(calendar, **{field: untouched})
    for value, within in sorted(touched.items()):
        yield from _without(replace(calendar, **{field: frozenset({value})}), within, units[1:])


def _calendar_spec(calendar: Calendar) -> ScheduleCalendarSpec:
    return ScheduleCalendarSpec(
        second=_ranges(calendar.seconds),
        minute=_ranges(calendar.minutes),
        hour=_ranges(calendar.hours),
        day_of_month=_ranges(calendar.days),
        month=_ranges(calendar.months),
        day_of_week=_ranges(calendar.weekdays),
        year=() if calendar.years == YEARS else _ranges(calendar.years & _TEMPORAL_YEARS),
    )


@lru_cache(maxsize=4096)
def _ranges(values: frozenset[int]) -> tuple[ScheduleRange, ...]:
    """Few ranges that hold just these values. A step of 4 suits the years with no leap day."""
    first, *rest = sorted(values)
    steps = (1, rest[0] - first, 4) if rest else (1,)
    return min((tuple(_runs(values, step)) for step in steps), key=len)


def _runs(values: frozenset[int], step: int) -> Iterator[ScheduleRange]:
    for start in sorted(values):
        if start - step not in values:
            end = start
            while end + step in values:
                end += step
            yield ScheduleRange(start, end, step)
