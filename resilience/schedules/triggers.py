"""When a schedule fires, whichever way it was written."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from resilience import settings
from resilience.errors import SettingsError
from resilience.policy.values import load
from resilience.schedules import calendars
from resilience.schedules.calendars import Timetable
from resilience.schedules.cron import Cron
from resilience.settings.schedule_tables import TRIGGERS, ScheduleTable

_EPOCH = datetime.fromtimestamp(0, UTC)
_MAX_MISSED = 100_000


@dataclass(frozen=True)
class Interval:
    """Counted from the Unix epoch, as Temporal counts it."""

    every: timedelta

    def next_after(self, moment: datetime) -> datetime:
        return _EPOCH + ((moment - _EPOCH) // self.every + 1) * self.every


@dataclass(frozen=True)
class Custom:
    """A trigger whose firings come from a user's function."""

    function: Callable[[datetime], datetime | None]
    zone: ZoneInfo

    def next_after(self, moment: datetime) -> datetime | None:
        """To the second, as Temporal fires."""
        answer = self.function(moment.astimezone(self.zone))
        if answer is None:
            return None
        if isinstance(answer, datetime):
            seconds = (answer if answer.tzinfo else answer.replace(tzinfo=self.zone)).timestamp()
            if seconds > moment.timestamp():
                return datetime.fromtimestamp(-(-seconds // 1), UTC)
        raise ValueError("a trigger should return a datetime after the one it is given, or None")

    def first_from(self, last: datetime, earliest: datetime) -> datetime | None:
        """The firing after `last`, leaving out those that were missed."""
        for _ in range(_MAX_MISSED):
            firing = self.next_after(last)
            if firing is None or firing >= earliest:
                return firing
            last = firing
        return self.next_after(earliest)


Trigger = Timetable | Interval | Custom


def checked_trigger(name: str, table: ScheduleTable) -> Trigger:
    if not table.triggers:
        raise refusal(name, None, f"needs one of {', '.join(TRIGGERS)}")
    key = "timezone"
    try:
        zone = calendars.zone_named(table.timezone)
        key = table.triggers[0]
        return _trigger_of(table, zone)
    except ValueError as error:
        raise refusal(name, key, f"is wrong: {error}") from None


def refusal(name: str, key: str | None, problem: str) -> SettingsError:
    current = settings.current()
    if current.origin("schedules", name):
        return current.refuse(("schedules", name, key) if key else ("schedules", name), problem)
    return SettingsError(" ".join(filter(None, (f"the schedule {name}:", key, problem))))


def _trigger_of(table: ScheduleTable, zone: ZoneInfo) -> Trigger:
    """Raises ValueError."""
    if table.cron is not None:
        return Cron(table.cron, timezone=zone.key).timetable
    if table.at is not None:
        return calendars.at(table.at, zone)
    if table.on is not None:
        return calendars.on(table.on, zone)
    if table.every is not None:
        return _every(table.every, zone)
    if not callable(function := load(table.trigger)):
        raise ValueError('should name a function, as "module:function"')
    return Custom(function, zone)


def _every(seconds: float, zone: ZoneInfo) -> Timetable | Interval:
    if seconds % 1:
        raise ValueError("should be a whole number of seconds")
    hours, rest = divmod(int(seconds), 3600)
    if zone.key != "UTC" and not rest and 24 % hours == 0:  # counted from the zone's midnight
        return calendars.on({"hour": list(range(0, 24, hours))}, zone)
    return Interval(timedelta(seconds=seconds))
