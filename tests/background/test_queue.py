import asyncio
import gc
import json
import subprocess
import sys
import threading
from functools import partial

import pytest
import structlog
from opentelemetry import trace

from resilience import BackgroundQueue, ItemCancelled, QueueClosed, QueueFull, resilient
from tests.waiting import eventually, until


async def echo(value):
    return value


async def forever():
    await asyncio.Event().wait()


def until_cancelled():
    until(BackgroundQueue.cancelled)


async def test_every_kind_of_callable_runs_in_order(instant):
    seen, faults = [], [ConnectionResetError()]

    @resilient
    async def note(n):
        if faults:
            raise faults.pop()
        seen.append(n)

    kinds = [note, seen.append, lambda n: note(n), partial(note)]
    async with BackgroundQueue(concurrency=1) as queue:
        for n in range(40):
            queue.submit(kinds[n % 4], n)
    assert seen == list(range(40))


async def test_threads_wait_for_room_and_lose_nothing():
    async with BackgroundQueue(concurrency=3, max_size=2) as queue:

        def produce():
            return [queue.put_blocking(echo if n % 2 else int, n) for n in range(200)]

        for items in await asyncio.gather(*(asyncio.to_thread(produce) for _ in range(4))):
            assert await asyncio.gather(*items) == list(range(200))


async def test_a_full_queue_refuses_or_waits_and_a_closed_one_refuses():
    async with BackgroundQueue(concurrency=1, max_size=1) as queue:
        first = queue.submit(forever)
        queue.submit(echo, 1)
        with pytest.raises(QueueFull):
            queue.submit(echo, 2)
        quitter, patient = (asyncio.create_task(queue.put(echo, n)) for n in (3, 4))
        await asyncio.sleep(0)
        quitter.cancel()
        first.cancel()
        assert await (await patient) == 4
    with pytest.raises(QueueClosed):
        queue.submit(echo, 5)


@pytest.mark.parametrize("work", [forever, until_cancelled])
@pytest.mark.parametrize("event", [asyncio.Event, threading.Event])
async def test_an_event_cancels_running_work(work, event):
    async with BackgroundQueue() as queue:
        item = queue.using(cancel_on=[stop := event()]).submit(work)
        await eventually(lambda: item.state == "running")
        stop.set()
        with pytest.raises(ItemCancelled):
            await item


async def test_an_item_outlives_its_waiter_and_ignores_a_late_cancel():
    async with BackgroundQueue() as queue:
        item = queue.submit((gate := asyncio.Event()).wait)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(item, 0.01)
        gate.set()
        assert await item
        assert not item.cancel()
        assert await item


@pytest.mark.parametrize("run_cancelled", [False, True])
async def test_an_item_cancelled_early_runs_only_on_request(run_cancelled):
    seen = []
    async with BackgroundQueue(concurrency=1, run_cancelled=run_cancelled) as queue:
        queue.submit(echo, 1)
        queue.submit(lambda: seen.append(queue.cancelled())).cancel()
    assert seen == [True] * run_cancelled


async def test_closing_cancels_and_logs_what_is_left(logs):
    async with BackgroundQueue(concurrency=2, grace="20ms") as queue:
        for work in (forever, until_cancelled, forever):
            queue.submit(work)
        await asyncio.sleep(0)
        gc.collect()
    [entry] = logs
    assert (entry["event"], entry["waiting"], entry["running"]) == ("background.abandoned", 1, 2)


async def test_failures_are_logged_in_context_without_arguments_and_harm_nothing(logs):
    async with BackgroundQueue(concurrency=1, hooks={"running": sys.exit}) as queue:
        with structlog.contextvars.bound_contextvars(request="r1"):
            failing = queue.submit(partial(int, "card-4242"))
        assert await queue.submit(echo, 1) == 1
    [entry] = logs.named("background.failed")
    assert entry["request"] == "r1"
    assert "card-4242" not in str(logs)
    assert len(logs.named("background.hook_failed")) == 2
    with pytest.raises(ValueError, match="card-4242"):
        await failing


async def test_hooks_and_logs_follow_an_items_life(logs):
    events, seen = ["enqueued", "dequeued", "running", "failed", "completed"], []
    hooks = {event: lambda _, event=event: seen.append(event) for event in events}
    async with BackgroundQueue(hooks=hooks, log_items=True) as queue:
        queue.submit(int, "x")
    assert seen == events
    assert [entry["event"] for entry in logs] == [f"background.{event}" for event in events]


async def test_the_submitters_span_is_the_parent_only_on_request():
    span = trace.NonRecordingSpan(trace.SpanContext(1, 2, is_remote=False))
    async with BackgroundQueue() as queue:
        with trace.use_span(span):
            assert await queue.submit(trace.get_current_span) is trace.INVALID_SPAN
            assert await queue.using(parent_span=True).submit(trace.get_current_span) is span


EXPORTING = """
import asyncio, sys
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from resilience import BackgroundQueue

async def main():
    async with BackgroundQueue("mail", concurrency=1, grace=0) as queue:
        queue.submit(int, "x")
        await queue.submit(int, "1")
        items = [queue.submit(asyncio.Event().wait) for _ in range(3)]
        items[2].cancel()
        while items[0].state != "running":
            await asyncio.sleep(0)
        print(reader.get_metrics_data().to_json(indent=None), file=sys.stderr)

metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
asyncio.run(main())
assert not {"temporalio", "psycopg"} & sys.modules.keys()
"""


def test_nine_instruments_reach_a_reader():
    run = subprocess.run([sys.executable, "-c", EXPORTING], capture_output=True, check=True)
    values = {}
    for metric in json.loads(run.stderr)["resource_metrics"][0]["scope_metrics"][0]["metrics"]:
        [point] = metric["data"]["data_points"]
        assert point["attributes"] == {"queue": "mail"}
        name = metric["name"].removeprefix("resilience.background.")
        values[name] = point.get("value", point.get("count"))
    totals = {"queued": 5, "dequeued": 4, "started": 3, "completed": 2, "succeeded": 1, "failed": 1}
    assert values == totals | {"running": 1, "size": 1, "duration": 2}


async def test_each_item_has_a_task_of_its_own():
    """SQLAlchemy's `async_scoped_session` keeps a session under `current_task`."""

    async def task():
        return asyncio.current_task()

    async with BackgroundQueue(concurrency=2) as queue:
        tasks = [await item for item in [queue.submit(task) for _ in range(50)]]
    assert len(set(tasks)) == 50
