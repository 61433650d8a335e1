"""Calls a second, one after another, with the contenders taking turns."""

from itertools import count
from time import perf_counter

from benchmarks.report import compare, in_turns

CALLS = 500
keys = map(str, count())


def rate(run, calls=CALLS):
    started = perf_counter()
    run(calls)
    return calls / (perf_counter() - started)


def each(call):
    return lambda calls: [call() for _ in range(calls)]


def each_async(runner, call):
    async def run(calls):
        for _ in range(calls):
            await call()

    return lambda calls: runner.run(run(calls))


def race(title, runs, calls=CALLS):
    for run in runs.values():
        run(20)
    compare(
        title, "a second", in_turns({n: lambda r=r: rate(r, calls) for n, r in runs.items()}, 5)
    )
