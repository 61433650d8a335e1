"""What a retry decorator adds to a call that succeeds."""

import asyncio
from functools import partial
from time import perf_counter

import backoff
import opnieuw
import stamina
import tenacity

from benchmarks.report import compare, in_turns
from resilience import resilient

CALLS = 50_000
OPNIEUW = {"retry_on_exceptions": OSError, "max_calls_total": 6}


def add(a, b):
    return a + b


async def add_async(a, b):
    return a + b


def time_sync(function):
    started = perf_counter()
    for n in range(CALLS):
        total = function(n, 1)
    assert total == CALLS
    return (perf_counter() - started) / CALLS * 1e6


def time_async(function):
    async def calls():
        started = perf_counter()
        for n in range(CALLS):
            total = await function(n, 1)
        assert total == CALLS
        return (perf_counter() - started) / CALLS * 1e6

    return asyncio.run(calls())


for kind, function, timer, opnieuw_retry in (
    ("sync", add, time_sync, opnieuw.retry),
    ("async", add_async, time_async, opnieuw.retry_async),
):
    decorators = {
        "resilience": resilient,
        "resilience, with uses": resilient(uses="payments"),
        "opnieuw": opnieuw_retry(**OPNIEUW),
        "backoff": backoff.on_exception(backoff.expo, OSError, max_tries=6),
        "stamina": stamina.retry(on=OSError, attempts=6),
        "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(6)),
        "no decorator": lambda function: function,
    }
    contenders = {name: partial(timer, wrap(function)) for name, wrap in decorators.items()}
    compare(f"A successful {kind} call", "µs", in_turns(contenders, rounds=7))
