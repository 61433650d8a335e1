import asyncio
import time
from decimal import Decimal

import pytest
import structlog
from pydantic import BaseModel
from temporalio import activity
from temporalio.client import Client
from temporalio.converter import DataConverter, DefaultPayloadConverter

from resilience import ResiliencePlugin, SettingsError, resilient
from tests.calling import Calling


class Price(BaseModel):
    cents: Decimal


@activity.defn
@resilient(initial_delay=0)
def slow():
    time.sleep(4)
    return activity.info().attempt


@activity.defn
@resilient
async def priced(price: Price):
    return type(price.cents).__name__, structlog.contextvars.get_contextvars()


@activity.defn
async def theirs():
    await asyncio.sleep(1.5)
    handle = activity.client().get_workflow_handle(activity.info().workflow_id)
    [pending] = (await handle.describe()).raw_description.pending_activities
    return pending.HasField("last_heartbeat_time"), structlog.contextvars.get_contextvars()


async def test_an_activity_that_sends_no_heartbeats_is_kept_alive(client):
    async with Calling(client, slow, plugins=[ResiliencePlugin()]) as worker:
        assert await worker.call("slow", heartbeat=2) == 1


async def test_other_activities_are_left_alone(client):
    async with Calling(client, theirs, plugins=[ResiliencePlugin()]) as worker:
        assert await worker.call("theirs") == [False, {}]


@pytest.mark.parametrize("on_client", [True, False])
async def test_pydantic_and_log_context(stack, on_client):
    plugins = [ResiliencePlugin()]
    client = await Client.connect(stack.temporal.address, plugins=plugins * on_client)
    async with Calling(client, priced, plugins=plugins * (not on_client)) as worker:
        handle = await worker.start("priced", {"cents": "1.10"})
        context = {"job": "priced", "workflow_id": handle.id, "attempt": 1}
        assert await handle.result() == ["Decimal", context]


async def test_a_chosen_converter_is_kept(stack):
    chosen = DataConverter(type("Mine", (DefaultPayloadConverter,), {}))
    client = await Client.connect(
        stack.temporal.address, data_converter=chosen, plugins=[ResiliencePlugin()]
    )
    assert client.data_converter is chosen


def test_a_wrong_setting_stops_the_plugin(project):
    project.write("settings.toml", "[postgres]\noutage_wait = 'long'")
    with pytest.raises(SettingsError, match="outage_wait"):
        ResiliencePlugin()
