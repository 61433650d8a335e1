"""Finds a call's arguments in a text, at a cost that does not grow with the arguments."""

import html
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Set
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import islice
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any
from urllib.parse import quote, quote_plus
from uuid import UUID

from pydantic import BaseModel

from resilience._internal.credentials import MIN_VALUE_LENGTH, Span

MAX_VALUES = 5000
MAX_CHARACTERS = 200_000
WORD = re.compile(r"[^\W_]+")
_SPACED = re.compile(r"[^\W_\u0e00-\u0eff\u2e80-\ud7af]")
"""A character of a script that puts spaces between its words."""

_HEAD = 32
_ANY_NUMBER = "\0\0\0"
_FIELD_NAME = re.compile(r"[a-z_][A-Za-z_]*")
_SHOWN_WHOLE = (int, float, Decimal, UUID, date, time, timedelta, PurePath)
_ADDRESS_PACKAGES = ("ipaddress", "pydantic", "pydantic_core", "yarl")
_ESCAPES: tuple[Callable[[str], str], ...] = (
    lambda value: repr(value)[1:-1],
    lambda value: ascii(value)[1:-1],
    lambda value: json.dumps(value)[1:-1],
    lambda value: json.dumps(value, ensure_ascii=False)[1:-1],
    lambda value: repr(value.encode(errors="replace"))[2:-1],
    lambda value: quote(value, safe="", errors="replace"),
    lambda value: quote_plus(value, errors="replace"),
    lambda value: value.replace("'", "''"),
    html.escape,
    str.strip,
    lambda value: "".join(WORD.findall(value)),
)


class Arguments:
    """The values in some arguments. They are collected once, when first needed."""

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def find(self, text: str) -> Iterator[Span]:
        """Where a value, or a telling word of one, stands in `text`, escaped or in another case."""
        values, words = self._values, self._words
        if values is None:  # there are too many to search, so any word may be one of them
            yield from (m.span() for m in WORD.finditer(text) if len(m[0]) >= MIN_VALUE_LENGTH)
            return
        folded = _fold(text)
        yield from (m.span() for m in WORD.finditer(folded) if m[0] in words)
        if _ANY_NUMBER in values:
            yield from (m.span() for m in re.finditer(r"\d{3,}", text))
        for value in values:
            head = value[:_HEAD]
            yield from _occurrences(_fold(head), value, str, folded)
            if not (head.isascii() and head.isalnum()):
                for escaped, escape in {escape(head): escape for escape in _ESCAPES}.items():
                    yield from _occurrences(_fold(escaped), value, escape, folded)

    @cached_property
    def _values(self) -> set[str] | None:
        values, size = set(), 0
        for value in _scalars(self._arguments):
            if value is None or (size := size + len(value)) > MAX_CHARACTERS:
                return None
            if len(value) >= MIN_VALUE_LENGTH:
                values.add(value)
        return values

    @cached_property
    def _words(self) -> set[str]:
        """A message may show only a part of a value. In prose, lowercase words tell nothing."""
        return {
            _fold(word)
            for value in self._values or ()
            for is_prose in [" " in value]
            for word in WORD.findall(value)
            if len(word) >= MIN_VALUE_LENGTH
            and not (is_prose and word.isalpha() and word.islower())
        }


def _fold(text: str) -> str:
    """In lowercase, with each character in its place."""
    return text.replace("\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "i").lower()


def _occurrences(head: str, value: str, escape: Callable[[str], str], text: str) -> Iterator[Span]:
    """A short value must stand alone; a long one may have been cut off."""
    if len(head) < MIN_VALUE_LENGTH or (start := text.find(head)) < 0:
        return
    whole = _fold(escape(value[: len(text)]))
    while start >= 0:
        end = start + len(head)
        while end < len(text) and end - start < len(whole) and text[end] == whole[end - start]:
            end += 1
        if len(whole) >= 8 or not _SPACED.search(text[start - 1 : start] + text[end : end + 1]):
            yield start, end
        start = text.find(head, end)


def _scalars(arguments: object) -> Iterator[str | None]:
    """Each scalar inside `arguments` as a message would show it; then None, if there are too many."""
    seen: dict[int, object] = {}
    pending, room = [(arguments, False)], MAX_VALUES
    while pending:
        item, in_object = pending.pop()
        if item is None or isinstance(item, bool | type | ModuleType | FunctionType):
            continue
        if isinstance(item, str):
            yield str.__str__(item[: MAX_CHARACTERS + 1])
        elif isinstance(item, bytes | bytearray | memoryview):
            data = bytes(item[: MAX_CHARACTERS + 1])
            yield from (repr(data)[2:-1], data.decode(errors="replace"))
        elif isinstance(item, int) and item.bit_length() > 4096:
            continue
        elif isinstance(item, _SHOWN_WHOLE) or _is_address(item):
            yield str(item)
            yield item.isoformat() if isinstance(item, date) else ""
        elif _is_many_ids(item):
            yield _ANY_NUMBER
        elif id(item) not in seen:
            seen[id(item)] = item
            inside = list(islice(_contents(item, in_object), room + 1))
            if (room := room - len(inside)) < 0:
                yield None
                return
            pending += inside


def _is_many_ids(item: Any) -> bool:
    is_long = type(item) in (list, tuple, set, frozenset) and 1000 < len(item) <= 1_000_000
    return is_long and type(next(iter(item))) is int and set(map(type, item)) == {int}


def _is_address(item: object) -> bool:
    kind = type(item)
    is_theirs = kind.__module__.partition(".")[0] in _ADDRESS_PACKAGES or kind.__name__ == "URL"
    return is_theirs and not (isinstance(item, BaseModel) or hasattr(item, "get_secret_value"))


def _contents(item: object, in_object: bool) -> Iterator[tuple[object, bool]]:
    if isinstance(item, Mapping):
        for key, value in item.items():
            yield value, in_object
            if not (isinstance(key, str) and _FIELD_NAME.fullmatch(key)):
                yield key, in_object
    elif isinstance(item, MutableSequence | tuple | Set | deque):
        yield from ((value, in_object) for value in item)
    elif is_dataclass(item):
        yield from ((getattr(item, field.name, None), in_object) for field in fields(item))
    elif isinstance(item, BaseModel):
        yield from ((value, in_object) for _, value in item)
    elif hasattr(item, "get_secret_value"):
        yield item.get_secret_value(), in_object
    elif hasattr(item, "ListFields"):  # protobuf
        yield from ((value, in_object) for _, value in item.ListFields())
    elif not in_object:
        # One level only: a client or a connection leads on to the whole program.
        slots = (name for cls in type(item).__mro__ for name in vars(cls).get("__slots__", ()))
        yield from ((getattr(item, name, None), True) for name in ("__dict__", *slots))
