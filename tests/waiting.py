"""Waiting for a condition, in place of sleeping for a guessed time."""

import asyncio
import inspect
import time

INTERVAL = 0.02


def until(condition, timeout=20):
    """Poll `condition` and return its first truthy value."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise never_held(condition, timeout, f"it last gave {value!r}")
        time.sleep(INTERVAL)
    if inspect.iscoroutine(value):
        value.close()
        raise TypeError("until() can't await a condition; use eventually()")
    return value


async def eventually(condition, timeout=20):
    """Poll `condition`, which may be sync or async, and return its first truthy value."""
    __tracebackhide__ = True
    outcome = "it never returned"
    try:
        async with asyncio.timeout(timeout) as limit:
            while True:
                value = condition()
                if inspect.isawaitable(value):
                    value = await value
                if value:
                    return value
                outcome = f"it last gave {value!r}"
                await asyncio.sleep(INTERVAL)
    except TimeoutError:
        if not limit.expired():
            raise
    raise never_held(condition, timeout, outcome)


def never_held(condition, timeout, outcome):
    try:
        described = inspect.getsource(condition).strip()
    except OSError, TypeError:
        described = repr(condition)
    return AssertionError(f"Waited {timeout} s for this condition, and {outcome}:\n{described}")
