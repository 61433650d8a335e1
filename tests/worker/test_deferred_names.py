"""Python evaluates annotations and lazy imports on first use, so a name may not be there yet."""

from dataclasses import dataclass
from typing import Any

import pytest

from resilience import Database
from resilience._internal.codec.records import fields_of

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
