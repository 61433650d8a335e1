"""`@resilient`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Unpack, cast, overload

from resilience._internal.annotations import wrapping
from resilience.attempts.config import RetryConfig
from resilience.policy.policy import RetryKeys
from resilience.postgres.adapters import Isolation, for_django
from resilience.retry.wrappers import wrap_async, wrap_sync
from resilience.temporal.body import Body
from resilience.temporal.sdk_internals import ACTIVITY, hide_parameter

_MARK = "__resilience_retries__"


class Options(RetryKeys, total=False):
    """The arguments of `@resilient`."""

    name: str | None
    atomic: bool | str
    isolation: Isolation | None


@overload
def resilient[F: Callable[..., Any]](function: F, /, **options: Unpack[Options]) -> F: ...
@overload
def resilient[F: Callable[..., Any]](**options: Unpack[Options]) -> Callable[[F], F]: ...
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
    body = Body(function, is_async=awaits, atomic=atomic, isolation=isolation)
    plain = in_django_transaction(function, atomic, body.isolation)
    wrapper = (wrap_async if awaits else wrap_sync)(plain, config, body)
    marks = vars(wrapping(wrapper, function))
    marks[_MARK] = config, body
    config.activity_name = lambda: getattr(marks.get(ACTIVITY), "name", None)
    if body.names_db:
        hide_parameter(wrapper, body.signature, "db", lambda: body.takes)
    return wrapper


def ours[F: Callable[..., Any]](function: F, name: str, **keys: Unpack[RetryKeys]) -> F:
    """Retry a call of our own. The resources and the hook in `[retry]` are for users' work."""
    keys["uses"], keys["on_give_up"] = (), None
    return resilient(function, name=name, **keys)


def parts_of(function: object) -> tuple[RetryConfig, Body] | None:
    """None unless `function` is `@resilient`."""
    return getattr(function, _MARK, None)


def in_django_transaction[F: Callable[..., Any]](
    function: F, atomic: bool | str, isolation: str | None
) -> F:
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
