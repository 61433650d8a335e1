"""A workflow of several jobs. The sandbox loads this module again for each run."""

import asyncio
from dataclasses import dataclass, replace

from pydantic import BaseModel
from temporalio import workflow

from resilience import JobFailed, job, run_job

HANGS = 0
events = []


class Declined(Exception):
    pass


class Receipt(BaseModel):
    cents: int


@dataclass
class Order:
    cents: int
    rounds: int = 1
    id: str | None = None
    timeout: float | None = None
    is_wrong: bool = False
    is_late: bool = False


@job(timeout="5s")
def reserve() -> None:
    events.append("reserve")


@job
async def late() -> None:
    """It ends before its first heartbeat could bring it a cancellation."""
    events.append("late")
    await asyncio.sleep(0.8)


@job
async def charge(order: Order) -> Receipt:
    events.append("charge")
    if order.cents < 0:
        raise Declined("no funds")
    if order.cents == HANGS:
        try:
            await asyncio.Event().wait()
        finally:
            events.append("stopped")
    return Receipt(cents=order.cents)


@job
def release(why: str, times: int = 1) -> None:
    events.append(f"release {why}")


JOBS = [reserve, late, charge, release]


@workflow.defn
class Steps:
    @workflow.run
    async def run(self, order: Order) -> str:
        await run_job(late if order.is_late else reserve)
        try:
            async with asyncio.timeout(order.timeout):
                receipt = await run_job(charge, "wrong" if order.is_wrong else order, id=order.id)
        except TimeoutError:
            return "too slow"
        except JobFailed as failure:
            await run_job(release, {"why": f"JobFailed {failure.error_type}"})
            raise
        except asyncio.CancelledError:
            await run_job(release, {"why": "CancelledError"})
            raise
        if order.rounds > 1:
            workflow.continue_as_new(replace(order, rounds=order.rounds - 1))
        return f"{type(receipt).__name__} {receipt.cents}"


@workflow.defn
class Together:
    @workflow.run
    async def run(self) -> None:
        try:
            calls = (run_job(charge, Order(cents)) for cents in (HANGS, -1))
            await asyncio.gather(*calls, return_exceptions=True)
        except asyncio.CancelledError:
            await run_job(release, {"why": "together"})
            raise
