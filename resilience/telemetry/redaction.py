"""Takes secrets and a job's arguments out of text that is about to leave the process."""

import re
from collections.abc import Iterator, Mapping, MutableSequence
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType, ModuleType
from uuid import UUID

from pydantic import BaseModel

from resilience.credentials import SHORTEST_VALUE, Span, hide_secrets

LONGEST_MESSAGE = 1000

# Where PostgreSQL, SQLAlchemy and pydantic go on to quote rows, statements and inputs.
_QUOTED_DATA = re.compile(
    r"\n(?:DETAIL:|CONTEXT:|QUERY:|LINE \d+:|\[SQL:|\[parameters:).*| \[type=\w+, input_value=[^\n]*",
    re.DOTALL,
)


def redact(text: str, arguments: object = ()) -> str:
    """One printable line of `text`, with no credential and no value found in `arguments`."""
    text = _QUOTED_DATA.sub("", text[: 8 * LONGEST_MESSAGE])
    spans = [span for value in set(_values(arguments)) for span in _find(value, text)]
    text = " ".join(hide_secrets(text, spans).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= LONGEST_MESSAGE else text[:LONGEST_MESSAGE] + "…"


def _find(value: str, text: str) -> Iterator[Span]:
    """Where `value` stands. A short one must stand alone; a long one may have been cut off."""
    if len(value) < SHORTEST_VALUE:
        return
    head = value[:32]
    start = text.find(head)
    while start >= 0:
        end = start + len(head)
        while end < len(text) and end - start < len(value) and text[end] == value[end - start]:
            end += 1
        if len(value) >= 8 or not (text[start - 1 : start].isalnum() or text[end:][:1].isalnum()):
            yield start, end
        start = text.find(head, end)


def _values(arguments: object) -> Iterator[str]:
    """Each scalar inside `arguments`, in the forms that a message would show it."""
    seen: dict[int, object] = {}
    pending = [(arguments, False)]
    while pending:
        item, in_object = pending.pop()
        if item is None or isinstance(item, bool | type | ModuleType | FunctionType):
            continue
        if isinstance(item, bytes):
            yield repr(item[: 8 * LONGEST_MESSAGE])[2:-1]
        elif isinstance(item, str):
            yield from (str(item), repr(item[: 8 * LONGEST_MESSAGE])[1:-1])
        elif isinstance(item, int | float | Decimal | UUID | date | PurePath):
            yield str(item) if not isinstance(item, int) or item.bit_length() < 4096 else ""
        elif id(item) not in seen:
            seen[id(item)] = item
            if isinstance(item, Mapping):
                pending += [(value, in_object) for value in list(item.values())]
                # A key that looks like a field's name is not data.
                pending += [(key, in_object) for key in list(item) if not str(key).isidentifier()]
            elif isinstance(item, MutableSequence | tuple | set | frozenset):
                pending += [(value, in_object) for value in list(item)]
            elif is_dataclass(item):
                pending += [(getattr(item, f.name, None), in_object) for f in fields(item)]
            elif isinstance(item, BaseModel):
                pending += [(value, in_object) for _, value in item]
            elif hasattr(item, "get_secret_value"):
                pending.append((item.get_secret_value(), in_object))
            elif hasattr(item, "ListFields"):  # protobuf
                pending += [(value, in_object) for _, value in item.ListFields()]
            elif not in_object:
                # One level only: a client or a connection leads on to the whole program.
                slots = (
                    name for cls in type(item).__mro__ for name in vars(cls).get("__slots__", ())
                )
                pending += [(getattr(item, name, None), True) for name in ("__dict__", *slots)]
