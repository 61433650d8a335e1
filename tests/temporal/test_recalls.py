"""Deferred work comes back as soon as it can run, and not when its delay ends."""

import asyncio
from datetime import timedelta

import psycopg
import pytest
from temporalio import activity, workflow

from resilience import idempotency_key, resilient
from resilience.attempts import admission
from tests.calling import refuse
from tests.promises.hosts import on
from tests.promises.test_resources import Provider, refusal
from tests.waiting import eventually

FEW_SLOTS = {"max_concurrent_activities": 6}


@pytest.fixture(autouse=True)
def long_deferrals(monkeypatch):
    """After the first, nothing returns by itself within a test."""
    monkeypatch.setattr(admission, "RETURNS_PER_SECOND", 1 / 300)


@pytest.fixture
def deferrals(monkeypatch):
    delays, reserve = [], admission.Pacer.reserve
    monkeypatch.setattr(
        admission.Pacer, "reserve", lambda self: delays.append(reserve(self)) or delays[-1]
    )
    return lambda: sum(delay > 200 for delay in delays)


@on(["activity", "job", "quick job", "batched job"])
async def test_after_an_outage_of_a_resource(host, deferrals):
    provider = Provider(lambda: refusal(503))
    await host.serve(provider.call, uses="payments", worker=FEW_SLOTS)
    outcomes = [await host.start(n) for n in range(12)]
    await eventually(lambda: deferrals() >= 12, 40)  # even those that were its trials
    provider.error = None
    outcomes.append(await host.start(12))  # the trial that finds it up again
    assert await asyncio.gather(*outcomes) == list(range(13))


@on(["activity", "job"])
async def test_after_an_outage_of_the_database(host, deferrals, stack, logs):
    async def body(n, db):
        return n

    await host.serve(body, db=True if host.kind == "job" else _psycopg(host), worker=FEW_SLOTS)
    stack.postgres.stop()
    first = await host.start(0)
    await eventually(lambda: logs.named("retry.scheduled"))
    outcomes = [first, *[await host.start(n) for n in range(1, 12)]]
    await eventually(lambda: deferrals() >= 6)
    await asyncio.to_thread(stack.postgres.start)
    assert await asyncio.gather(*outcomes) == list(range(12))


@on(["job"])
async def test_if_the_server_refuses_a_reset_each_returns_by_itself(host, client, monkeypatch):
    resets = refuse(monkeypatch, client, "reset_activity")
    monkeypatch.setattr(admission, "RETURNS_PER_SECOND", 2)
    provider = Provider(lambda: refusal(503))
    await host.serve(provider.call, uses="payments", worker=FEW_SLOTS)
    outcomes = [await host.start(n) for n in range(12)]
    await eventually(lambda: len(provider.calls) > 5)
    provider.error = None
    assert await asyncio.gather(*outcomes) == list(range(12))
    assert resets


def _psycopg(host):
    return psycopg.AsyncConnection if host.is_async else psycopg.Connection


@workflow.defn
class NamesItsActivity:
    @workflow.run
    async def run(self, n: int) -> None:
        timeout = timedelta(minutes=1)
        await workflow.execute_activity("pay", n, activity_id="pay", start_to_close_timeout=timeout)


async def test_an_activity_keeps_its_identity(working, client, queue, deferrals):
    provider, keys = Provider(lambda: refusal(503)), set()

    @activity.defn
    @resilient(uses="payments")
    async def pay(n: int) -> None:
        keys.add((n, idempotency_key("pay")))
        await provider.call()

    async with working(workflows=[NamesItsActivity], activities=[pay], **FEW_SLOTS):
        runs = [
            await client.start_workflow(NamesItsActivity.run, n, id=f"{queue}{n}", task_queue=queue)
            for n in range(8)
        ]
        await eventually(lambda: deferrals() >= 7)
        provider.error = None
        await asyncio.wait_for(asyncio.gather(*(run.result() for run in runs)), 60)
    assert len(keys) == 8
