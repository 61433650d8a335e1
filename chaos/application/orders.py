"""A user's own workflows: one of plain activities that take `db`, and one of jobs."""

from datetime import timedelta

from temporalio import workflow

from resilience import run_job

TIMEOUT = timedelta(seconds=20)


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, id: str) -> None:
        await workflow.execute_activity("charge_and_book", id, start_to_close_timeout=TIMEOUT)
        await workflow.execute_local_activity("book", id, start_to_close_timeout=TIMEOUT)


@workflow.defn
class Order:
    @workflow.run
    async def run(self, order: dict[str, str]) -> None:
        await run_job("charge", order)
        await run_job("ship", order["id"])
