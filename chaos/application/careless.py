"""Jobs with the habits of ordinary code, none of which may harm them or their neighbours."""

import asyncio
import time
from contextlib import suppress

from psycopg import AsyncConnection, Connection, Error

from chaos.application.released import EFFECT, leave_effect
from resilience import JobContext, Transient, job

_leaked: set[asyncio.Task[None]] = set()


@job(timeout="1m")
async def gathers(id: str, db: AsyncConnection, context: JobContext) -> None:
    """In the first attempt one branch fails, and the slow one writes after the rollback."""

    async def quick() -> None:
        await leave_effect(db, id, "quick")
        if context.attempt == 1:
            raise Transient

    async def slow() -> None:
        await asyncio.sleep(0.1)
        await leave_effect(db, id, "slow")

    await asyncio.gather(quick(), slow())


@job(timeout="10s")
async def leaks(id: str, db: AsyncConnection) -> None:
    async def write_late() -> None:
        for _ in range(20):
            await asyncio.sleep(0.05)
            with suppress(Error):
                await db.execute(EFFECT, [f"forbidden-leak-{id}", ""])

    await leave_effect(db, id)
    _leaked.add(task := asyncio.create_task(write_late()))
    task.add_done_callback(_leaked.discard)


@job(timeout="1m")
def burns(id: str, db: Connection) -> None:
    db.execute(EFFECT, [id, ""])
    end = time.thread_time() + 0.15
    while time.thread_time() < end:
        pass


@job(timeout="1m")
async def blocks_the_loop(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id)
    time.sleep(3 if id.endswith("00") else 0.2)


@job(timeout="10s")
async def sets(id: str, db: AsyncConnection) -> None:
    """The next job on this connection would lose its rows in the temporary table, or fail."""
    await leave_effect(db, id)
    await db.execute("""
        CREATE TEMPORARY TABLE effects (id text, part text);
        SET default_transaction_read_only = on;
        SET chaos.setting = 'left behind'
    """)


@job(timeout="10s")
async def selects_all(id: str, db: AsyncConnection) -> None:
    """psycopg prepares a query that it has seen five times, and a new column breaks that."""
    for _ in range(7):
        await db.execute("SELECT * FROM accounts WHERE id = %s", [1])
    await leave_effect(db, id)
