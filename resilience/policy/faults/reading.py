"""Read an error without importing its library, and without trusting its code to work.

A class goes by its top-level package and its name, as in "redis.ConnectionError", since libraries
move classes between their private modules.
"""

from collections.abc import Container, Mapping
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
