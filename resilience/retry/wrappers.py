"""The wrappers that `@resilient` puts around a function. They make its first attempt directly."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Coroutine
from contextvars import Token
from time import monotonic
from typing import Any

from resilience import settings
from resilience._internal.nesting import (
    OUTER,
    Collected,
    FurtherAttempt,
    collecting,
    tell_outer_layer,
)
from resilience._internal.sync_bridge import run_blocking
from resilience.attempts.attempt import Outcome
from resilience.attempts.config import RetryConfig
from resilience.postgres.resources import current_resources
from resilience.retry.plain import Call, result_of
from resilience.temporal import context
from resilience.temporal.body import Body
from resilience.temporal.sdk_internals import ACTIVITY

_UNSET = Token.MISSING
_PLAIN_TYPES: set[type] = set()
"""Types of result that are known not to be awaitable."""


class _Calls:
    """All that a function's wrapper does but for a first attempt that needs nothing else."""

    def __init__(self, function: Callable[..., Any], config: RetryConfig, body: Body) -> None:
        self._function, self._config, self._body = function, config, body
        self.direct_under: object = _UNSET
        """The settings under which it is known to use no resource."""
        self._checked_under: object = _UNSET
        self._names: list[str] = []

    def can_go_ahead(self, is_activity: bool) -> bool:
        """Whether no resource holds a call up. The settings are validated here, not in an outage."""
        if self._checked_under is not settings.loaded:
            if context.in_workflow():  # which may not read files
                return True
            self._check(is_activity)
        if not self._names:
            return True
        return all(map(current_resources().is_clear, self._names)) or context.in_workflow()

    def _check(self, is_activity: bool) -> None:
        self._body.check_uses(self._config)
        self._names = [name for name, _ in self._config.templates("*")]
        if is_activity:
            from resilience.temporal.activity_host import check_activity, current_state

            state = current_state()
            if not context.in_activity():
                return
            check_activity(state, self._config, self._body)
        self._checked_under = settings.loaded
        self.direct_under = _UNSET if self._names else settings.loaded

    def rest_of(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        is_async: bool,
        first: tuple[float, Collected, Exception] | None = None,
    ) -> Coroutine[Any, Any, Outcome]:
        """`first` has the start, the collection and the error of an attempt that has been made."""
        outer = collecting.get(None)
        started, collected, error = first or (
            monotonic(),
            {} if outer is None else {OUTER: outer},
            None,
        )
        call = functools.partial(self._function, *args, **kwargs)
        uses = functools.partial(self._body.uses, self._config, args, kwargs, has_db=True)
        named = functools.partial(self._body.named, args, kwargs, has_db=True)
        return Call(
            self._config, call, (args, kwargs), named, uses, started, collected, error, is_async
        ).retry()

    def in_turn(self, args: Any, kwargs: Any) -> Any:
        """A sync call that has to wait for its resources."""
        return self._refuse_awaitable(
            result_of(run_blocking(self.rest_of(args, kwargs, is_async=False)))
        )

    def checked(
        self, result: Any, args: Any, kwargs: Any, started: float, collected: Collected
    ) -> Any:
        """A plain function may return an awaitable, and then it is the awaiting that can fail."""

        async def awaited() -> Any:
            try:
                with FurtherAttempt(collected):
                    return await result
            except Exception as error:
                failure = error
            first = started, collected, failure
            return result_of(await self.rest_of(args, kwargs, is_async=True, first=first))

        if not inspect.isawaitable(result):
            if len(_PLAIN_TYPES) < 1000:
                _PLAIN_TYPES.add(type(result))
            return result
        if inspect.iscoroutine(result) and not self._names:
            return awaited()
        if asyncio.isfuture(result) and not self._names:
            return result.get_loop().create_task(awaited())
        return self._refuse_awaitable(result)

    def _refuse_awaitable(self, result: Any) -> Any:
        if not inspect.isawaitable(result):
            return result
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError(
            f"{self._config.name} returned an awaitable {type(result).__name__}, which @resilient "
            "can't protect from here; make it an `async def` that awaits it"
        )


def _activity_host(definition: Any) -> Any:
    """The module that hosts activities, if this function is the running activity."""
    if not context.in_activity():
        return None
    from resilience.temporal import activity_host

    return activity_host if activity_host.is_the_running_activity(definition.name) else None


# The two wrappers are the cost of every successful call, so they call nothing that they needn't.


def wrap_sync(function: Callable[..., Any], config: RetryConfig, body: Body) -> Callable[..., Any]:
    calls = _Calls(function, config, body)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_direct = calls.direct_under is settings.loaded or calls.can_go_ahead(ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            return host.result_of(run_blocking(host.run_activity(config, body, args, kwargs)))
        if not is_direct:
            return calls.in_turn(args, kwargs)
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        if token.old_value is not _UNSET:
            collected[OUTER] = token.old_value
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            first = started, collected, error
        else:
            if type(result) in _PLAIN_TYPES:
                return result
            return calls.checked(result, args, kwargs, started, collected)
        finally:
            collecting.reset(token)
            if collected:
                tell_outer_layer(collected)
        result = result_of(run_blocking(calls.rest_of(args, kwargs, is_async=False, first=first)))
        return calls.checked(result, args, kwargs, started, collected)

    marks = vars(wrapper)
    return wrapper


def wrap_async(function: Callable[..., Any], config: RetryConfig, body: Body) -> Callable[..., Any]:
    calls = _Calls(function, config, body)

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        is_direct = calls.direct_under is settings.loaded or calls.can_go_ahead(ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            return host.result_of(await host.run_activity(config, body, args, kwargs))
        if not is_direct:
            return result_of(await calls.rest_of(args, kwargs, is_async=True))
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        if token.old_value is not _UNSET:
            collected[OUTER] = token.old_value
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            first = started, collected, error
        finally:
            try:  # noqa: SIM105 (`suppress` would double the cost of a call)
                collecting.reset(token)
            except ValueError:  # the garbage collector closed us, in some other context
                pass
            if collected:
                tell_outer_layer(collected)
        return result_of(await calls.rest_of(args, kwargs, is_async=True, first=first))

    marks = vars(wrapper)
    return wrapper
