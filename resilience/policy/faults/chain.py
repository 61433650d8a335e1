"""Find the errors inside an error."""

from collections.abc import Callable, Iterator, Sequence

from resilience.policy.faults.reading import is_from, slot

_WRAPPING_PACKAGES = {"aiohttp", "httpcore", "requests", "sqlalchemy", "urllib", "urllib3"}


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then everything that it wraps, depth first and each once.

    `__context__` is left out: a bug in an `except` block has a transient context too.
    """
    return walk(error, lambda outer: [*members(outer), *wrapped(outer)])


def walk(
    error: BaseException, inside: Callable[[BaseException], Sequence[BaseException]]
) -> Iterator[BaseException]:
    seen: dict[int, BaseException] = {}
    pending = [error]
    while pending:
        error = pending.pop()
        if id(error) not in seen:
            seen[id(error)] = error
            yield error
            pending.extend(reversed(inside(error)))


def members(error: BaseException) -> Sequence[BaseException]:
    """The members of an exception group. Other errors have none."""
    if issubclass(type(error), BaseExceptionGroup):
        return tuple(slot(error, "exceptions", of=BaseExceptionGroup))
    return ()


def wrapped(error: BaseException) -> Sequence[BaseException]:
    """The error's `__cause__`, then whatever a known library keeps in other places."""
    held = [slot(error, "__cause__")]
    if is_from(error, _WRAPPING_PACKAGES):
        fields = slot(error, "__dict__")
        held += [fields.get("reason"), fields.get("orig"), *slot(error, "args")]
    return [inner for inner in held if issubclass(type(inner), BaseException)]
