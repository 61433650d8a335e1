"""Takes secrets and a job's arguments out of text that is about to leave the process."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date
from decimal import Decimal
from pathlib import PurePath
from types import FunctionType, ModuleType
from uuid import UUID

from pydantic import BaseModel

HIDDEN = "***"
LONGEST_MESSAGE = 1000
SHORTEST_VALUE = 3

_SECRET_NAME = r"pass(?:word|wd|phrase)|pwd|secret(?:[_-]?key)?|token|api[_-]?key|access[_-]?key"
_SECRETS = [
    (re.compile(pattern, re.IGNORECASE), rf"\1{HIDDEN}")
    for pattern in (
        r"(://[^\s/:@]*:)\S*(?=@)",  # a URL's password
        r"(://)[^\s/:@]+(?=@)",  # a token in its place
        r"(\?)(?=[\w%.\[\]-]+=)[^\s'\"]+",  # a URL's query
        r"(\b(?:bearer|authorization['\"]?\s*[:=]\s*['\"]?\w+)\s+)[\w.~+/=-]+",
        rf"((?:{_SECRET_NAME})['\"]?\s*[:=]\s*)(?:'[^']*'|\"[^\"]*\"|[^\s,;&]+)",
    )
]
# Where PostgreSQL, SQLAlchemy and pydantic go on to quote rows, statements and inputs.
_QUOTED_DATA = re.compile(
    r"\n(?:DETAIL:|CONTEXT:|QUERY:|LINE \d+:|\[SQL:|\[parameters:).*| \[type=\w+, input_value=[^\n]*",
    re.DOTALL,
)


_known_secrets: set[str] = set()


class Secret(str):
    """A string that shows as asterisks inside a container, and is hidden wherever we log it."""

    def __init__(self, _: str) -> None:
        _known_secrets.add(str(self))

    def __repr__(self) -> str:
        return repr(HIDDEN)


def hide_secrets(text: str) -> str:
    """Hide what looks like a credential."""
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN) if len(secret) >= SHORTEST_VALUE else text
    for pattern, replacement in _SECRETS:
        text = pattern.sub(replacement, text)
    return text


def redact(text: str, arguments: object = ()) -> str:
    """One printable line of `text`, with no credential and no value found in `arguments`."""
    text = _QUOTED_DATA.sub("", text[: 8 * LONGEST_MESSAGE])
    spans = sorted(span for value in set(_values(arguments)) for span in _find(value, text))
    pieces, position = [], 0
    for start, end in spans:
        if start >= position:
            pieces += [text[position:start], HIDDEN]
        position = max(position, end)
    text = " ".join(hide_secrets("".join(pieces) + text[position:]).split())
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text if len(text) <= LONGEST_MESSAGE else text[:LONGEST_MESSAGE] + "…"


def _find(value: str, text: str) -> Iterator[tuple[int, int]]:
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
            elif isinstance(item, list | tuple | set | frozenset):
                pending += [(value, in_object) for value in list(item)]
            elif is_dataclass(item):
                pending += [(getattr(item, f.name, None), in_object) for f in fields(item)]
            elif isinstance(item, BaseModel):
                pending += [(value, in_object) for _, value in item]
            elif hasattr(item, "get_secret_value"):
                pending.append((item.get_secret_value(), in_object))
            elif not in_object:
                # One level only: a client or a connection leads on to the whole program.
                pending.append((getattr(item, "__dict__", None), True))
