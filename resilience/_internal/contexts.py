"""`contextlib`'s two decorators, for blocks that a user's exception passes through.

`contextlib` assigns to the exception's `__traceback__`. A frozen dataclass refuses that, and the
user's error would be replaced by a `FrozenInstanceError`.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from typing import Any


def context_manager[**P, T](
    function: Callable[P, Generator[T]],
) -> Callable[P, AbstractContextManager[T, None]]:
    """Like `contextlib.contextmanager`, for a generator that swallows no exception."""
    return functools.wraps(function)(lambda *args, **kwargs: _Block(function(*args, **kwargs)))


def async_context_manager[**P, T](
    function: Callable[P, AsyncGenerator[T]],
) -> Callable[P, AbstractAsyncContextManager[T, None]]:
    """Like `contextlib.asynccontextmanager`, for a generator that swallows no exception."""
    return functools.wraps(function)(lambda *args, **kwargs: _AsyncBlock(function(*args, **kwargs)))


class _Block[T](AbstractContextManager[T, None]):
    """Runs a generator around a `with` block."""

    def __init__(self, generator: Generator[T]) -> None:
        self._generator = generator

    def __enter__(self) -> T:
        return next(self._generator)

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            with suppress(StopIteration):
                self._generator.throw(error) if error is not None else next(self._generator)
        except BaseException as raised:
            if not _is_same(raised, error, traceback):
                raise


class _AsyncBlock[T](AbstractAsyncContextManager[T, None]):
    """Runs an async generator around an `async with` block."""

    def __init__(self, generator: AsyncGenerator[T]) -> None:
        self._generator = generator

    async def __aenter__(self) -> T:
        return await anext(self._generator)

    async def __aexit__(self, _: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            await (self._generator.athrow(error) if error is not None else anext(self._generator))
        except StopAsyncIteration:
            pass
        except BaseException as raised:
            if not _is_same(raised, error, traceback):
                raise


def _is_same(raised: BaseException, error: BaseException | None, traceback: Any) -> bool:
    """Whether the generator let `error` through. If so, its frames are taken off the traceback."""
    if error is None:
        return False
    # A generator turns these two into a RuntimeError.
    converted = isinstance(error, StopIteration | StopAsyncIteration) and raised.__cause__ is error
    error.with_traceback(traceback)
    return raised is error or converted
