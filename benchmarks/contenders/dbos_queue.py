"""DBOS: a queue, a workflow, and its datasource's commit-once transaction."""

import asyncio
from contextlib import asynccontextmanager

from dbos import DBOS, AsyncSQLAlchemyDatasource, DBOSClient
from sqlalchemy import text

from benchmarks.contenders import POOL, SLOTS, begin, fault_run, hold, url


async def launch():
    DBOS(config={"name": "bench", "system_database_url": url(), "log_level": "ERROR"})
    source = await AsyncSQLAlchemyDatasource.create(
        url().replace("postgresql:", "postgresql+psycopg:"), {"pool_size": POOL}
    )

    @source.transaction(isolation_level="READ COMMITTED")
    async def insert(n, note):
        begin(n)
        statement = text("INSERT INTO rows (n, note) VALUES (:n, :note)")
        await source.sql_session().execute(statement, {"n": n, "note": note})
        if hold():
            await asyncio.sleep(hold())

    @DBOS.workflow(name="job")
    async def job(n, note):
        await insert(n, note)

    @DBOS.workflow(name="many")
    async def many(count):
        for n in range(count):
            await insert(n, "")

    DBOS.launch()
    return many


async def work():
    await launch()
    polling = 0.1 if fault_run() else 0.01
    await DBOS.register_queue_async("bench", worker_concurrency=SLOTS, polling_interval_sec=polling)
    await asyncio.Event().wait()


class Starter:
    options = {"queue_name": "bench", "workflow_name": "job"}  # noqa: RUF012

    def __init__(self, client, engine):
        self.client, self.engine = client, engine

    async def start(self, numbers, note=""):
        """It has no bulk call; one transaction for all is the nearest."""
        with self.engine.begin() as connection:
            for n in numbers:
                self.client.enqueue_in_transaction(connection, self.options, n, note)

    async def run(self, n, note=""):
        handle = await self.client.enqueue_async(self.options, n, note)
        await handle.get_result(polling_interval_sec=0.005)

    async def failed(self):
        self.engine.dispose()
        return len(await self.client.list_workflows_async(status="ERROR"))


@asynccontextmanager
async def connect():
    from sqlalchemy import create_engine

    engine = create_engine(url().replace("postgresql:", "postgresql+psycopg:"))
    client = DBOSClient(system_database_engine=engine, lazy=True)
    try:
        yield Starter(client, engine)
    finally:
        client.destroy()
