"""`@resilient`."""

import functools
import inspect
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar, Unpack, overload

from resilience._internal.nesting import Collected, collecting, tell_outer_layer
from resilience.attempts.config import ACTIVITY, RetryConfig
from resilience.policy.policy import RetryKeys
from resilience.retry.plain import Call
from resilience.temporal import context

F = TypeVar("F", bound=Callable[..., Any])


@overload
def resilient(function: F, /, *, name: str | None = None, **keys: Unpack[RetryKeys]) -> F: ...
@overload
def resilient(*, name: str | None = None, **keys: Unpack[RetryKeys]) -> Callable[[F], F]: ...
def resilient(function: Any = None, /, *, name: str | None = None, **keys: Any) -> Any:
    """Retry a function's transient faults, with backoff and jitter. Other errors pass at once.

    Each attempt runs the whole function, so it must be safe to run again. If the function is a
    Temporal activity, Temporal carries the retries out. In workflow code it is called once.

    `name` is the job's name in logs and in `[retry.jobs.NAME]`; the default is the activity's or
    the function's. `keys` are those of `[retry]`, and overrule it.
    """
    if function is None:
        return functools.partial(resilient, name=name, **keys)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(resilient(function.__func__, name=name, **keys))
    wrap = _wrap_async if is_async(function) else _wrap_sync
    config = RetryConfig(name, keys, getattr(function, "__name__", type(function).__name__))
    disguised = wrap is _wrap_sync and inspect.iscoroutinefunction(inspect.unwrap(function))
    wrapper = wrap(_refusing_coroutines(function) if disguised else function, config)
    config.attach(functools.update_wrapper(wrapper, function))
    return wrapper


def is_async(function: object) -> bool:
    """Whether calls of `function` are awaited. Refuses what can't be run again from its start."""
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"only a function can be retried, not {function!r}; pass options by name")
    bodies = (function, inspect.unwrap(function), type(function).__call__)
    if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in bodies):
        raise TypeError(
            f"{getattr(function, '__name__', 'this')} is a generator, and a retry would repeat "
            "what it has yielded; decorate the function that consumes it"
        )
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(bodies[2])


def _refusing_coroutines(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain wrapper around an `async def` may run it, or return before it can fail."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutine(result := function(*args, **kwargs)):
            result.close()
            raise TypeError("a plain decorator hides this `async def`; put @resilient below it")
        return result

    return checked


def _check_settings(config: RetryConfig, is_activity: bool) -> bool:
    """Meet a wrong setting at the first call, not in an outage. A workflow may not read files."""
    if context.in_workflow():
        return False
    config.policy()
    if is_activity:
        from resilience.attempts.breaker import Outages

        Outages.current()
    return True


def _as_activity(config: RetryConfig, definition: Any, arguments: object) -> Any:
    if not context.in_activity():
        return None
    from resilience.temporal.activity_host import ActivityAttempt

    return ActivityAttempt.of_running(config, definition.name, arguments)


# The two wrappers are the cost of every successful call, so they call nothing that they needn't.


def _wrap_sync(function: Callable[..., Any], config: RetryConfig) -> Callable[..., Any]:
    checked = False

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, ACTIVITY in marks)
        if ACTIVITY in marks and (attempt := _as_activity(config, marks[ACTIVITY], (args, kwargs))):
            return attempt.run_blocking(functools.partial(function, *args, **kwargs))
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        try:
            return function(*args, **kwargs)
        except Exception as error:
            failure = error
        finally:
            collecting.reset(token)
            if collected:
                tell_outer_layer(collected)
        return Call(config, function, args, kwargs, started, collected, failure).retry()

    marks = vars(wrapper)
    return wrapper


def _wrap_async(function: Callable[..., Any], config: RetryConfig) -> Callable[..., Any]:
    checked = False

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, ACTIVITY in marks)
        if ACTIVITY in marks and (attempt := _as_activity(config, marks[ACTIVITY], (args, kwargs))):
            return await attempt.run(functools.partial(function, *args, **kwargs))
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        try:
            return await function(*args, **kwargs)
        except Exception as error:
            failure = error
        finally:
            try:  # noqa: SIM105 (`suppress` would double the cost of a call)
                collecting.reset(token)
            except ValueError:  # the garbage collector closed us, in some other context
                pass
            if collected:
                tell_outer_layer(collected)
        return await Call(config, function, args, kwargs, started, collected, failure).retry_async()

    marks = vars(wrapper)
    return wrapper
