"""`@resilient`."""

import functools
import inspect
from collections.abc import Callable
from time import monotonic
from typing import Any, TypeVar, Unpack, overload

from resilience._internal.nesting import Collected, collecting, tell_outer_layer
from resilience._internal.sync_bridge import run_blocking
from resilience.attempts.config import RetryConfig
from resilience.policy.policy import RetryKeys
from resilience.retry.plain import Call, result_of
from resilience.temporal import context
from resilience.temporal.sdk_internals import ACTIVITY

_CONFIG = "__resilience_config__"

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
    marks = vars(functools.update_wrapper(wrapper, function))
    marks[_CONFIG], config.activity_name = (
        config,
        lambda: getattr(marks.get(ACTIVITY), "name", None),
    )
    return wrapper


def config_of(function: object) -> RetryConfig | None:
    """None unless `function` is `@resilient`."""
    return getattr(function, _CONFIG, None)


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
    """Validate the settings on the first call, not in an outage. A workflow may not read files."""
    if context.in_workflow():
        return False
    config.policy()
    if is_activity:
        from resilience.temporal.activity_host import current_state

        current_state()
    return True


def _activity_host(definition: Any) -> Any:
    """The module that hosts activities, if this function is the running activity."""
    if not context.in_activity():
        return None
    from resilience.temporal import activity_host

    return activity_host if activity_host.is_the_running_activity(definition.name) else None


# The two wrappers are the cost of every successful call, so they call nothing that they needn't.


def _wrap_sync(function: Callable[..., Any], config: RetryConfig) -> Callable[..., Any]:
    checked = False

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            call = functools.partial(function, *args, **kwargs)
            attempt = host.run_activity(config, call, (args, kwargs), is_async=False)
            return host.result_of(run_blocking(attempt))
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
        call = functools.partial(function, *args, **kwargs)
        retries = Call(config, call, (args, kwargs), started, collected, failure, is_async=False)
        return result_of(run_blocking(retries.retry()))

    marks = vars(wrapper)
    return wrapper


def _wrap_async(function: Callable[..., Any], config: RetryConfig) -> Callable[..., Any]:
    checked = False

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            call = functools.partial(function, *args, **kwargs)
            return host.result_of(
                await host.run_activity(config, call, (args, kwargs), is_async=True)
            )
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
        call = functools.partial(function, *args, **kwargs)
        retries = Call(config, call, (args, kwargs), started, collected, failure, is_async=True)
        return result_of(await retries.retry())

    marks = vars(wrapper)
    return wrapper
