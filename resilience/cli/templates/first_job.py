from psycopg import AsyncConnection
from pydantic import BaseModel, PositiveInt

from resilience import job


class Deposit(BaseModel):
    """The job's input."""

    account: str
    cents: PositiveInt


class Balance(BaseModel):
    """The job's result."""

    account: str
    cents: int


@job(exclusive=True)  # one at a time, or two first deposits would race to create the table
async def deposit(payment: Deposit, db: AsyncConnection) -> Balance:
    """Add money to an account.

    `db` is a transaction that commits once. If PostgreSQL restarts or the worker dies, the job
    runs again, and the money is still added only once.
    """
    await db.execute("CREATE TABLE IF NOT EXISTS deposits (account text, cents bigint)")
    await db.execute("INSERT INTO deposits VALUES (%s, %s)", (payment.account, payment.cents))
    cursor = await db.execute(
        "SELECT sum(cents) FROM deposits WHERE account = %s", (payment.account,)
    )
    [(total,)] = await cursor.fetchall()
    return Balance(account=payment.account, cents=total)
