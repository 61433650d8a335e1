"""Python evaluates annotations, aliases and lazy imports late, so a name may not be there yet."""

import inspect
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, get_type_hints
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, ConfigDict, Field
from sqlalchemy.orm import Session
lazy from a_package_that_is_not_installed import Absent

import resilience
from resilience import Database, SetupError, job, resilient
from resilience._internal.codec import codec_for
from resilience._internal.codec.records import fields_of
from resilience.jobs.definition import Job

WORK = """
    from dataclasses import dataclass
    from datetime import date, timedelta
    from typing import TYPE_CHECKING
    from temporalio import activity, workflow
    lazy from resilience import job, resilient, run_job
    lazy from elsewhere import imported_lazily
    lazy import a_package_that_is_not_installed

    if TYPE_CHECKING:
        import psycopg
        from resilience import JobContext

    @job(exclusive="order:{number}")
    def defined_early(order: Order, db: psycopg.Connection[tuple], context: JobContext) -> Order:
        db.execute("INSERT INTO t VALUES (%s)", [order.number])
        return Order(order.number, order.day + timedelta(context.attempt))

    @job
    class Step:
        def init(self, context: JobContext): ...
        def invoke(self, order: Order) -> int:
            return order.day.year

    @resilient
    def plain(order: Order, context: JobContext = None) -> int:
        return order.day.month

    @dataclass
    class Order:
        number: int
        day: date

    class Activities:
        def __init__(self, context: JobContext = None): ...

        @activity.defn
        def month(self, order: Order) -> int:
            return plain(order)
"""

FLOW = """
    from datetime import timedelta
    from temporalio import workflow
    lazy from resilience import run_job

    @workflow.defn
    class Flow:
        @workflow.run
        async def run(self, order: dict) -> list:
            limit = timedelta(seconds=30)
            return [
                await run_job("defined_early", order),
                await run_job("Step", order),
                await run_job("imported_lazily"),
                await workflow.execute_activity("month", order, start_to_close_timeout=limit),
            ]
"""


async def test_work_may_use_names_that_are_defined_later_or_lazily(served, jobs, rows):
    served.write("activities.py", WORK)
    served.write("workflows.py", FLOW)
    served.write(
        "elsewhere.py", "import resilience\n@resilience.job\ndef imported_lazily(): return 1"
    )
    served.worker()
    handle = await jobs.run("Flow", {"number": 7, "day": "2027-03-01"})
    assert await handle.result(timeout=60) == [{"number": 7, "day": "2027-03-02"}, 2027, 1, 3]
    assert rows() == [7]


@pytest.mark.usefixtures("configured")
def test_once_takes_work_whose_types_are_only_for_the_type_checker(rows):
    def insert(db: Connection, n: Number) -> int:  # noqa: F821
        db.execute("INSERT INTO t VALUES (%s)", [n])
        return n

    with Database() as database:
        assert [database.once("key", insert, 1) for _ in range(2)] == [1, 1]
    assert rows() == [1]


def test_a_record_has_its_fields_although_one_type_is_not_defined():
    @dataclass
    class Order:
        owner: Missing  # noqa: F821

    assert [(field.name, field.annotation) for field in fields_of(Order)] == [("owner", Any)]


@dataclass
class Receipt:
    total: Missing | None  # noqa: F821


type Receipts = list[Missing]  # noqa: F821


@pytest.mark.parametrize("kind", [Receipt, Receipts])
@pytest.mark.usefixtures("configured")
def test_a_type_with_a_missing_part_is_refused_before_any_work_runs(kind):
    def takes(value: kind): ...
    def takes_several(value: kind, other: int): ...
    def returns(db) -> kind:
        pytest.fail("it ran")

    for function in (takes, takes_several, returns):
        with pytest.raises(SetupError, match=r"JSON can carry: name 'Missing' is not defined$"):
            Job.of(job(function)).check()
    with Database() as database, pytest.raises(SetupError, match="'Missing' is not defined"):
        database.once("key", returns)


def test_a_lazy_import_that_fails_is_named():
    def takes(value: Absent): ...

    with pytest.raises(SetupError, match="No module named 'a_package_that_is_not_installed'"):
        Job.of(job(takes)).check()


type Same[T] = T
type Noted[Note, T] = Annotated[T, "a note"]
type Unknown = Missing  # noqa: F821


@pytest.mark.parametrize("kind", [Same[Session], Noted[int, Session], Same[Same[Session] | None]])
def test_db_is_chosen_through_an_alias(kind):
    def work(db: kind): ...

    assert Job.of(job(work)).transaction.kind is Session


def test_an_alias_of_a_missing_client_is_refused():
    def work(db: Unknown): ...

    with pytest.raises(ValueError, match="Unknown, can't be resolved"):
        _ = Job.of(job(work)).transaction


class Payment(BaseModel):
    id: UUID = Field(default_factory=uuid4)


def test_a_key_is_checked_through_an_alias():
    def work(payment: Same[Payment]): ...

    Job.of(job(exclusive="{id}")(work)).check()
    with pytest.raises(SetupError, match="exclusive names no field"):
        Job.of(job(exclusive="{number}")(work)).check()


class Payments(TypedDict, extra_items=Payment): ...


class OpenModel(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Payment]


@pytest.mark.parametrize("kind", [Payments, OpenModel])
def test_a_default_among_extra_items_is_generated_once(kind):
    codec = codec_for(kind)
    filled = codec.with_generated_defaults('{"a": {}}')
    assert codec.decode(filled) == codec.decode(filled) != codec.decode('{"a": {}}')


@pytest.mark.parametrize("decorator", [job, resilient])
def test_annotations_that_were_set_in_code_are_kept(decorator):
    def work(payment: int): ...

    work.__annotations__["payment"] = Payment
    assert get_type_hints(decorator(work)) == {"payment": Payment}


def test_our_own_signatures_can_be_read():
    assert "function" in inspect.signature(resilience.Item).parameters
    assert "id" in inspect.signature(resilience.MapHandle).parameters
