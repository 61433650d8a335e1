"""Customers' accounts, and the entries that change them."""

from psycopg import AsyncConnection


class InsufficientFunds(Exception):
    """Not a fault of the infrastructure, so it is never retried."""


async def debit(
    db: AsyncConnection, customer_id: int, cents: int, kind: str, reference: str
) -> int:
    """Book a debit, and return the new balance. The caller holds the customer's lock."""
    cursor = await db.execute("SELECT cents FROM accounts WHERE customer_id = %s", [customer_id])
    balance: int = (await cursor.fetchone() or [0])[0]
    if balance < cents:
        raise InsufficientFunds(f"the account can't cover this {kind}")
    await db.execute(
        "INSERT INTO ledger (customer_id, kind, reference, cents) VALUES (%s, %s, %s, %s)",
        [customer_id, kind, reference, -cents],
    )
    await db.execute(
        "UPDATE accounts SET cents = cents - %s WHERE customer_id = %s", [cents, customer_id]
    )
    return balance - cents
