"""One spelling for all values that are equal. Receipts and lock keys store it, so it can't change."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from resilience._internal.codec.records import NO_DEFAULT, Field, fields_of, is_record, types_in

_quote = json.JSONEncoder(ensure_ascii=False).encode


def canonical(value: object, annotation: Any = Any) -> str:
    """JSON-like text that ignores order in sets and dicts, trailing zeros and time zones.

    It leaves out each field that has its default, so adding such a field changes nothing.
    """
    return _canonical(value, _has_alternatives(annotation))


def _canonical(value: Any, name_records: bool) -> str:
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        return _quote(value)
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float | Decimal):
        return number(value)
    if is_record(type(value)):
        return (type(value).__name__ if name_records else "") + _record(value)
    if isinstance(value, Mapping):
        pairs = (f"{_canonical(k, False)}:{_canonical(v, name_records)}" for k, v in value.items())
        return "{" + ",".join(sorted(pairs)) + "}"
    if isinstance(value, Set | list | tuple | deque | Iterator):
        items = [_canonical(item, name_records) for item in value]
        return "[" + ",".join(sorted(items) if isinstance(value, Set) else items) + "]"
    if hasattr(value, "get_secret_value"):
        return _canonical(value.get_secret_value(), name_records)
    value = in_utc(value) if isinstance(value, datetime) else value
    return to_json(value, bytes_mode="base64", fallback=_contents).decode()


def _contents(value: Any) -> str:
    if hasattr(value, "tolist"):
        return canonical(value.tolist())
    return canonical(vars(value)) if hasattr(value, "__dict__") else str(value)


def _record(record: Any) -> str:
    pairs = [
        f"{_quote(k)}:{canonical(v)}"
        for k, v in (getattr(record, "model_extra", None) or {}).items()
    ]
    for field, name_records, default in _layout(record.__class__):
        text = _canonical(getattr(record, field.name, None), name_records)
        if text != default and not (field.factory and text in ("[]", "{}")):
            pairs.append(f"{_quote(field.name)}:{text}")
    return "{" + ",".join(sorted(pairs)) + "}"


@lru_cache(maxsize=1024)
def _layout(kind: type) -> list[tuple[Field, bool, str | None]]:
    """Each field, whether the records in it need their names, and its default as text."""
    return [
        (
            field,
            _has_alternatives(field.annotation),
            None if field.default is NO_DEFAULT else canonical(field.default, field.annotation),
        )
        for field in fields_of(kind)
    ]


def _has_alternatives(annotation: Any) -> bool:
    """Whether it allows several kinds of record. Otherwise a class can be renamed freely."""
    return sum(map(is_record, types_in(annotation, through_fields=False))) > 1


def number(value: float | Decimal) -> str:
    exact = Decimal(repr(value)) if isinstance(value, float) else value
    if not exact.is_finite() or abs(exact.adjusted()) > 400:
        return str(exact)
    text = format(exact, "f") if exact else "0"
    return text.rstrip("0").rstrip(".") if "." in text else text


def in_utc(moment: datetime) -> datetime:
    with suppress(OverflowError):
        return moment if moment.utcoffset() is None else moment.astimezone(UTC)
    return moment
