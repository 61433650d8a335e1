import asyncio
from collections import Counter
from dataclasses import replace
from datetime import timedelta

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from temporalio import activity
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from resilience import AsyncDatabase, ResiliencePlugin, Transient, configure, resilient
from resilience.temporal.activity_host import current_state
from tests.calling import Calling
from tests.waiting import eventually


@pytest.fixture
def runs():
    return Counter()


@pytest.fixture
def activities(proxy, runs):
    """The proxy refuses at first. The policy alone would give up within 100 ms."""
    configure(postgres={"url": proxy.url}, retry={"max_retries": 2, "initial_delay": "10ms"})
    proxy.refuse()
    db = AsyncDatabase()

    @activity.defn
    @resilient
    async def pooled(n=0):
        runs[n] += 1
        async with db.connection():
            pass
        if n == "flaky" and runs[n] < 4:
            raise Transient

    @activity.defn
    @resilient
    def own(n=0):
        runs[n] += 1
        psycopg.connect(proxy.url).close()

    @activity.defn
    @resilient
    async def free():
        return "done"

    return pooled, own, free


async def attempts(handle):
    pending = (await handle.describe()).raw_description.pending_activities
    return pending[0].attempt if pending else 0


def seated(worker):
    return sum(map(len, current_state().admission._waiting.values()))


@pytest.mark.parametrize("plugin", [False, True])
@pytest.mark.parametrize("name", ["pooled", "own"])
async def test_jobs_wait_and_others_go_on(client, activities, proxy, runs, logs, name, plugin):
    plugins = [ResiliencePlugin()] * plugin
    async with Calling(client, *activities, plugins=plugins, max_concurrent_activities=4) as worker:
        handles = [await worker.start(name, n) for n in range(12)]

        async def past_the_policy():
            return max([await attempts(handle) for handle in handles]) > 3

        await eventually(past_the_policy)
        assert await worker.call("free") == "done"
        assert max(runs.values()) == 1
        proxy.heal()
        await asyncio.gather(*(handle.result() for handle in handles))
    assert len(runs) == 12
    assert [e["event"] for e in logs if "outage" in e["event"]] == [
        "outage.started",
        "outage.ended",
    ]


@pytest.mark.parametrize("options", [{"timeout": 0.5}, {"local": True}])
async def test_a_job_that_waited_still_has_its_retries(client, activities, proxy, runs, options):
    async with Calling(client, *activities) as worker:
        handle = await worker.start("pooled", "flaky", **options)
        await eventually(lambda: runs)
        await asyncio.sleep(4)  # the outage: longer than the policy's delays, and three attempts
        proxy.heal()
        await handle.result()
    assert runs["flaky"] == 4


async def test_a_waiter_heartbeats_and_spends_no_attempts(client, activities, proxy):
    async with Calling(client, *activities) as worker:
        handle = await worker.start("own", maximum_attempts=2, heartbeat=1)
        await eventually(lambda: seated(worker))
        await asyncio.sleep(2.5)  # the outage
        proxy.heal()
        await handle.result()


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        ({"retry": {"max_retries": 0}}, {1}),
        ({"retry": {"enabled": False}}, {1}),
        ({"postgres": {"outage_wait": 0}}, {3}),
        ({"postgres": {"outage_wait": "1.5s"}}, {2, 3}),
    ],
)
async def test_the_wait_has_limits(client, activities, proxy, runs, tables, expected):
    configure(**tables | {"postgres": {"url": proxy.url, **tables.get("postgres", {})}})
    async with Calling(client, *activities) as worker:
        with pytest.raises(WorkflowFailureError):
            await worker.call("pooled")
    assert runs[0] in expected


async def test_refused_credentials_are_not_an_outage(client, activities, url, runs, logs):
    configure(postgres={"url": make_conninfo(url, password="wrong")})
    async with Calling(client, *activities) as worker:
        with pytest.raises(WorkflowFailureError):
            await worker.call("own")
    assert (runs[0], logs.named("outage.started")) == (3, [])


async def test_a_plain_call_does_not_wait(activities, runs):
    with pytest.raises(psycopg.OperationalError):
        await activities[0]()
    assert runs[0] == 3


async def test_a_worker_that_shuts_down_hands_waiters_back(client, activities):
    async with Calling(client, *activities, graceful_shutdown_timeout=timedelta(hours=1)) as worker:
        handle = await worker.start("pooled", timeout=3600)
        await eventually(lambda: seated(worker))
    assert await attempts(handle) == 3


async def test_hand_backs_on_a_worker_that_is_gone_spend_no_retries(activities):
    environment = ActivityEnvironment()
    environment.info = replace(environment.info, activity_type="flaky", attempt=41)

    @activity.defn
    @resilient
    async def flaky():
        raise Transient

    with pytest.raises(ApplicationError) as raised:
        await environment.run(flaky)
    assert not raised.value.non_retryable
