"""Lengths of time, as people write them."""

import datetime as dt
import re
from typing import Annotated

from pydantic import BeforeValidator

MAX_DURATION = 3650 * 86400.0

_SECONDS_IN = {
    name: seconds
    for names, seconds in {
        "ms msec msecs milli millis millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}
_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)(?:,?\s+)?")
_CLOCK = re.compile(r"([0-9]+):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)")
# Years and months have no fixed length, so ISO 8601's are left out.
_ISO = re.compile(r"p((?:[0-9.]+[wd])*)(?:t((?:[0-9.]+[hms])+))?")

DurationLike = float | str | dt.timedelta


def seconds(value: object) -> float:
    """Read `0.5`, `"500ms"`, `"1m30s"`, `"5 minutes"`, `"PT0.5S"`, `"00:00:10"` or a timedelta."""
    result: float | None = None
    if isinstance(value, dt.timedelta):
        result = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = value
    elif isinstance(value, str | dt.time) and len(text := str(value).strip().lower()) <= 100:
        result = _parse(text)
    if result is None or not 0 <= result <= MAX_DURATION:
        raise ValueError(
            'should be a duration from 0 to 3650 days, such as 0.5, "500ms", "1m30s" or "00:01:30"'
        )
    return float(result)


def _parse(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    if iso := _ISO.fullmatch(text):
        text = "".join(iso.groups(""))
    terms = _TERM.findall(text)
    if not terms or _TERM.sub("", text) or any(unit not in _SECONDS_IN for _, unit in terms):
        return None
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in terms)


def format_duration(duration: float) -> str:
    """A duration for people to read, which `seconds` reads too: 90.0 is "1m30s"."""
    if 0 < duration < 1:
        return f"{round(duration * 1000, 3):g}ms"
    text, rest = "", round(duration, 3)
    for unit in "dhm":
        whole, rest = divmod(rest, _SECONDS_IN[unit])
        text += f"{whole:.0f}{unit}" if whole else ""
    return text + (f"{rest:g}s" if rest or not text else "")


Duration = Annotated[float, BeforeValidator(seconds)]
