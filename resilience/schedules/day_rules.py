"""Quartz's `L`, `W` and `#`, as plain calendars."""

from calendar import isleap
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from resilience.schedules.calendars import WEEKDAYS, Calendar

# (the month's length, the weekday of its 1st) -> a day, which the month may turn out not to have
type DayRule = Callable[[int, int], int]

_SUNDAY, _SATURDAY = 0, 6
_MONTHS_OF_LENGTH = {30: {4, 6, 9, 11}, 31: {1, 3, 5, 7, 8, 10, 12}}


def fixed_day(day: int) -> DayRule:
    return lambda length, first: day


def before_last_day(days: int) -> DayRule:
    return lambda length, first: length - days


def nth_weekday(weekday: int, n: int) -> DayRule:
    return lambda length, first: 1 + (weekday - first) % 7 + 7 * (n - 1)


def last_weekday(weekday: int) -> DayRule:
    return lambda length, first: length - (_weekday_of(length, first) - weekday) % 7


def nearest_workday(rule: DayRule) -> DayRule:
    """The closest Monday to Friday within the same month."""

    def nearest(length: int, first: int) -> int:
        day = rule(length, first)
        if not 1 <= day <= length:
            return day
        if _weekday_of(day, first) == _SATURDAY:
            return day - 1 if day > 1 else day + 2
        if _weekday_of(day, first) == _SUNDAY:
            return day + 1 if day < length else day - 2
        return day

    return nearest


def expand(rule: DayRule, within: Calendar) -> Iterator[Calendar]:
    """Calendars for exactly the rule's days: a day and its weekday fix the weekday of the 1st."""
    lengths_of = defaultdict(set)
    for length in (28, 29, 30, 31):
        for pattern in _patterns(rule, length):
            lengths_of[pattern].add(length)
    for (days, weekdays), lengths in lengths_of.items():
        calendar = replace(within, days=days, weekdays=weekdays)
        months = {month for length in lengths for month in _MONTHS_OF_LENGTH.get(length, ())}
        if {28, 29} <= lengths:
            months.add(2)
        elif {28, 29} & lengths:
            years = frozenset(year for year in within.years if isleap(year) == (29 in lengths))
            yield replace(calendar, months=within.months & {2}, years=years)
        yield replace(calendar, months=within.months & months)


def _patterns(rule: DayRule, length: int) -> list[tuple[frozenset[int], frozenset[int]]]:
    """The (days, weekdays) on which the rule falls in months of one length."""
    days_on = defaultdict(set)
    for first in sorted(WEEKDAYS):
        if 1 <= (day := rule(length, first)) <= length:
            days_on[_weekday_of(day, first)].add(day)
    weekdays_of = defaultdict(set)
    for weekday, days in sorted(days_on.items()):
        weekdays_of[frozenset(days)].add(weekday)
    return [(days, frozenset(weekdays)) for days, weekdays in weekdays_of.items()]


def _weekday_of(day: int, first: int) -> int:
    return (first + day - 1) % 7
