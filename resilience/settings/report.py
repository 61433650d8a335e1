"""The settings as people may see them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, time
from itertools import islice
from typing import Any, get_args

from pydantic import BaseModel, SecretStr
from pydantic.fields import FieldInfo

from resilience._internal.credentials import hide_secrets
from resilience._internal.durations import Duration, format_duration
from resilience.policy.policy import Policy
from resilience.settings.layered import Settings
from resilience.settings.schedule_tables import secret_source
from resilience.settings.tables import TABLES

MAX_DELAYS_SHOWN = 12
_SECRET = re.compile("pass|secret|token|key", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    """One setting, with its value and where that came from."""

    path: tuple[str, ...]
    value: Any
    source: str


def entries(settings: Settings) -> Iterator[Entry]:
    for name in TABLES:
        for path, value in _values((name,), getattr(settings, name)):
            layer = settings.origin(*path)
            yield Entry(path, value, layer.origin if layer else "default")


def _values(path: tuple[str, ...], table: BaseModel) -> Iterator[tuple[tuple[str, ...], Any]]:
    subtables = {(*path, name): subtable for name, subtable in (table.model_extra or {}).items()}
    for key, field in type(table).model_fields.items():
        value = getattr(table, key)
        if key == "jobs":
            subtables |= {(*path, key, name): subtable for name, subtable in value.items()}
        elif len(path) == 1 or path[0] == "resources" or key in table.model_fields_set:
            yield (
                (*path, key),
                describe_rate(value) if key == "rate" and value else shown(field, value),
            )
    for subpath, subtable in subtables.items():
        yield from _values(subpath, subtable)


_READS_DURATION = Duration.__metadata__[0]  # type: ignore[attr-defined]


def shown(field: FieldInfo, value: Any) -> Any:
    """A setting's value as a person would write it, with secrets hidden."""
    inner = (getattr(kind, "__metadata__", ()) for kind in get_args(field.annotation))
    is_duration = any(_READS_DURATION in metadata for metadata in (field.metadata, *inner))
    return format_duration(value) if is_duration and value is not None else _show(value)


def _show(value: Any) -> Any:
    if isinstance(value, SecretStr):
        return "***"
    if isinstance(value, BaseModel):
        return _show(value.model_dump(exclude_unset=True))
    if isinstance(value, dict):
        return {
            k: "***" if _SECRET.search(k) and not secret_source(v) else _show(v)
            for k, v in value.items()
        }
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, str):
        return hide_secrets(value)
    if isinstance(value, tuple | list):
        return [_show(item) for item in value]
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    return value


def describe_rate(rate: float) -> str:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    unit = next((unit for unit, size in units.items() if round(rate * size, 6) % 1 == 0), "s")
    return f"{rate * units[unit]:g}/{unit}"


def policies(settings: Settings) -> dict[str, Policy]:
    retry = settings.retry
    return {"retry": retry} | {
        f"retry.jobs.{job}": retry.for_job(job, Policy()) for job in retry.jobs
    }


def describe_delays(policy: Policy) -> str:
    if policy.max_attempts == 1:
        return "no retries"
    if callable(policy.strategy):
        return f"{policy.max_retries} retries, timed by {_show(policy.strategy)}"
    delays = [
        f"{format_duration(delay * (1 - policy.jitter))}-{format_duration(delay)}"
        if policy.jitter
        else format_duration(delay)
        for delay in islice(policy.nominal_delays(), MAX_DELAYS_SHOWN)
    ]
    more = policy.max_retries - len(delays)
    limit = "" if policy.max_elapsed is None else f", within {format_duration(policy.max_elapsed)}"
    return ", ".join(delays) + (f" and {more} more" if more else "") + limit
