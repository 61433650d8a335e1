"""`@resilient`."""

import functools
import inspect
from collections.abc import Callable
from contextvars import Token
from time import monotonic
from typing import Any, TypeVar, Unpack, cast, overload

from resilience._internal.nesting import OUTER, Collected, collecting, tell_outer_layer
from resilience._internal.sync_bridge import run_blocking
from resilience.attempts.config import RetryConfig
from resilience.policy.policy import RetryKeys
from resilience.postgres.adapters import Isolation, for_django
from resilience.retry.plain import Call, result_of
from resilience.temporal import context
from resilience.temporal.activity_body import ActivityBody
from resilience.temporal.sdk_internals import ACTIVITY, hide_parameter

_MARK = "__resilience_retries__"

_UNSET = Token.MISSING

F = TypeVar("F", bound=Callable[..., Any])


class Options(RetryKeys, total=False):
    """The arguments of `@resilient`."""

    name: str | None
    atomic: bool | str
    isolation: Isolation | None


@overload
def resilient(function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def resilient(**options: Unpack[Options]) -> Callable[[F], F]: ...
def resilient(function: Any = None, /, **options: Any) -> Any:
    """Retry a function's transient faults, with backoff and jitter. Other errors pass at once.

    Each attempt runs the whole function, so it must be safe to run again. If the function is a
    Temporal activity, Temporal carries the retries out. In workflow code it is called once.

    `name` is the job's name in logs and in `[retry.jobs.NAME]`; the default is the activity's or
    the function's. The keys of `[retry]` are options too, and overrule it.

    An activity may take `db`, annotated with a database client's class, or be `atomic` in Django.
    Its callers pass no `db`, and that work commits once. `isolation` is its transaction's level.
    """
    if function is None:
        return functools.partial(resilient, **options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(resilient(function.__func__, **options))
    name, atomic = options.pop("name", None), options.pop("atomic", False)
    isolation, awaits = options.pop("isolation", None), is_async(function)
    config = RetryConfig(name, options, getattr(function, "__name__", type(function).__name__))
    disguised = not awaits and inspect.iscoroutinefunction(inspect.unwrap(function))
    called = _refusing_coroutines(function) if disguised else function
    body = ActivityBody(called, is_async=awaits, atomic=atomic, isolation=isolation)
    plain = in_django_transaction(called, atomic, body.isolation)
    wrapper = (_wrap_async if awaits else _wrap_sync)(plain, config, body)
    marks = vars(functools.update_wrapper(wrapper, function))
    marks[_MARK] = config, body
    config.activity_name = lambda: getattr(marks.get(ACTIVITY), "name", None)
    if body.names_db:
        hide_parameter(wrapper, body.signature, "db", lambda: body.takes)
    return wrapper


def parts_of(function: object) -> tuple[RetryConfig, ActivityBody] | None:
    """None unless `function` is `@resilient`."""
    return getattr(function, _MARK, None)


def in_django_transaction(function: F, atomic: bool | str, isolation: str | None) -> F:
    """For a direct call of `atomic` work, which has a transaction but no receipt."""

    def call(*args: Any, **kwargs: Any) -> Any:
        from resilience.postgres.adapters.django import call_atomically

        return call_atomically(for_django(atomic).kind, isolation, function, *args, **kwargs)

    return cast(F, call) if atomic else function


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

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if inspect.iscoroutine(result := function(*args, **kwargs)):
            result.close()
            raise TypeError("a plain decorator hides this `async def`; put @resilient below it")
        return result

    return checked


def _check_settings(config: RetryConfig, body: ActivityBody, is_activity: bool) -> bool:
    """Validate the settings on the first call, not in an outage. A workflow may not read files."""
    if context.in_workflow():
        return False
    config.policy()
    if is_activity:
        from resilience.temporal.activity_host import check_activity, current_state

        state = current_state()
        if context.in_activity():
            check_activity(state, config, body)
        return context.in_activity()
    return True


def _activity_host(definition: Any) -> Any:
    """The module that hosts activities, if this function is the running activity."""
    if not context.in_activity():
        return None
    from resilience.temporal import activity_host

    return activity_host if activity_host.is_the_running_activity(definition.name) else None


# The two wrappers are the cost of every successful call, so they call nothing that they needn't.


def _wrap_sync(
    function: Callable[..., Any], config: RetryConfig, body: ActivityBody
) -> Callable[..., Any]:
    checked = False

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, body, ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            return host.result_of(run_blocking(host.run_activity(config, body, args, kwargs)))
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        if token.old_value is not _UNSET:
            collected[OUTER] = token.old_value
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


def _wrap_async(
    function: Callable[..., Any], config: RetryConfig, body: ActivityBody
) -> Callable[..., Any]:
    checked = False

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        nonlocal checked
        if not checked:
            checked = _check_settings(config, body, ACTIVITY in marks)
        if ACTIVITY in marks and (host := _activity_host(marks[ACTIVITY])):
            return host.result_of(await host.run_activity(config, body, args, kwargs))
        started = monotonic()
        collected: Collected = {}
        token = collecting.set(collected)
        if token.old_value is not _UNSET:
            collected[OUTER] = token.old_value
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
