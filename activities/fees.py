"""The steps of the nightly fee unit."""

from psycopg import AsyncConnection

from resilience import JobContext, job

_BOOK_FEE = """
    WITH charged AS (
        UPDATE accounts SET cents = cents - %(cents)s
        WHERE cents >= %(cents)s AND %(recently_used)s = EXISTS (
            SELECT FROM ledger WHERE ledger.customer_id = accounts.customer_id
                AND reference LIKE 'order:%%' AND booked_at > now() - make_interval(days => %(days)s)
        )
        RETURNING customer_id
    )
    INSERT INTO ledger (customer_id, kind, reference, cents)
    SELECT customer_id, %(kind)s, %(reference)s, -%(cents)s FROM charged
"""


@job
async def deduct_account_fees(db: AsyncConnection, context: JobContext) -> int:
    """Charge the accounts that have had an order in the last `days`."""
    return await _book_fee(db, context, "account fee", recently_used=True)


@job
async def deduct_dormancy_fees(db: AsyncConnection, context: JobContext) -> int:
    """Charge the accounts that have had none."""
    return await _book_fee(db, context, "dormancy fee", recently_used=False)


async def _book_fee(
    db: AsyncConnection, context: JobContext, kind: str, *, recently_used: bool
) -> int:
    entry = {"kind": kind, "reference": context.id, "recently_used": recently_used}
    return (await db.execute(_BOOK_FEE, {**context.parameters, **entry})).rowcount
