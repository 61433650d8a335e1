"""Temporal alone: its default retry policy, and a psycopg pool."""

from psycopg_pool import AsyncConnectionPool
from temporalio import activity

from benchmarks.contenders import POOL, begin, url
from benchmarks.contenders.on_temporal import connect, insert, serve

__all__ = ["connect", "work"]


async def work(wrap=lambda body: body, plugins=(), client=None):
    @activity.defn(name="job")
    @wrap
    async def job(n: int, note: str) -> None:
        begin(n)
        async with pool.connection() as connection:
            await insert(connection, n, note)

    async with AsyncConnectionPool(url(), max_size=POOL, open=False) as pool:
        await serve([job], plugins, client)
