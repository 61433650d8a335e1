"""Procrastinate: a retry strategy, and the periodic task for stalled jobs that its docs suggest."""

import asyncio
from contextlib import asynccontextmanager

import procrastinate
import psycopg

from benchmarks.contenders import POOL, SLOTS, begin, url
from benchmarks.contenders.on_temporal import insert


def make_app():
    connector = procrastinate.PsycopgConnector(conninfo=url(), max_size=POOL)
    app = procrastinate.App(connector=connector)
    retry = procrastinate.RetryStrategy(
        max_attempts=6, exponential_wait=2, retry_exceptions=[psycopg.OperationalError]
    )

    @app.task(name="job", retry=retry)
    async def job(n, note):
        begin(n)
        async with connector.pool.connection() as connection:
            await insert(connection, n, note)

    @app.periodic(cron="* * * * * */10")
    @app.task(name="retry_stalled", queueing_lock="retry_stalled")
    async def retry_stalled(timestamp):
        for stalled in await app.job_manager.get_stalled_jobs():
            await app.job_manager.retry_job(stalled)

    return app


async def work():
    async with make_app().open_async() as app:
        await app.run_worker_async(concurrency=SLOTS)


class Starter:
    def __init__(self, app):
        self.app = app

    async def start(self, numbers, note=""):
        await self.app.tasks["job"].batch_defer_async(*({"n": n, "note": note} for n in numbers))

    async def run(self, n, note=""):
        """It stores no result and has no call that waits, so poll."""
        job_id = await self.app.tasks["job"].defer_async(n=n, note=note)
        while (
            status := (await self.app.job_manager.get_job_status_async(job_id)).value
        ) != "succeeded":
            if status == "failed":
                raise RuntimeError("the job failed")
            await asyncio.sleep(0.001)

    async def failed(self):
        await self.app.connector.pool.check()
        return len(list(await self.app.job_manager.list_jobs_async(task="job", status="failed")))


@asynccontextmanager
async def connect():
    async with make_app().open_async() as app:
        await app.schema_manager.apply_schema_async()
        yield Starter(app)
