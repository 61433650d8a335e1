"""A standalone activity with `@resilient` and `db`."""

from psycopg import AsyncConnection
from temporalio import activity

from benchmarks.contenders.on_temporal import insert, serve
from benchmarks.contenders.standalone import connect
from resilience import ResiliencePlugin, resilient

__all__ = ["connect", "work"]


@activity.defn
@resilient
async def job(n: int, note: str, db: AsyncConnection) -> None:
    await insert(db, n, note)


async def work():
    await serve([job], [ResiliencePlugin(jobs=[])])
