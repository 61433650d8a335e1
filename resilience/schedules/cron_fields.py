"""One field of a cron expression: lists, ranges, steps and names."""

import re
from dataclasses import dataclass, replace

_TERM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?|(?=/))(?:/(?P<step>\w+))?")


@dataclass(frozen=True)
class Field:
    """One field of a cron expression, and the values that it allows."""

    name: str
    low: int
    high: int
    names: tuple[str, ...] = ()
    wraps: bool = True
    steps_names: bool = False

    def read(self, text: str) -> frozenset[int]:
        return frozenset(value for term in text.split(",") for value in self._term(term))

    def value(self, text: str) -> int:
        if text in self.names:
            return self.low + self.names.index(text)
        if text.isdecimal() and self.low <= int(text) <= self.high:
            return int(text)
        names = f" or a name from {self.names[0]} to {self.names[-1]}" if self.names else ""
        raise self.error(f"{text} is not a number from {self.low} to {self.high}{names}")

    def count(self, what: str, text: str, allowed: range) -> int:
        if text.isdecimal() and int(text) in allowed:
            return int(text)
        raise self.error(f"{what} should be from {allowed[0]} to {allowed[-1]}, not {text!r}")

    def error(self, reason: str) -> ValueError:
        return ValueError(f"{self.name}: {reason}")

    def _term(self, text: str) -> list[int]:
        if "?" in text:
            raise self.error("? stands alone in a day field, and only with six or seven fields")
        if not (term := _TERM.fullmatch(text)):
            raise self.error(f"{text!r} is not a value, a range (1-5), a step (*/2) or *")
        step = self.count("a step", term["step"] or "1", range(1, self.high + 1))
        if not term["first"]:
            return self._span(self.low, self.high)[::step]
        first = self.value(term["first"])
        if term["step"] and term["first"] in self.names and not self.steps_names:
            raise self.error(f"Quartz ignores the step in {text}; drop it, or use numbers")
        if term["last"]:
            return self._span(first, self.value(term["last"]))[::step]
        return self._span(first, self.high)[::step] if term["step"] else [first]

    def _span(self, first: int, last: int) -> list[int]:
        if self is UNIX_WEEKDAY and first > last == 0:
            last = 7  # FRI-SUN
        if first <= last:
            return [*range(first, last + 1)]
        if not self.wraps:
            raise self.error(f"the range {first}-{last} runs backwards")
        return [*range(first, self.high + 1), *range(self.low, last + 1)]


_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")

SECOND = Field("second", 0, 59)
MINUTE = Field("minute", 0, 59)
HOUR = Field("hour", 0, 23)
DAY = Field("day of month", 1, 31)
MONTH = Field("month", 1, 12, _MONTHS)
WEEKDAY = Field("day of week", 1, 7, _WEEKDAYS)
YEAR = Field("year", 1970, 2099, wraps=False)

UNIX_MINUTE, UNIX_HOUR, UNIX_DAY, UNIX_MONTH, UNIX_WEEKDAY = (
    replace(field, wraps=False, steps_names=True)
    for field in (MINUTE, HOUR, DAY, MONTH, replace(WEEKDAY, low=0))
)
