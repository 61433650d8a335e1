"""The work that release 0.1.0 can run too."""

import asyncio
import time

from psycopg import AsyncConnection, Connection
from temporalio import activity

from resilience import AsyncDatabase, JobContext, job, resilient

EFFECT = "INSERT INTO effects (id, part) VALUES (%s, %s)"

database = AsyncDatabase()


async def leave_effect(db: AsyncConnection, id: str, part: object = "") -> None:
    await db.execute(EFFECT, [id, str(part)])
    await asyncio.sleep(0.02)


@job
async def ordinary(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id)


@job(timeout="10s")
async def quick(id: str, db: AsyncConnection) -> None:
    await leave_effect(db, id)


@job(timeout="1m")
def blocking(id: str, db: Connection) -> None:
    db.execute(EFFECT, [id, ""])
    time.sleep(0.02)


@job(exclusive="key:{key}", timeout="1m")
async def exclusive(turn: dict[str, str], db: AsyncConnection) -> None:
    """Reads, waits, then writes: two holders at once would write the same turn."""
    query = "SELECT coalesce(max(turn), 0) + 1 FROM turns WHERE key = %s"
    following = await (await db.execute(query, [turn["key"]])).fetchone()
    await leave_effect(db, turn["id"])
    await db.execute("INSERT INTO turns VALUES (%s, %s)", [turn["key"], *(following or ())])


@job(timeout="1m")
async def step(id: str, db: AsyncConnection, context: JobContext) -> None:
    await leave_effect(db, id, context.parameters["part"])


@job(timeout="1m")
async def item(pair: tuple[str, int], db: AsyncConnection) -> None:
    await leave_effect(db, *pair)


@job(timeout="1m")
async def tick(db: AsyncConnection, context: JobContext) -> None:
    await leave_effect(db, "schedule", context.scheduled_at)


@activity.defn
@resilient
async def pay(id: str, part: str) -> None:
    await database.once(f"{id}:{part}", leave_effect, id, part)
