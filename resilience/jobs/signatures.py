"""The shapes of job that the calls which start one accept, so that type checkers can check inputs.

`V` is the type of the input, and `T` that of the result. mypy can't infer `T` from
`Async[T] | T`, so each call has two overloads for each shape.
"""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Protocol, TypeAlias, TypeVar

from resilience.jobs.target import Target

V = TypeVar("V")
T = TypeVar("T")
_R = TypeVar("_R", covariant=True)


class _TakesDb(Protocol[_R]):
    """A job that can be called with only `db`."""

    def __call__(self, *, db: Any) -> _R: ...


class _TakesContext(Protocol[_R]):
    """A job that can be called with only `context`."""

    def __call__(self, *, context: Any) -> _R: ...


class _TakesBoth(Protocol[_R]):
    """A job that can be called with only `db` and `context`."""

    def __call__(self, *, db: Any, context: Any) -> _R: ...


class _BeginsWithDb(Protocol[_R]):
    """A job whose input comes after `db`."""

    def __call__(self, db: Any, *args: Any, **kwargs: Any) -> _R: ...


class _BeginsWithContext(Protocol[_R]):
    """A job whose input comes after `context`."""

    def __call__(self, context: Any, *args: Any, **kwargs: Any) -> _R: ...


Async: TypeAlias = Coroutine[Any, Any, T]
Untyped: TypeAlias = str | type | Target
"""A name, a workflow or a class."""
NoInput: TypeAlias = Callable[[], T] | _TakesDb[T] | _TakesContext[T] | _TakesBoth[T]
OneInput: TypeAlias = Callable[Concatenate[V, ...], T]
LateInput: TypeAlias = _BeginsWithDb[T] | _BeginsWithContext[T]
Several: TypeAlias = Callable[Concatenate[Any, Any, ...], T]
Named: TypeAlias = Mapping[str, Any]
