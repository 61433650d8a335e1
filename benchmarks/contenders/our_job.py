"""A short `@job` on `db`, with default settings."""

from contextlib import asynccontextmanager

from temporalio.client import Client
from temporalio.worker import Worker

from benchmarks.contenders import INSERT, SLOTS, address, begin
from benchmarks.contenders.on_temporal import insert
from resilience import Jobs, ResiliencePlugin, job


@job(timeout="10s")
async def short(row: tuple[int, str], db) -> None:
    begin(row[0])
    await insert(db, *row)


@job(timeout="10s")
def short_sync(row: tuple[int, str], db) -> None:
    db.execute(INSERT, row)


async def work(client=None, jobs=None, **options):
    client = client or await Client.connect(address())
    slots = {"max_concurrent_activities": SLOTS, "max_concurrent_local_activities": SLOTS}
    await Worker(
        client, task_queue="bench", plugins=[ResiliencePlugin(jobs)], **slots, **options
    ).run()


class Starter:
    def __init__(self, client, jobs, function):
        self.client, self.jobs, self.function = client, jobs, function

    async def start(self, numbers, note=""):
        self.map = await self.jobs.map(short, ((n, note) for n in numbers))

    async def run(self, n, note=""):
        await (await self.jobs.run(self.function, (n, note))).result()

    async def failed(self):
        return (await self.map.wait()).failed


@asynccontextmanager
async def connect(function=short):
    client = await Client.connect(address())
    async with Jobs.connect(client, task_queue="bench") as jobs:
        yield Starter(client, jobs, function)
