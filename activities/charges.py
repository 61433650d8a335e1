"""A payment that needs no workflow."""

from psycopg import AsyncConnection
from pydantic import BaseModel

from activities.ledger import debit
from activities.orders import Order
from resilience import job


class Receipt(BaseModel):
    order_id: int
    balance: int


@job(exclusive="customer:{customer_id}", http=True)
async def charge(order: Order, db: AsyncConnection) -> Receipt:
    """Take an order's price from its customer's account."""
    balance = await debit(db, order.customer_id, order.cents, "charge", f"order:{order.id}")
    return Receipt(order_id=order.id, balance=balance)
