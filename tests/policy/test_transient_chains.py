import asyncio
import concurrent.futures
import errno
import subprocess
import sys
from itertools import pairwise

import pytest
import requests
import temporalio.exceptions

from resilience.errors import LockLost, LockTimeout, Permanent, SettingsError, Transient
from resilience.policy.faults import (
    causes,
    is_cancellation,
    is_database_error,
    is_transient,
    retry_after,
    sqlstate,
)


class AppError(Exception):
    pass


def chain(*errors):
    for outer, inner in pairwise(errors):
        outer.__cause__ = inner
    return errors[0]


def group(*errors):
    return BaseExceptionGroup("several", errors)


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        OSError(errno.EHOSTUNREACH, "No route to host"),
        OSError(errno.ENETUNREACH, "Network is unreachable"),
        LockTimeout(),
        chain(AppError(), KeyError(), ConnectionError()),
        chain(Transient(), Permanent()),
        group(TimeoutError(), group(chain(AppError(), ConnectionError()))),
    ],
    ids=repr,
)
def test_is_transient(error):
    assert is_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("timeout: connection refused"),
        FileNotFoundError(errno.ENOENT, "No such file or directory"),
        PermissionError(errno.EACCES, "Permission denied"),
        OSError(errno.ENOSPC, "No space left on device"),
        OSError(errno.EMFILE, "Too many open files"),
        OSError(errno.EADDRINUSE, "Address already in use"),
        chain(SettingsError(), ConnectionError()),
        chain(AppError(), Permanent(), Transient()),
        chain(AppError(), asyncio.CancelledError(), ConnectionError()),
        group(TimeoutError(), ValueError()),
    ],
    ids=repr,
)
def test_is_permanent(error):
    assert not is_transient(error)


def test_a_bug_in_an_except_block_is_judged_by_itself():
    bug = KeyError()
    bug.__context__ = ConnectionError()
    assert not is_transient(bug)
    assert list(causes(bug)) == [bug]


async def test_an_asyncio_timeout_is_transient_though_a_cancellation_caused_it():
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0):
            await asyncio.Event().wait()
    assert is_transient(caught.value)
    assert not is_cancellation(caught.value)


@pytest.mark.parametrize(
    "kind",
    [
        KeyboardInterrupt,
        SystemExit,
        GeneratorExit,
        asyncio.CancelledError,
        concurrent.futures.CancelledError,
        temporalio.exceptions.CancelledError,
    ],
)
def test_a_cancellation_is_never_transient(kind):
    cancellation = chain(kind(), Transient())
    for error in cancellation, group(TimeoutError(), group(cancellation)):
        assert is_cancellation(error)
        assert not is_transient(error)


def test_causes_yields_everything_inside_once():
    shared = ConnectionError()
    first, second = chain(AppError(), shared), requests.ConnectionError(shared)
    both = group(first, second)
    outer = chain(AppError(), both)
    assert list(causes(outer)) == [outer, both, first, shared, second]


def test_a_loop_of_causes_ends_and_is_permanent():
    first, second = AppError(), AppError()
    chain(first, second, first)
    assert list(causes(first)) == [first, second]
    assert not is_transient(first)
    assert not is_transient(group(TimeoutError(), first))


def test_a_chain_may_be_deeper_than_the_stack():
    wrappers = [AppError() for _ in range(5 * sys.getrecursionlimit())]
    error = chain(*wrappers, LockLost())
    assert is_transient(error)
    assert is_database_error(error)


def test_members_that_groups_share_are_judged_once():
    error = TimeoutError()
    for _ in range(100):
        error = group(error, error)
    assert is_transient(error)


@pytest.mark.parametrize("parent", [Exception, OSError, requests.HTTPError])
def test_an_error_whose_own_code_raises_is_still_judged(parent):
    def fail(*_):
        raise RuntimeError("broken")

    broken = dict.fromkeys(["__str__", "__bool__", "__eq__", "__hash__", "__getattribute__"], fail)
    error = parent.__new__(type("Broken", (parent,), broken))
    answers = [ask(error) for ask in (is_transient, is_cancellation, is_database_error)]
    details = [sqlstate(error), retry_after(error)]
    assert (answers, details) == ([False] * 3, [None] * 2)
    assert is_transient(chain(error, TimeoutError()))


def test_a_cause_that_is_made_up_on_each_read_is_not_followed():
    class Endless(Exception):
        __cause__ = property(lambda _: Endless())

    assert len(list(causes(Endless()))) == 1


def test_no_client_library_is_imported():
    program = "import sys, resilience.policy.faults; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    clients = "aiohttp asyncpg httpx psycopg psycopg2 redis requests sqlalchemy temporalio"
    assert set(loaded).isdisjoint(clients.split())
