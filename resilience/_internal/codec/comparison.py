"""Finds where a value that was read back differs from the one that was sent."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any

from pydantic import BaseModel

from resilience._internal.codec.records import fields_of, is_record

_SCALARS = frozenset({str, int, bool, bytes, type(None)})
_PLAIN = (str, int, float, bytes, list, dict, set, type(None))

type Coerce = Callable[[Any, Any], Any]
"""Converts a value to an annotation's type, or raises `ValueError`."""


@dataclass(frozen=True)
class Difference:
    """What changes, and where. It holds no value."""

    what: str
    path: tuple[object, ...] = ()

    def under(self, step: object) -> Difference:
        return Difference(self.what, (step, *self.path))

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.what}"


_CHANGED = Difference("would arrive with another value")


def difference(sent: Any, read: Any, coerce: Coerce) -> Difference | None:
    """None if `read` is equal to `sent` and of its type, all the way down."""
    kind: Any = type(sent)
    if kind is not type(read) and not _is_stand_in(sent, read):
        names = f"{kind.__name__} would arrive as {type(read).__name__}"
        return Difference(f"would change its type: {names}")
    if kind in _SCALARS:
        return None if sent == read else _CHANGED
    if is_record(kind):
        return _of_records(sent, read, coerce)
    if isinstance(sent, Mapping):
        return _of_mappings(sent, read, coerce)
    if isinstance(sent, list | tuple | deque | Iterator):
        return _of_sequences(list(sent), list(read), coerce)
    if isinstance(sent, datetime):  # `==` is never true of a time that a clock change repeats
        sent, read = ((t.replace(tzinfo=None), t.utcoffset()) for t in (sent, read))
    if hasattr(sent, "get_secret_value") and sent != read:
        return Difference("is a secret, which JSON would turn into asterisks")
    if kind.__eq__ is object.__eq__ and not isinstance(sent, Enum):
        return _of_mappings(getattr(sent, "__dict__", {}), getattr(read, "__dict__", {}), coerce)
    if hasattr(sent, "tolist"):  # an array compares element by element
        return difference(sent.tolist(), read.tolist(), coerce)
    return None if sent == read or (sent != sent and read != read) else _CHANGED


def _is_stand_in(sent: object, read: object) -> bool:
    """A `defaultdict` may arrive as the dict that it equals, but an enum's member not as its value."""
    return (
        type(read) in _PLAIN and isinstance(sent, type(read)) and not isinstance(sent, Enum | bool)
    )


def _of_records(sent: Any, read: Any, coerce: Coerce) -> Difference | None:
    for field in fields_of(sent.__class__):
        given, arrived = getattr(sent, field.name, None), getattr(read, field.name, None)
        if isinstance(given, Enum) and getattr(sent, "model_config", {}).get("use_enum_values"):
            given = given.value
        if found := difference(given, arrived, coerce):
            # A dataclass or a default may hold 5 for a float, which is meant to become 5.0.
            try:
                if difference(coerce(given, field.annotation), arrived, coerce) is None:
                    continue
            except ValueError:
                pass
            return found.under(field.name)
    if not isinstance(sent, BaseModel):
        return None
    for name, given in (sent.__pydantic_private__ or {}).items():
        is_data = (
            isinstance(given, _PLAIN) and not sent.__private_attributes__[name].default_factory
        )
        if is_data and given != getattr(read, name, None):
            return Difference("is private, and is not sent", (name,))
    return _of_mappings(sent.model_extra or {}, read.model_extra or {}, coerce)


def _of_mappings(
    sent: Mapping[Any, Any], read: Mapping[Any, Any], coerce: Coerce
) -> Difference | None:
    if sent.keys() != read.keys():
        return Difference("would arrive with other keys")
    for key, value in sent.items():
        if found := difference(value, read[key], coerce):
            return found.under(key)
    return None


def _of_sequences(sent: list[Any], read: list[Any], coerce: Coerce) -> Difference | None:
    if len(sent) != len(read):
        return _CHANGED
    for index, (value, arrived) in enumerate(zip(sent, read, strict=True)):
        if found := difference(value, arrived, coerce):
            return found.under(index)
    return None
