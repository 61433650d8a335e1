import asyncio
import logging

import pytest
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError, CancelledError

from resilience import Transient, resilient
from tests.calling import Calling
from tests.waiting import eventually

QUICK = {"initial_delay": "10ms", "jitter": 0}


def third_time_lucky():
    if activity.info().attempt < 3:
        raise ConnectionError("refused")
    return activity.info().attempt


@activity.defn
@resilient(**QUICK)
async def below():
    return third_time_lucky()


@resilient(**QUICK)
@activity.defn(name="custom-name")
async def above():
    return third_time_lucky()


@activity.defn
@resilient(**QUICK)
def blocking():
    return third_time_lucky()


class Service:
    @activity.defn
    @resilient(**QUICK)
    async def method(self):
        return third_time_lucky()


async def failure_of(call):
    with pytest.raises(WorkflowFailureError) as raised:
        await call
    cause = raised.value.cause
    return cause if isinstance(cause, ApplicationError) else cause.cause


@pytest.mark.parametrize("local", [False, True])
@pytest.mark.parametrize("name", ["below", "custom-name", "blocking", "method"])
async def test_temporal_carries_out_each_retry(client, logs, caplog, name, local):
    async with Calling(client, below, above, blocking, Service().method) as worker:
        handle = await worker.start(name, local=local)
        assert await handle.result() == 3
    assert [(e["job"], e["attempt"], e["delay"], e["workflow_id"]) for e in logs[:2]] == [
        (name, 1, 0.01, handle.id),
        (name, 2, 0.02, handle.id),
    ]
    assert [e["event"] for e in logs[2:]] == ["retry.recovered"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_the_server_is_given_our_delay(client, logs):
    @activity.defn
    @resilient(initial_delay="1h", max_delay="1h", jitter=0)
    async def slow():
        raise Transient

    async def wait():
        pending = (await handle.describe()).raw_description.pending_activities
        return pending and pending[0].attempt == 2 and pending[0].current_retry_interval.seconds

    async with Calling(client, slow) as worker:
        handle = await worker.start("slow")
        assert await eventually(wait) == pytest.approx(3600, abs=1)


@pytest.mark.parametrize(
    ("error", "limit", "attempts", "reason"),
    [
        (Transient, 0, 3, "max_retries"),
        (Transient, 2, 2, "retry_policy"),
        (KeyError, 0, 1, "permanent"),
    ],
)
async def test_there_is_one_budget(client, logs, error, limit, attempts, reason):
    calls = []

    @activity.defn
    @resilient(max_retries=2, **QUICK)
    async def doomed():
        calls.append(activity.info().attempt)
        raise error

    async with Calling(client, doomed) as worker:
        failure = await failure_of(worker.call("doomed", maximum_attempts=limit))
    assert failure.type == error.__name__
    assert calls == list(range(1, attempts + 1))
    assert [e.get("reason") for e in logs] == [None] * (attempts - 1) + [reason]


async def test_a_users_application_error_is_untouched(client, logs):
    @activity.defn
    @resilient
    async def declined():
        raise ApplicationError("no", {"code": 51}, type="Declined", non_retryable=True)

    async with Calling(client, declined) as worker:
        failure = await failure_of(worker.call("declined"))
    assert (failure.type, failure.details, logs) == ("Declined", ({"code": 51},), [])


async def test_no_argument_or_secret_reaches_a_log_or_the_failure(client, logs, caplog):
    @activity.defn
    @resilient(max_retries=1, **QUICK)
    async def leaky(card):
        try:
            raise ConnectionError("postgresql://app:hunter2@db/x")
        except ConnectionError as error:
            raise RuntimeError(f"could not charge {card}") from error

    card = str(4111_1111_1111_1111)
    async with Calling(client, leaky) as worker:
        failure = await failure_of(worker.call("leaky", card))
    assert (failure.message, failure.cause.type) == ("could not charge ***", "ConnectionError")
    for text in (str(failure.failure), str(logs), caplog.text):
        assert "hunter2" not in text
        assert card not in text


async def test_helpers_and_recursion_are_plain_calls(client):
    seen = []

    @activity.defn
    @resilient(**QUICK)
    async def walk(depth):
        if depth:
            return await walk(depth - 1)
        seen.append(activity.info().attempt)
        if len(seen) < 3:
            raise Transient
        return seen

    async with Calling(client, walk) as worker:
        assert await worker.call("walk", 1) == [1, 1, 1]


async def test_cancellation_ends_a_backoff_in_a_sync_activity(client, logs):
    @resilient(initial_delay="1h", max_delay="1h", retry_on=[Exception])
    def helper():
        raise Transient

    @activity.defn
    @resilient(retry_on=[Exception])
    def stuck():
        try:
            helper()
        except CancelledError:
            logs.append({"event": "cancelled"})
            raise

    async with Calling(client, stuck) as worker:
        await worker.start("stuck")
        await eventually(lambda: logs)
    assert [entry["event"] for entry in logs] == ["retry.scheduled", "cancelled"]


async def test_a_failed_cleanup_at_shutdown_does_not_end_the_job(client):
    began = asyncio.Event()

    @activity.defn
    @resilient
    async def untidy():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            raise RuntimeError

    async with Calling(client, untidy) as worker:
        handle = await worker.start("untidy")
        await began.wait()
    [pending] = (await handle.describe()).raw_description.pending_activities
    assert pending.attempt == 2
