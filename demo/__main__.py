"""Runs and resumes orders through real faults, checks the books, charges more, and drills a job."""

import asyncio
import sys
from pathlib import Path

import psycopg

from activities.orders import FEE_CENTS, Order
from demo.drill import drill_charge
from demo.narration import say, timeline, until
from demo.payments import charge_through_an_outage
from demo.provider import Provider, running_provider
from resilience.drill import Harness
from workflows.order import Approval, OrderWorkflow

OPENING_CENTS = 10_000
CUSTOMERS = range(1, 4)
ORDERS = [Order(id=n, customer_id=CUSTOMERS[n % 3], cents=100 * n) for n in range(1, 7)]


async def main(provider: Provider) -> int:
    async with Harness(timeline) as harness, asyncio.timeout(180):
        url, postgres, jobs, [worker] = (
            harness.url,
            harness.stack.postgres,
            harness.jobs,
            harness.workers,
        )
        open_accounts(url)

        with psycopg.connect(url) as saboteur:
            saboteur.execute("LOCK ledger")  # holds each order up in the middle of its fee
            say(f"Running {len(ORDERS)} orders")
            handles = [await jobs.run(OrderWorkflow, o, id=f"order-{o.id}") for o in ORDERS]
            await until(lambda: kill_a_lock_holder(saboteur))
            say("Killed a connection that held a customer's lock", fault=True)
            await worker.logs("retry.scheduled", job="deduct_fee")
        await until(lambda: count(url, "fee") == len(ORDERS))
        say("Every fee is booked, and the orders wait for approval")

        say("Crashing PostgreSQL", fault=True)
        await asyncio.to_thread(postgres.crash)
        say("Resuming the orders while it is down")
        for handle in handles:
            await jobs.resume(handle.id, "approval", Approval(approved=True))
        await worker.logs("retry.scheduled", job="settle")
        await asyncio.sleep(3)
        say("Starting PostgreSQL")
        await asyncio.to_thread(postgres.start)

        outcomes = await asyncio.gather(*(h.result() for h in handles), return_exceptions=True)
        problems = [f"an order ended as {o!r}" for o in outcomes if o != "settled"] + audit(url)
        if not problems:
            say(
                f"All {len(ORDERS)} orders settled: one fee and one payment each, and the books balance"
            )
            more = [order.model_copy(update={"id": order.id + len(ORDERS)}) for order in ORDERS]
            problems = await charge_through_an_outage(harness, provider, more)
    for problem in problems:
        timeline.add("failed", problem)
    return bool(problems)


def open_accounts(url: str) -> None:
    with psycopg.connect(url) as db:
        db.execute(Path("activities/schema.sql").read_bytes())
        db.execute("INSERT INTO accounts SELECT unnest(%s), %s", [list(CUSTOMERS), OPENING_CENTS])


def kill_a_lock_holder(db: psycopg.Connection) -> bool:
    holder = (
        "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted"
        " INTERSECT SELECT pid FROM pg_locks WHERE locktype = 'relation' AND NOT granted LIMIT 1"
    )
    return bool(db.execute(f"SELECT pg_terminate_backend(pid) FROM ({holder}) AS h").rowcount)


def count(url: str, kind: str) -> int:
    with psycopg.connect(url) as db:
        return db.execute("SELECT FROM ledger WHERE kind = %s", [kind]).rowcount


def audit(url: str) -> list[str]:
    """What is wrong with the books."""
    problems = []
    with psycopg.connect(url) as db:
        for order in ORDERS:
            query = "SELECT kind, -cents FROM ledger WHERE reference = %s ORDER BY kind"
            entries = db.execute(query, [f"order:{order.id}"]).fetchall()
            if entries != [("fee", FEE_CENTS), ("settlement", order.cents)]:
                problems.append(f"order {order.id} has the entries {entries}")
        for customer, cents in db.execute("SELECT customer_id, cents FROM accounts"):
            spent = sum(o.cents + FEE_CENTS for o in ORDERS if o.customer_id == customer)
            if cents != OPENING_CENTS - spent:
                problems.append(f"customer {customer} has {cents}, not {OPENING_CENTS - spent}")
    return problems


if __name__ == "__main__":
    with running_provider() as mock:
        sys.exit(asyncio.run(main(mock)) or drill_charge())
