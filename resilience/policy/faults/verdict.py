"""Weigh an error and those inside it into one verdict.

Each rule answers True for transient, False for permanent, and None for "can't tell".
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from resilience.errors import LockLost, LockTimeout, Permanent, RetryLater, Transient
from resilience.policy.faults import http, network, postgres, protocols
from resilience.policy.faults.reading import causes, is_a, kinds, members, walk, wrapped

_RULES = (
    postgres.classify,
    protocols.classify_temporal,
    protocols.classify_reply,
    http.classify,
    network.classify,
)


def is_transient(error: BaseException) -> bool:
    """Whether another attempt may get past this error.

    The outermost error that settles the question decides. A group is transient if all its members
    are. Unknown errors and cancellations are not transient.
    """
    if is_cancellation(error):
        return False
    verdicts: dict[int, bool | None] = {}
    # A stack of our own, since a chain can be deeper than the interpreter's.
    pending: list[tuple[BaseException, Sequence[BaseException] | None]] = [(error, None)]
    while pending:
        current, inside = pending.pop()
        if inside is not None:
            found = _all_of([verdicts[id(inner)] for inner in inside])
            verdicts[id(current)] = network.classify_wrapper(current) if found is None else found
        elif id(current) not in verdicts:
            verdicts[id(current)] = _classify(current)
            if verdicts[id(current)] is None:
                inside = members(current) or wrapped(current)[:1]
                pending.append((current, inside))
                pending.extend((inner, None) for inner in inside)
    return verdicts[id(error)] is True


def service_fault(error: BaseException) -> Literal["throttled", "unavailable", "answered"] | None:
    """What an error says about the service that was called, by the outermost cause that tells."""
    for cause in causes(error):
        with suppress(Exception):
            if isinstance(cause, RetryLater):
                return "throttled"
            if isinstance(cause, LockLost | LockTimeout) or is_a(cause, "resilience.PoolTimeout"):
                return None
            if state := postgres.sqlstate(cause):
                return "unavailable" if state.startswith(("08", "57P", "HYT")) else None
            if any(".SMTP" in kind for kind in kinds(cause)) and protocols.reply_codes(cause):
                return "unavailable" if {421, -1} & {*protocols.reply_codes(cause)} else "answered"
            if answer := http.answer_in(cause):
                if answer == "permanent" and http.classify(cause) is None:
                    continue
                return (
                    None
                    if answer == "transient"
                    else "answered"
                    if answer == "permanent"
                    else answer
                )
            # What is left of the transient errors is about a connection, or is a timeout.
            tells = _classify(cause) or network.classify_wrapper(cause)
            if tells and not isinstance(cause, Transient) and is_transient(cause):
                return "unavailable"
    return None


def is_cancellation(error: BaseException) -> bool:
    """Whether the error asks the work to stop, or is a group that holds such an error.

    Causes don't count: the `TimeoutError` of `asyncio.timeout` is caused by a cancellation.
    """
    return any(_asks_to_stop(inner) for inner in walk(error, members))


def _asks_to_stop(error: BaseException) -> bool:
    return not issubclass(type(error), Exception) or is_a(
        error, "temporalio.CancelledError", "concurrent.CancelledError"
    )


def _classify(error: BaseException) -> bool | None:
    """What the error says by itself, whatever is inside it."""
    if _asks_to_stop(error) or issubclass(type(error), Permanent):
        return False
    if issubclass(type(error), Transient):
        return True
    for rule in _RULES:
        # An attribute can hold anything, and raising here would hide the job's own error.
        with suppress(Exception):
            if (verdict := rule(error)) is not None:
                return verdict
    return None


def _all_of(verdicts: Sequence[bool | None]) -> bool | None:
    if False in verdicts:
        return False
    return True if verdicts and all(verdicts) else None
