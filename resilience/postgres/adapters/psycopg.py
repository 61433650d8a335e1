"""psycopg's own connection, from our pool."""

from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, NoReturn

from resilience._internal.contexts import async_context_manager
from resilience.errors import Permanent
from resilience.postgres.lending import Loan, PooledConnection
from resilience.postgres.link import Borrowed


def on_our_connection(session: PooledConnection) -> Borrowed:
    return Borrowed(session, partial(lend, session))


@async_context_manager
async def lend(session: PooledConnection, *, counts: bool = True) -> AsyncGenerator[Any]:
    with Loan(session, counts=counts) as loan:
        vars(loan.connection).update(commit=refuse_to_end, rollback=refuse_to_end)
        yield loan.connection
        await loan.end_for_commit()


def refuse_to_end() -> NoReturn:
    raise Permanent(
        "commit-once work must not commit or roll back by itself: return to commit, "
        "raise to roll back, and use connection.transaction() for a savepoint"
    )
