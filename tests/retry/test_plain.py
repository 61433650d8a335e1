import asyncio
import inspect
import os
import signal
import threading
from contextlib import suppress
from dataclasses import dataclass

import psycopg
import pytest
import stamina

from resilience import SettingsError, Transient, configure, resilient
from resilience._internal.sync_bridge import maybe_await
from tests.waiting import eventually, until


@pytest.fixture(params=["sync", "async"])
def scripted(request):
    """Make a decorated function that raises the given errors in turn, then returns "done"."""

    def make(*errors, **keys):
        def job(*args, **kwargs):
            decorated.calls += 1
            if decorated.calls <= len(errors):
                raise errors[decorated.calls - 1]
            return "done"

        async def async_job(*args, **kwargs):
            return job()

        decorated = resilient(name="job", **keys)(job if request.param == "sync" else async_job)
        decorated.calls = 0
        return decorated

    return make


async def test_each_retry_is_one_warning(scripted, logs):
    job = scripted(ConnectionError("refused"), TimeoutError(), initial_delay="10ms", jitter=0)
    assert await maybe_await(job()) == "done"
    assert [(e["event"], e["log_level"], e["attempt"]) for e in logs] == [
        ("retry.scheduled", "warning", 1),
        ("retry.scheduled", "warning", 2),
        ("retry.recovered", "info", 3),
    ]
    assert logs[0].items() >= {"job": "job", "max_attempts": 6, "delay": 0.01}.items()
    assert (logs[0]["error_type"], logs[0]["error"]) == ("ConnectionError", "refused")
    assert logs[2]["elapsed"] >= 0.03


async def test_the_last_error_is_raised_as_itself(scripted, logs, instant):
    errors = [ConnectionError(n) for n in range(9)]
    with pytest.raises(ConnectionError) as raised:
        await maybe_await(scripted(*errors)())
    assert raised.value is errors[5]
    assert raised.value.__notes__ == ["job gave up after 6 attempts (max_retries)"]
    [gave_up] = logs.named("retry.gave_up")
    assert "in job" in gave_up["exception"]


async def test_other_errors_fail_at_once(scripted):
    job = scripted(error := ValueError())
    with pytest.raises(ValueError) as raised:
        await maybe_await(job())
    assert (raised.value, job.calls) == (error, 1)


async def test_skipped_backoffs_count_towards_max_elapsed(scripted, instant):
    job = scripted(
        *[Transient()] * 9, initial_delay=10, strategy="constant", jitter=0, max_elapsed=25
    )
    with pytest.raises(Transient):
        await maybe_await(job())
    assert job.calls == 3


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
async def test_interruptions_pass_through_any_policy(scripted, stop, instant):
    job = scripted(Transient(), stop(), retry_on=[BaseException], filter=lambda error: True)
    with pytest.raises(stop):
        await maybe_await(job())
    assert job.calls == 2


async def test_cancellation_ends_a_backoff(logs):
    @resilient(initial_delay="1h", max_delay="1h")
    async def job():
        raise Transient

    task = asyncio.create_task(job())
    await eventually(lambda: logs)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def test_ctrl_c_ends_a_backoff(logs):
    @resilient(initial_delay="1h", max_delay="1h")
    def job():
        raise Transient

    threading.Thread(
        target=lambda: until(lambda: logs) and os.kill(os.getpid(), signal.SIGINT)
    ).start()
    with pytest.raises(KeyboardInterrupt):
        job()


async def test_a_failed_cleanup_does_not_revive_a_cancelled_call(instant):
    calls = []

    @resilient
    async def job():
        calls.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionError

    task = asyncio.create_task(job())
    await eventually(lambda: calls)
    task.cancel()
    with pytest.raises(ConnectionError):
        await task
    assert len(calls) == 1


async def test_cleanup_after_a_cancellation_is_retried(scripted, instant):
    cleanup = scripted(Transient())

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await maybe_await(cleanup())

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(work(), 0.01)
    assert cleanup.calls == 2


async def test_a_timeout_inside_the_call_is_retried(instant):
    waits = [60, 0]

    @resilient
    async def job():
        async with asyncio.timeout(0.01):
            if wait := waits.pop(0):
                await asyncio.sleep(wait)

    await job()
    assert not waits


async def test_three_layers_make_sixteen_calls(scripted, instant):
    inner = scripted(*[ConnectionError() for _ in range(216)])

    @resilient
    async def middle():
        await asyncio.create_task(inner()) if inspect.iscoroutinefunction(inner) else inner()

    @resilient
    async def outer():
        await middle()

    for total in (16, 32):
        with pytest.raises(ConnectionError):
            await outer()
        assert inner.calls == total


async def test_layers_add_up_when_the_inner_error_is_swallowed(scripted, instant):
    inner = scripted(*[ConnectionError()] * 99)

    @resilient
    async def outer():
        with suppress(ConnectionError):
            await maybe_await(inner())
        raise Transient

    with pytest.raises(Transient):
        await outer()
    assert inner.calls == 11


