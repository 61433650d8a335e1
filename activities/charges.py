"""A payment that needs no workflow."""

import asyncio

from psycopg import AsyncConnection
from pydantic import BaseModel

from activities.ledger import debit
from activities.orders import Order
from activities.payments import capture
from resilience import job


class Receipt(BaseModel):
    order_id: int
    balance: int


@job(exclusive="customer:{customer_id}", uses="payments", http=True)
async def charge(order: Order, db: AsyncConnection) -> Receipt:
    """Take an order's price from its customer's account, and have the provider pay it."""
    balance = await debit(db, order.customer_id, order.cents, "charge", f"order:{order.id}")
    await asyncio.to_thread(capture, order.id, order.cents)
    return Receipt(order_id=order.id, balance=balance)
