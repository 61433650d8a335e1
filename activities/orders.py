"""The two payments of an order."""

from pydantic import BaseModel, PositiveInt
from temporalio import activity

from activities.ledger import debit
from resilience import AsyncDatabase, resilient

FEE_CENTS = 50

database = AsyncDatabase()


class Order(BaseModel):
    id: int
    customer_id: int
    cents: PositiveInt


@activity.defn
@resilient
async def deduct_fee(order: Order) -> int:
    return await _pay(order, FEE_CENTS, "fee")


@activity.defn
@resilient
async def settle(order: Order) -> int:
    return await _pay(order, order.cents, "settlement")


async def _pay(order: Order, cents: int, kind: str) -> int:
    """The lock keeps a customer's payments apart, and the receipt makes each happen once."""
    reference = f"order:{order.id}"
    async with database.lock(f"customer:{order.customer_id}", timeout="20s") as lock:
        return await lock.once(
            f"{reference}:{kind}", debit, order.customer_id, cents, kind, reference
        )