async def test_an_inner_function_that_has_not_given_up_keeps_its_retries(scripted, instant):
    first, second = scripted(*[Transient()] * 6), scripted(*[Transient()] * 5)

    @resilient(max_retries=1)
    async def outer():
        await maybe_await(first())
        return await maybe_await(second())

    assert await outer() == "done"


def test_a_retry_in_an_aborted_transaction_raises_the_first_error(url, instant):
    @resilient
    def step(connection):
        connection.execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    with (
        psycopg.connect(url) as connection,
        pytest.raises(psycopg.errors.SerializationFailure) as e,
    ):
        step(connection)
    assert e.value.__notes__ == ["step gave up after 2 attempts (aborted_transaction)"]


def test_a_call_survives_a_real_restart(stack, url, logs):
    @resilient(max_retries=100, initial_delay=0.05, max_delay=0.1)
    def query():
        with psycopg.connect(url) as connection:
            return connection.execute("SELECT 42").fetchone()[0]

    stack.postgres.crash()
    starter = threading.Thread(target=lambda: until(lambda: logs) and stack.postgres.start())
    starter.start()
    assert query() == 42
    starter.join()
    assert logs[0]["error_type"] == "OperationalError"


def test_methods_and_signatures_survive(instant):
    class Client:
        failures = 1

        @resilient
        def fetch(self, page: int = 1) -> int:
            """Fetch a page."""
            self.failures -= 1
            if self.failures >= 0:
                raise Transient
            return page

        @resilient
        @classmethod
        def kind(cls):
            return cls

    assert Client().fetch(page=3) == 3
    assert Client.kind() is Client
    assert Client.fetch.__doc__ == "Fetch a page."
    assert str(inspect.signature(Client().fetch)) == "(page: int = 1) -> int"


def test_odd_errors_pass_as_themselves(instant):
    @dataclass(frozen=True)
    class Frozen(ConnectionError):
        def __str__(self):
            raise RuntimeError

    for error in (Frozen(), StopIteration()):

        @resilient
        def job(error):
            raise error

        with pytest.raises(type(error)):
            job(error)


def test_generators_are_refused():
    def rows():
        yield

    async def async_rows():
        yield

    for generator in (rows, async_rows):
        with pytest.raises(TypeError, match="is a generator"):
            resilient(generator)


def test_a_wrong_key_is_refused_at_decoration():
    with pytest.raises(SettingsError, match=r"max_retrys .* did you mean max_retries\?"):
        resilient(max_retrys=3)(len)


async def test_a_wrong_setting_raises_before_the_first_call_runs(scripted, project):
    project.write("settings.toml", "[retry]\njitter = 2")
    job = scripted()
    with pytest.raises(SettingsError, match=r"settings.toml: \[retry\] jitter should be less"):
        await maybe_await(job())
    assert job.calls == 0


@pytest.mark.parametrize(
    ("retry", "calls"),
    [
        ({"max_retries": 1}, 3),
        ({"jobs": {"JOB": {"max_retries": 3}}}, 4),
        ({"enabled": False, "jobs": {"job": {"enabled": True}}}, 1),
    ],
)
async def test_an_operator_can_overrule_the_code(scripted, instant, retry, calls):
    configure(retry=retry)
    job = scripted(*[Transient()] * 9, max_retries=2)
    with pytest.raises(Transient):
        await maybe_await(job())
    assert job.calls == calls


async def test_the_applications_own_stamina_retries_still_log(scripted, logs, instant):
    await maybe_await(scripted(Transient())())
    with suppress(KeyError):
        stamina.RetryingCaller(attempts=2, wait_initial=0, wait_jitter=0)(KeyError, {}.pop, 1)
    assert len(logs.named("stamina.retry_scheduled")) == 1


@pytest.mark.parametrize(
    ("switch", "calls"),
    [(lambda: stamina.set_active(False), 1), (lambda: stamina.set_testing(True, attempts=2), 2)],
)
async def test_staminas_switches_give_true_logs(scripted, logs, switch, calls):
    function = scripted(*[Transient()] * 5)
    switch()
    try:
        with pytest.raises(Transient):
            await maybe_await(function())
    finally:
        stamina.set_active(True)
        stamina.set_testing(False)
    assert (function.calls, len(logs.named("retry.scheduled"))) == (calls, calls - 1)
    assert [entry["attempt"] for entry in logs.named("retry.gave_up")] == [calls]


def test_importing_the_decorator_loads_no_client(project):
    code = "from resilience import resilient; import sys; resilient(len)(''); print(*sys.modules)"
    modules = set(project.python(code).stdout.split())
    assert "stamina" in modules
    assert not {"temporalio", "psycopg", "fastapi"} & modules


@pytest.mark.parametrize("wrap", [lambda awaitable: awaitable, asyncio.ensure_future])
async def test_a_plain_function_that_returns_an_awaitable_is_retried(wrap, instant):
    faults = [ConnectionError(), ConnectionError()]

    async def load(key):
        if faults:
            raise faults.pop()
        return key

    assert (await resilient(lambda key: wrap(load(key)))(7), faults) == (7, [])


def test_an_awaitable_that_cannot_be_retried_is_refused():
    class Request:
        def __await__(self): ...

    with pytest.raises(TypeError, match="make it an `async def`"):
        resilient(lambda: Request())()
