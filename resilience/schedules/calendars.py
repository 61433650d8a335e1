"""Timetables: the one compiled form of `cron`, `at` and `on`."""

import datetime as dt
import re
from calendar import monthrange
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from itertools import product
from zoneinfo import ZoneInfo, available_timezones

from resilience.schedules.clock_changes import earliest_reading, instants

SIXTY = frozenset(range(60))
HOURS = frozenset(range(24))
DAYS = frozenset(range(1, 32))
MONTHS = frozenset(range(1, 13))
WEEKDAYS = frozenset(range(7))
YEARS = frozenset(range(1970, 2100))

_UNITS = {"month": MONTHS, "day": DAYS, "hour": HOURS, "minute": SIXTY, "second": SIXTY}
_TIME = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::([0-5][0-9]))?")
_DAWN = dt.datetime(1969, 12, 30, tzinfo=dt.UTC)
_DUSK = dt.datetime(2100, 1, 2, tzinfo=dt.UTC)


@dataclass(frozen=True)
class Calendar:
    """The readings of a local clock that match every field. Weekday 0 is Sunday."""

    seconds: frozenset[int] = frozenset({0})
    minutes: frozenset[int] = frozenset({0})
    hours: frozenset[int] = frozenset({0})
    days: frozenset[int] = DAYS
    months: frozenset[int] = MONTHS
    weekdays: frozenset[int] = WEEKDAYS
    years: frozenset[int] = YEARS

    @property
    def keeps_rhythm(self) -> bool:
        """Whether it runs straight through a clock change, rather than naming times of day."""
        return self.hours == HOURS or len(self.minutes) * len(self.seconds) >= 4

    @property
    def is_empty(self) -> bool:
        return next(self.readings_after(dt.datetime.min), None) is None

    def includes(self, date: dt.date) -> bool:
        return (
            date.day in self.days
            and date.month in self.months
            and date.year in self.years
            and date.isoweekday() % 7 in self.weekdays
        )

    def readings_after(self, wall: dt.datetime) -> Iterator[dt.datetime]:
        for date in self._dates_from(wall.date()):
            for hour, minute in product(sorted(self.hours), sorted(self.minutes)):
                if (date, hour, minute) >= (wall.date(), wall.hour, wall.minute):
                    for second in sorted(self.seconds):
                        reading = dt.datetime.combine(date, dt.time(hour, minute, second))
                        if reading > wall:
                            yield reading

    def _dates_from(self, start: dt.date) -> Iterator[dt.date]:
        years = sorted(year for year in self.years if year >= start.year)
        for year, month in product(years, sorted(self.months)):
            if (year, month) >= (start.year, start.month):
                length = monthrange(year, month)[1]
                dates = (dt.date(year, month, day) for day in sorted(self.days) if day <= length)
                yield from (date for date in dates if date >= start and self.includes(date))


@dataclass(frozen=True)
class Timetable:
    """Fires when any of its calendars does, by the clock of its zone."""

    calendars: tuple[Calendar, ...]
    zone: ZoneInfo

    def next_after(self, moment: dt.datetime) -> dt.datetime | None:
        """The first firing later than `moment`, in this zone; `None` if 2099 ends before one."""
        if moment.utcoffset() is None:
            raise ValueError(f"{moment} has no time zone; give it one, such as tzinfo=datetime.UTC")
        instant = min(max(moment, _DAWN), _DUSK).astimezone(dt.UTC)
        firings = [each for one in self.calendars for each in self._candidates(one, instant)]
        return min(firings).astimezone(self.zone) if firings else None

    def _candidates(self, calendar: Calendar, after: dt.datetime) -> Iterator[dt.datetime]:
        """Firings that include the next one: a repeated hour puts readings out of order."""
        for wall in calendar.readings_after(earliest_reading(after, self.zone)):
            firings = instants(wall, self.zone, rhythm=calendar.keeps_rhythm)
            yield from (firing for firing in firings if firing > after)
            if firings and firings[0] > after:
                return


def zone_named(text: str | ZoneInfo) -> ZoneInfo:
    """The IANA time zone of that name, in any case."""
    if isinstance(text, ZoneInfo):
        text = text.key
    wanted, names = str(text).strip().lower()[:100], _zone_names()
    if wanted in names:
        return ZoneInfo(names[wanted])
    known = {name.rpartition("/")[2]: names[name] for name in names} | names
    nearest = get_close_matches(wanted, known, n=1)
    advice = f"did you mean {known[nearest[0]]}?" if nearest else "use a name like Europe/Berlin"
    raise ValueError(f"{text!r:.100} is not a time zone; {advice}")


@cache
def _zone_names() -> dict[str, str]:
    # Some systems list "localtime", which means something else on Temporal's machine.
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


def at(times: str | dt.time | Sequence[str | dt.time], zone: str | ZoneInfo = "UTC") -> Timetable:
    """Every day at `"8:00"`, at `"17:00:30"`, or at each time of a list."""
    hours = defaultdict(set)
    for time in map(_time_of_day, _listed(times)):
        hours[time.second, time.minute].add(time.hour)
    if not hours:
        raise ValueError("an empty list of times never fires")
    calendars = (
        Calendar(frozenset({second}), frozenset({minute}), frozenset(hours[second, minute]))
        for second, minute in sorted(hours)
    )
    return Timetable(tuple(calendars), zone_named(zone))


def _time_of_day(value: object) -> dt.time:
    if isinstance(value, dt.time) and value.tzinfo is None and not value.microsecond:
        return value
    if isinstance(value, str) and (match := _TIME.fullmatch(value.strip())):
        return dt.time(int(match[1]), int(match[2]), int(match[3] or 0))
    raise ValueError(
        f'{value!r:.100} is not a time of day; use the 24-hour clock, as in "8:00" or "17:00:30", '
        "with no zone or fraction of a second"
    )


def on(fields: Mapping[str, int | Sequence[int]], zone: str | ZoneInfo = "UTC") -> Timetable:
    """`{"month": 12}` is the start of each December, and `{"minute": 11}` is 11 past each hour."""
    choices = "month, day, hour, minute or second"
    if unknown := [key for key in fields if key not in _UNITS]:
        raise ValueError(f"{unknown[0]!r:.100} is not a unit; use {choices}")
    if not fields:
        raise ValueError(f"should name a {choices}")
    sets, below_largest = {}, False
    for unit, allowed in _UNITS.items():
        if unit in fields:
            sets[f"{unit}s"], below_largest = _numbers(unit, fields[unit]), True
        else:
            sets[f"{unit}s"] = frozenset({min(allowed)}) if below_largest else allowed
    calendar = Calendar(**sets)
    if calendar.is_empty:
        raise ValueError(
            f"day: month {fields['month']} has no day {fields['day']}, so it never fires"
        )
    return Timetable((calendar,), zone_named(zone))


def _numbers(unit: str, given: object) -> frozenset[int]:
    allowed = _UNITS[unit]
    values = _listed(given)
    numbers = [value for value in values if type(value) is int and value in allowed]
    if not numbers or len(numbers) < len(values):
        raise ValueError(
            f"{unit}: {given!r:.100} should be a number from {min(allowed)} to {max(allowed)}, "
            "or a list of them"
        )
    return frozenset(numbers)


def _listed(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple | set | frozenset | range) else [value]
