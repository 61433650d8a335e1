"""The two payments of an order."""

import os

from psycopg import AsyncConnection
from pydantic import BaseModel, PositiveInt
from temporalio import activity

from activities.ledger import debit
from resilience import advisory_lock, resilient

FEE_CENTS = 50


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
    async with (
        await AsyncConnection.connect(os.environ["RESILIENCE_POSTGRES__URL"]) as db,
        advisory_lock(db, f"customer:{order.customer_id}", timeout="20s"),
    ):
        return await debit(db, order.customer_id, cents, kind, f"order:{order.id}")
