"""The same job through the outbox: batched, or with a workflow each."""

from contextlib import asynccontextmanager

from benchmarks.contenders import begin, our_job
from benchmarks.contenders.on_temporal import insert
from benchmarks.running import at_most
from resilience import job

work = our_job.work


@job(batch=True)
async def batched(row: tuple[int, str], db) -> None:
    begin(row[0])
    await insert(db, *row)


class Starter:
    def __init__(self, jobs, function):
        self.jobs, self.function = jobs, function

    async def start(self, numbers, note=""):
        await at_most(10, (self.jobs.enqueue(self.function, (n, note)) for n in numbers))

    async def run(self, n, note=""):
        await (await self.jobs.enqueue(self.function, (n, note))).result()


@asynccontextmanager
async def connect(function=batched):
    async with our_job.connect() as ours:
        yield Starter(ours.jobs, function)
