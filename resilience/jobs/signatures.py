"""The shapes of job that the calls which start one accept, so that type checkers can check inputs.

`V` is the type of the input, and `T` that of the result. mypy can't infer `T` from
`Async[T] | T`, so each call has two overloads for each shape.
"""

from collections.abc import Callable, Coroutine, Mapping
from typing import Any, Concatenate, Protocol

from resilience.jobs.target import Target


class _TakesDb[T](Protocol):
    """A job that can be called with only `db`."""

    def __call__(self, *, db: Any) -> T: ...


class _TakesContext[T](Protocol):
    """A job that can be called with only `context`."""

    def __call__(self, *, context: Any) -> T: ...


class _TakesBoth[T](Protocol):
    """A job that can be called with only `db` and `context`."""

    def __call__(self, *, db: Any, context: Any) -> T: ...


class _BeginsWithDb[T](Protocol):
    """A job whose input comes after `db`."""

    def __call__(self, db: Any, *args: Any, **kwargs: Any) -> T: ...


class _BeginsWithContext[T](Protocol):
    """A job whose input comes after `context`."""

    def __call__(self, context: Any, *args: Any, **kwargs: Any) -> T: ...


type Async[T] = Coroutine[Any, Any, T]
type Untyped = str | type | Target
"""A name, a workflow or a class."""
type NoInput[T] = Callable[[], T] | _TakesDb[T] | _TakesContext[T] | _TakesBoth[T]
type OneInput[V, T] = Callable[Concatenate[V, ...], T]
type LateInput[T] = _BeginsWithDb[T] | _BeginsWithContext[T]
type Several[T] = Callable[Concatenate[Any, Any, ...], T]
type Named = Mapping[str, Any]
