"""Cron expressions: Quartz's, of six or seven fields, and Unix's, of five."""

import datetime as dt
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import ClassVar
from zoneinfo import ZoneInfo

from resilience.schedules import cron_fields as fields
from resilience.schedules import day_rules
from resilience.schedules.calendars import Calendar, Timetable, zone_named

_MAX_LENGTH = 1000


@dataclass(frozen=True)
class Cron:
    """A cron expression in a time zone: `Cron("0 30 2 * * ?", timezone="Europe/Berlin")`.

    One that is wrong, or names no real date, raises `ValueError`.
    """

    EVERY_MINUTE: ClassVar[str] = "0 * * * * ?"
    EVERY_FIVE_MINUTES: ClassVar[str] = "0 0/5 * * * ?"
    EVERY_HOUR: ClassVar[str] = "0 0 * * * ?"
    EVERY_DAY: ClassVar[str] = "0 0 0 * * ?"
    EVERY_WEEK: ClassVar[str] = "0 0 0 ? * SUN"
    EVERY_MONTH: ClassVar[str] = "0 0 0 1 * ?"

    text: str
    timezone: str | ZoneInfo = "UTC"
    timetable: Timetable = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        try:
            calendars = _calendars(self.text)
        except ValueError as error:
            raise ValueError(f"cron {self.text!r:.100}: {error}") from None
        object.__setattr__(self, "timetable", Timetable(calendars, zone_named(self.timezone)))

    def next_after(self, moment: dt.datetime) -> dt.datetime | None:
        """The first firing later than the aware `moment`, or `None` once there are no more."""
        return self.timetable.next_after(moment)


_NAMED = {name: text for name, text in vars(Cron).items() if name.startswith("EVERY_")} | {
    "@hourly": Cron.EVERY_HOUR,
    "@daily": Cron.EVERY_DAY,
    "@midnight": Cron.EVERY_DAY,
    "@weekly": Cron.EVERY_WEEK,
    "@monthly": Cron.EVERY_MONTH,
    "@yearly": "0 0 0 1 1 ?",
    "@annually": "0 0 0 1 1 ?",
}


def _calendars(text: str) -> tuple[Calendar, ...]:
    if not isinstance(text, str) or len(text) > _MAX_LENGTH or not text.isascii():
        raise ValueError(f"should be ASCII text of at most {_MAX_LENGTH} characters")
    words = text.upper().split()
    if len(words) == 1:
        words = _named(words[0]).split()
    if len(words) not in (5, 6, 7):
        raise ValueError(f"has {len(words)} fields; Unix cron has 5, and Quartz's has 6 or 7")
    calendars = _unix(*words) if len(words) == 5 else _quartz(*words)
    if found := tuple(calendar for calendar in calendars if not calendar.is_empty):
        return found
    day = fields.DAY if len(words) == 5 or words[5] == "?" else fields.WEEKDAY
    raise day.error("none of the months given has such a day, so it never fires")


def _named(word: str) -> str:
    name = word.lower() if word.startswith("@") else word.removeprefix("CRON.")
    if name in _NAMED:
        return _NAMED[name]
    nearest = get_close_matches(name, _NAMED, n=1)
    advice = (
        f"did you mean {nearest[0]}?" if nearest else "write 5 to 7 fields, or a name like @daily"
    )
    raise ValueError(f"is not a named schedule; {advice}")


def _unix(minute: str, hour: str, day: str, month: str, weekday: str) -> Iterable[Calendar]:
    if re.search(r"(?<![A-Z])(L|LW|W)(?![A-Z])|#", f"{day} {weekday}"):
        field = fields.DAY if re.search("[LW#]", day) else fields.WEEKDAY
        raise field.error(
            "L, W and # need Quartz's six fields, with the seconds first, as in 0 15 21 L * ?"
        )
    calendar = Calendar(
        minutes=fields.UNIX_MINUTE.read(minute),
        hours=fields.UNIX_HOUR.read(hour),
        months=fields.UNIX_MONTH.read(month),
    )
    days = fields.UNIX_DAY.read(day)
    weekdays = frozenset(number % 7 for number in fields.UNIX_WEEKDAY.read(weekday))
    # Vixie cron looks at the first character alone, so */2 counts as unrestricted too.
    if day.startswith("*") or weekday.startswith("*"):
        return [replace(calendar, days=days, weekdays=weekdays)]
    return [replace(calendar, days=days), replace(calendar, weekdays=weekdays)]


def _quartz(
    second: str, minute: str, hour: str, day: str, month: str, weekday: str, year: str = "*"
) -> Iterable[Calendar]:
    calendar = Calendar(
        seconds=fields.SECOND.read(second),
        minutes=fields.MINUTE.read(minute),
        hours=fields.HOUR.read(hour),
        months=fields.MONTH.read(month),
        years=fields.YEAR.read(year),
    )
    if (day == "?") == (weekday == "?"):
        raise ValueError(
            "day of month and day of week: exactly one should be ?, as in '0 0 8 * * ?' or "
            "'0 0 8 ? * MON'; six or seven fields are Quartz's, and start with the second"
        )
    return _by_weekday(weekday, calendar) if day == "?" else _by_day(day, calendar)


def _by_day(text: str, calendar: Calendar) -> Iterable[Calendar]:
    if "L" not in text and "W" not in text:
        return [replace(calendar, days=fields.DAY.read(text))]
    if last := re.fullmatch(r"L(?:-([0-9]+))?W?", text):
        rule = day_rules.before_last_day(fields.DAY.count("n in L-n", last[1] or "0", range(31)))
    elif re.fullmatch(r"[0-9]+W", text):
        rule = day_rules.fixed_day(fields.DAY.value(text[:-1]))
    else:
        raise fields.DAY.error(f"{text} is not one of L, L-3, LW, L-3W or 15W, which stand alone")
    return day_rules.expand(day_rules.nearest_workday(rule) if "W" in text else rule, calendar)


def _by_weekday(text: str, calendar: Calendar) -> Iterable[Calendar]:
    if text == "L":
        text = "SAT"  # on its own, the last day of the week
    if "L" not in text and "#" not in text:
        return [replace(calendar, weekdays=frozenset(n - 1 for n in fields.WEEKDAY.read(text)))]
    if not (special := re.fullmatch(r"(\w+)(?:L|#(\w+))", text)):
        raise fields.WEEKDAY.error(f"{text} is not one of L, 6L or 6#3, which stand alone")
    weekday = fields.WEEKDAY.value(special[1]) - 1
    if special[2] is None:
        return day_rules.expand(day_rules.last_weekday(weekday), calendar)
    n = fields.WEEKDAY.count("the number after #", special[2], range(1, 6))
    return day_rules.expand(day_rules.nth_weekday(weekday, n), calendar)
