"""Reads an error and those inside it, without importing its library or trusting its code.

A class goes by its top-level package and its name, as in "redis.ConnectionError", since libraries
move classes between their private modules.
"""

import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any


def kinds(error: BaseException) -> list[str]:
    """The error's classes, the most specific first."""
    try:
        return [
            f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}" for cls in type(error).__mro__
        ]
    except Exception:
        return []


def is_a(error: BaseException, *names: str) -> bool:
    return any(kind in names for kind in kinds(error))


def is_from(error: BaseException, packages: Container[str]) -> bool:
    return any(kind.partition(".")[0] in packages for kind in kinds(error))


def look_up(error: BaseException, table: Mapping[str, bool | None]) -> bool | None:
    """The entry for the most specific of the error's classes that has one."""
    return next((table[kind] for kind in kinds(error) if kind in table), None)


def attribute(owner: object, *path: str) -> Any:
    """`owner.a.b`, or None where that is missing or raises."""
    try:
        for name in path:
            owner = getattr(owner, name)
    except Exception:
        return None
    return owner


def slot(error: BaseException, name: str, of: type[BaseException] = BaseException) -> Any:
    """What the interpreter stores for the error, whatever a subclass puts in front of it."""
    return vars(of)[name].__get__(error)


def message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


_CONNECTION = re.compile(
    "Connect|Disconnect|Reconnect|Time[dO]?[oO]ut|Network|Transport|Socket|Unreachable"
    "|^Service(Request|Response)Error|^HTTPClientError|^ResponseStreaming|^RemoteProtocol"
)
_REFUSED = re.compile("Auth|Access|Cert|SSL|TLS|Config|Invalid|Lock|Unsupported|NotFound")
_WRAPPING_PACKAGES = {"aiohttp", "httpcore", "requests", "sqlalchemy", "urllib", "urllib3"}


def is_about_a_connection(error: BaseException) -> bool:
    """Whether its class is named as libraries name their wrappers of a socket's errors."""
    for kind in kinds(error):
        package, _, name = kind.partition(".")
        if package in sys.stdlib_module_names or _REFUSED.search(name):
            return False
        if _CONNECTION.search(name):
            return True
    return False


def is_a_librarys(error: BaseException) -> bool:
    """Whether its class comes from an installed package, and not from the application's own code."""
    file = attribute(sys.modules.get(str(attribute(type(error), "__module__"))), "__file__")
    return "-packages" in str(file)


def _wraps_its_context(error: BaseException) -> bool:
    """Whether the package that defines it has caught the error before it."""
    caught = slot(error, "__context__")
    traceback = caught and slot(caught, "__traceback__")
    module = str(traceback.tb_frame.f_globals.get("__name__")) if traceback else ""
    return is_from(error, {module.partition(".")[0]})


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then everything that it wraps, depth first and each once.

    `__context__` counts only in a library's wrapper: a bug in an `except` block has one too.
    """
    return walk(error, lambda outer: [*members(outer), *wrapped(outer)])


def walk(
    error: BaseException, inside: Callable[[BaseException], Sequence[BaseException]]
) -> Iterator[BaseException]:
    seen: dict[int, BaseException] = {}
    pending = [error]
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen[id(error)] = error
            yield error
            pending.extend(reversed(inside(error)))


def members(error: BaseException) -> Sequence[BaseException]:
    """The members of an exception group. Other errors have none."""
    if issubclass(type(error), BaseExceptionGroup):
        return tuple(slot(error, "exceptions", of=BaseExceptionGroup))
    return ()


def wrapped(error: BaseException) -> Sequence[BaseException]:
    """The error's `__cause__`, then whatever a known library keeps in other places."""
    held = [slot(error, "__cause__")]
    if is_from(error, _WRAPPING_PACKAGES):
        fields = slot(error, "__dict__")
        held += [fields.get("reason"), fields.get("orig"), *slot(error, "args")]
    elif is_about_a_connection(error):
        fields = slot(error, "__dict__")
        extra = fields.get("kwargs")
        held += [
            *slot(error, "args"),
            *fields.values(),
            *(extra.values() if type(extra) is dict else ()),
        ]
        held += [slot(error, "__context__")] if _wraps_its_context(error) else []
    return [inner for inner in held if issubclass(type(inner), BaseException)]
