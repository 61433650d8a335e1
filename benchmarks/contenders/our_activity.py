"""`@resilient`, `once` and the plugin, with default settings."""

from temporalio import activity

from benchmarks.contenders import begin
from benchmarks.contenders.on_temporal import connect, insert, serve
from resilience import AsyncDatabase, ResiliencePlugin, resilient

__all__ = ["connect", "work"]

database = AsyncDatabase()


@activity.defn
@resilient
async def job(n: int, note: str) -> None:
    begin(n)
    await database.once(str(n), insert, n, note)


@activity.defn
@resilient
async def no_database(n: int, note: str) -> None:
    pass


async def work():
    await serve([job, no_database], [ResiliencePlugin()])
