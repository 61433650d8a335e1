"""Equal inputs are one job and one lock, and a job that is accepted is the job that runs."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from enum import Enum
from typing import TypedDict
from uuid import UUID, uuid4

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from pydantic import BaseModel, Field
from temporalio import workflow

from resilience import (
    AsyncDatabase,
    InvalidInput,
    JobConflict,
    JobFailed,
    Jobs,
    SetupError,
    SyncJobs,
    bookmark,
    job,
)
from resilience.attempts.templates import KeyTemplate
from resilience.jobs import messages
from resilience.jobs.messages import Lineage
from resilience.jobs.request import Submission
from resilience.jobs.runtime.inputs import Origin
from tests.waiting import eventually


class Order(BaseModel):
    id: int
    prices: dict[str, int] = {}


class LaterOrder(Order):
    note: str = ""


async def test_an_equal_input_commits_once_after_temporal_has_forgotten_it(
    jobs, working, rows, queue
):
    def release(kind):
        @job(name="charge")
        async def charge(order: kind, db) -> None:
            await db.execute("INSERT INTO t VALUES (%s)", [order.id])

        return charge

    first, second = {"a": 1, "b": 2}, {"b": 2, "a": 1}
    orders = [Order(id=7, prices=first), LaterOrder(id=7, prices=second), LaterOrder(id=8)]
    # Jobs with one root have the receipts that one id would have.
    lineage = messages.text(messages.pack(Lineage(queue, 0)))
    for order in orders:
        async with working(charge := release(type(order))):
            submission = replace(Submission.of(charge, order, {}), lineage=lineage)
            await jobs._backend.start(submission)
            await jobs.handle(submission.id).result()
    assert rows() == [7, 8]


def test_the_first_receipt_key_is_that_of_the_first_release():
    def charge(order: Order, db): ...

    definition = job(charge).__resilience_job__
    keys = Origin(
        "default", Lineage("id", 0), "charge", definition, '{"id":7,"prices":{}}'
    ).receipt_keys()
    assert keys == [
        "job:default:id:charge:18106cadf78625f0",
        "job:default:id:charge:5d01f7ed883d98ee",
    ]


async def test_none_is_an_input_and_no_input_is_the_default(jobs, working, queue):
    @job
    def purge(days: int | None = 30) -> str:
        return repr(days)

    async with working(purge):
        handles = [await jobs.run(purge, id=queue), await jobs.enqueue(purge, None)]
        assert [await handle.result() for handle in handles] == ["30", "None"]
        assert [item.result async for item in (await jobs.map(purge, [None])).results()] == ["None"]
        await jobs.run(purge, 30, id=queue)
        with pytest.raises(JobConflict):
            await jobs.run(purge, None, id=queue)


class Payment(BaseModel):
    key: UUID = Field(default_factory=uuid4)


async def test_a_generated_default_survives_retry_and_is_no_conflict(jobs, working, queue):
    keys = []

    @job
    def pay(payment: Payment) -> None:
        keys.append(payment.key)
        if len(keys) == 1:
            raise KeyError

    async with working(pay):
        await jobs.run("pay", {}, id=queue)
        handle = await jobs.run(pay, {}, id=queue)
        with pytest.raises(JobFailed):
            await handle.result()
        await (await handle.retry()).result()
    assert keys[0] == keys[1]


async def test_a_map_of_equal_items_is_the_same_map(jobs, queue):
    await jobs.map("any", [{"a": 1, "b": 2}], id=queue)
    await jobs.map("any", [{"b": 2, "a": 1}], id=queue)
    with pytest.raises(JobConflict):
        await jobs.map("any", [{"a": 2, "b": 1}], id=queue)


@pytest.mark.parametrize("call", ["run", "enqueue", "map"])
async def test_an_id_that_cannot_run_here_is_refused(jobs, queue, call):
    await getattr(jobs, call)("any", [1], id=queue)
    async with Jobs.connect(task_queue="other") as other:
        with pytest.raises(JobConflict, match=f"on the task queue {queue}"):
            await getattr(other, call)("any", [1], id=queue)
    with pytest.raises(InvalidInput, match="1,020 bytes"):
        await getattr(jobs, call)("any", [1], id="\N{PACKAGE}" * 255)


async def test_a_stored_row_that_temporal_refuses_fails(jobs, working, sql, logs):
    await jobs.enqueue("any")
    sql("UPDATE resilience.jobs SET id = %s", [id := "\N{PACKAGE}" * 255])
    async with working(job(name="any")(lambda: None)):
        with pytest.raises(JobFailed, match="Temporal refused"):
            await jobs.handle(id).result(timeout=20)
    assert len(logs.named("outbox.refused")) == 1


def test_enqueue_refuses_a_connection_to_another_database(configured, url):
    elsewhere = make_conninfo(url, dbname="postgres")
    with SyncJobs.connect() as jobs, psycopg.connect(elsewhere) as connection:
        with pytest.raises(SetupError, match="database, postgres, is not the one"):
            jobs.enqueue("any", connection=connection)
        assert connection.execute("SELECT 1").fetchone() == (1,)


@dataclass
class Visit:
    day: date
    copy: int = 0


class Scope(TypedDict):
    shop: int


@pytest.mark.parametrize(
    ("template", "parameter", "value", "key"),
    [
        ("load:{partition}", "partition", "eu", "load:eu"),
        ("{day}", "day", date(2027, 1, 5), "2027-01-05"),
        ("{day.month}", "day", date(2027, 1, 5), "1"),
        ("{year}", "when", date(2027, 1, 5), "2027"),
        ("{day}", "day", Visit(date(2027, 1, 5)), "2027-01-05"),
        ("{order.id}:{id}", "order", Order(id=7), "7:7"),
        ("{copy}", "copy", Order(id=7), '{"id":7}'),
        ("{scope}", "scope", {"b": {2, 1}, "a": 1}, '{"a":1,"b":[1,2]}'),
        ("{region}", "region", Enum("Region", {"EU": "eu"}, type=str).EU, "eu"),
        ("{price}", "price", Decimal("1.50"), "1.5"),
        (
            "{at}",
            "at",
            datetime.fromisoformat("2027-01-05T01:00+01:00"),
            str(datetime(2027, 1, 5, tzinfo=UTC)),
        ),
    ],
)
def test_a_lock_key_is_made_of_values(template, parameter, value, key):
    made = KeyTemplate(template, parameter)
    made.check(type(value))
    assert made.render(value) == key


@pytest.mark.parametrize(
    ("template", "annotation"),
    [
        ("{order_idd}", int),
        ("{title}", str),
        ("{day.monht}", Visit),
        ("{shpo}", Scope),
        ("{json}", Order | None),
    ],
)
def test_a_key_that_no_input_can_fill_is_refused(template, annotation):
    with pytest.raises(ValueError, match="names no field"):
        KeyTemplate(template, "order_id").check(annotation)


async def test_an_input_that_lacks_its_key_is_refused_by_the_caller(jobs):
    def sync(scope: dict): ...

    with pytest.raises(InvalidInput, match="no shop, which exclusive needs"):
        await jobs.run(job(exclusive="{shop}")(sync), {})


@pytest.mark.parametrize("held", ["price:1.50", "price:1.5"])
async def test_a_key_is_also_held_as_the_first_release_spells_it(jobs, working, sql, held):
    @job(exclusive="price:{price}")
    def reprice(price: Decimal) -> None: ...

    async with working(reprice), AsyncDatabase() as db:
        async with db.lock(held):
            handle = await jobs.run(reprice, Decimal("1.50"))
            await eventually(lambda: sql("SELECT FROM pg_locks WHERE NOT granted"))
        await handle.result()


class Approved(BaseModel):
    by: str


class Rejected(BaseModel):
    by: str


class Overruled(Approved):
    why: str


@workflow.defn
class Review:
    @workflow.run
    async def run(self) -> str:
        return repr(await bookmark("verdict", Approved | Rejected))


async def test_a_payload_keeps_its_class(jobs, working):
    async with working(workflows=[Review]):
        handle = await jobs.run(Review)
        await handle.resume("verdict", Overruled(by="ann", why="late"))

        async def problem():
            return (await handle.status()).problem

        assert "keeps no Overruled" in await eventually(problem)
        await handle.resume("verdict", Rejected(by="ann"))
        assert await handle.result() == "Rejected(by='ann')"
