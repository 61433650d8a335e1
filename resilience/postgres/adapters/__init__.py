"""One adapter for each database client, and the annotation that chooses it.

An adapter borrows a connection, gives `Receipts` a `Link` to it, and lends it to users' code as the
object that they asked for. This module imports no client: it tells them by their classes' names.
"""

import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin

from resilience._internal.annotations import resolve, spelling, underlying

Isolation = Literal["read committed", "repeatable read", "serializable"]

# By package and class: whether it is async. The package is the adapter's name.
_CLIENTS = {
    "psycopg.Connection": False,
    "psycopg.AsyncConnection": True,
    "sqlalchemy.Session": False,
    "sqlalchemy.Connection": False,
    "sqlalchemy.AsyncSession": True,
    "sqlalchemy.AsyncConnection": True,
    "asyncpg.Connection": True,
    "asyncpg.PoolConnectionProxy": True,
}
_PSYCOPG_NAME = re.compile(r"""['"]?(psycopg\.)?(Async)?Connection\b""")
KNOWN = (
    "psycopg's Connection or AsyncConnection; SQLAlchemy's Session, AsyncSession, Connection or "
    "AsyncConnection; or asyncpg's Connection"
)


@dataclass(frozen=True)
class Transaction:
    """The transaction that some work asks for."""

    library: str = "psycopg"
    kind: Any = None
    """The class that the work is given or, for Django, the database's alias."""
    is_async: bool | None = None
    """None if either will do."""
    isolation: Isolation | None = None

    def check(self, *, is_async: bool) -> None:
        """Raise `ValueError` if this work can't have it."""
        if self.is_async not in (None, is_async):
            name = (
                "atomic" if self.library == "django" else f"{self.library}'s {self.kind.__name__}"
            )
            raise ValueError(f"{name} needs {'`async def`' if self.is_async else 'a plain `def`'}")


def for_class(annotation: Any) -> Transaction | None:
    """None unless it is a client's class, or a subclass of one."""
    annotation = underlying(annotation)
    kind = get_origin(annotation) or annotation
    for base in getattr(kind, "__mro__", ()):
        library = base.__module__.partition(".")[0]
        if (is_async := _CLIENTS.get(f"{library}.{base.__name__}")) is not None:
            return Transaction(library, kind, is_async)
    return None


def for_parameter(parameter: inspect.Parameter, function: Callable[..., Any]) -> Transaction:
    """For a parameter that is certain to get a connection. Raises `ValueError` for an unknown one."""
    try:
        annotation = underlying(resolve(parameter.annotation, function))
    except NameError, TypeError, AttributeError:
        spelled = spelling(parameter.annotation)
        if _PSYCOPG_NAME.match(spelled):
            return Transaction()
        raise ValueError(
            f"the annotation of {parameter.name}, {spelled}, can't be resolved; "
            "import it at the top of the module, outside `if TYPE_CHECKING`"
        ) from None
    is_union = get_origin(annotation) is Union
    members = [m for m in get_args(annotation) if m is not type(None)] if is_union else [annotation]
    found = [Transaction() if m in (Any, object) else for_class(m) for m in members]
    if len(found) == 1 and found[0]:
        return found[0]
    if all(each and each.library == "psycopg" for each in found):
        return Transaction()
    raise ValueError(f"{parameter.name} should be annotated with {KNOWN}")


def for_django(atomic: bool | str) -> Transaction:
    return Transaction("django", "default" if atomic is True else atomic, is_async=False)


def checked_isolation(isolation: object, *, has_transaction: bool) -> Any:
    if isolation is None:
        return None
    level = " ".join(str(isolation).lower().replace("_", " ").split())
    if level not in get_args(Isolation):
        raise ValueError(f"isolation should be one of {', '.join(map(repr, get_args(Isolation)))}")
    if not has_transaction:
        raise ValueError("isolation needs a transaction: take `db`, or set atomic=True")
    return level


def in_django_test() -> bool:
    """Whether Django's test runner or pytest-django has set this process up."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def uses_django() -> bool:
    """Whether the application has loaded Django's database layer, and its settings."""
    return "django.db" in sys.modules and bool(sys.modules["django.conf"].settings.configured)
