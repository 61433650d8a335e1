"""`db` on a `@resilient` activity. `tests/promises/test_clients.py` runs it through each client."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from uuid import uuid4

import pytest
from psycopg import AsyncConnection, Connection
from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError
from temporalio.worker import (
    ActivityInboundInterceptor,
    Interceptor,
    UnsandboxedWorkflowRunner,
    Worker,
)

from resilience import ResiliencePlugin, SetupError, resilient
from tests.calling import Calling


@dataclass
class Order:
    n: int


def insert(db, order):
    db.execute("INSERT INTO t VALUES (%s)", [order.n])
    return order.n


@activity.defn
@resilient
def last(order: Order, db: Connection) -> int:
    return insert(db, order)


@resilient
@activity.defn
def first(db: Connection, order: Order) -> int:
    return insert(db, order)


@activity.defn
@resilient
def named(order: Order, *, db: "Connection") -> int:  # noqa: UP037
    return insert(db, order)


class Billing:
    @activity.defn
    @resilient
    def method(self, db: Connection, order: Order) -> int:
        return insert(db, order)


@activity.defn
@resilient
def merely_named(order: Order, db: str) -> str:
    return f"{order.n} in {db}"


async def test_callers_never_see_db_and_arguments_keep_their_types(configured, client, rows):
    async with Calling(client, last, first, named, Billing().method, merely_named) as worker:
        for n, name in enumerate(["last", "first", "named", "method"]):
            assert await worker.call(name, Order(n)) == n
        assert await worker.call("merely_named", Order(7), "reports") == "7 in reports"
    assert rows() == [0, 1, 2, 3]


def test_a_direct_call_passes_its_own_db(url, rows):
    assert list(inspect.signature(last).parameters) == ["order", "db"]
    with Connection.connect(url) as connection:
        assert last(Order(1), connection) == 1
    assert rows() == [1]


@workflow.defn
class Repeating:
    @workflow.run
    async def run(self, runs: int) -> None:
        for id in (None, None, "mine", "mine"):
            await workflow.execute_activity(
                last, args=[Order(1)], activity_id=id, start_to_close_timeout=timedelta(seconds=10)
            )
        if runs > 1:
            workflow.continue_as_new(runs - 1)


async def test_each_time_that_a_workflow_asks_for_the_work_it_is_done(configured, client, rows):
    async with Worker(
        client,
        task_queue=uuid4().hex,
        workflows=[Repeating],
        activities=[last],
        activity_executor=ThreadPoolExecutor(100),
        workflow_runner=UnsandboxedWorkflowRunner(),
    ) as worker:
        await client.execute_workflow(
            Repeating.run, 2, id=uuid4().hex, task_queue=worker.task_queue
        )
    assert rows() == [1] * 8


async def test_a_retry_after_the_commit_returns_the_stored_result(configured, client, rows):
    began = []

    class LosesTheFirstResult(Interceptor):
        def intercept_activity(self, next):
            return Losing(next)

    class Losing(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            result = await self.next.execute_activity(input)
            if activity.info().attempt == 1:
                raise ApplicationError("lost", next_retry_delay=timedelta(milliseconds=1))
            return result

    @activity.defn
    @resilient
    async def book(db: AsyncConnection) -> bytes:
        began.append(await db.execute("INSERT INTO t VALUES (1)"))
        return b"\xff"

    async with Calling(client, book, interceptors=[LosesTheFirstResult()]) as worker:
        handle = await worker.start("book")
        events = [event async for event in handle.fetch_history_events(wait_new_event=True)]
    [done] = [e for e in events if e.HasField("activity_task_completed_event_attributes")]
    [payload] = done.activity_task_completed_event_attributes.result.payloads
    assert (payload.data, len(began), rows()) == (b"\xff", 1, [1])


async def test_a_db_that_cannot_be_given_stops_the_worker(configured, client):
    @activity.defn
    @resilient
    def mixed(db: AsyncConnection) -> None: ...

    with pytest.raises(SetupError, match="mixed: psycopg's AsyncConnection needs `async def`"):
        Calling(client, mixed, plugins=[ResiliencePlugin(jobs=[])])
    with pytest.raises(SetupError, match="isolation needs a transaction"):
        resilient(isolation="serializable")(lambda: None)
    with pytest.raises(SetupError, match="isolation should be one of"):
        resilient(isolation="strict")(lambda db: None)
