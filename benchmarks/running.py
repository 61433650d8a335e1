"""One contender on servers of its own: a worker process, a client, and the table that they fill."""

import asyncio
import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import AsyncExitStack, suppress

import psutil
import psycopg

from benchmarks.contenders import TABLE
from resilience import configure
from resilience.testing import FaultProxy, LocalStack

WARM_UP = 10**9


async def at_most(limit, calls):
    """Await `calls`, `limit` at a time."""
    calls, results = iter(calls), []

    async def lane():
        for call in calls:
            results.append(await call)

    await asyncio.gather(*(lane() for _ in range(limit)))
    return results


def cpu_seconds():
    """Of this process and all below it, servers included."""
    me, total = psutil.Process(), 0.0
    for process in [me, *me.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Arena(AsyncExitStack):
    def __init__(self, contender, *, faults=False, proxied=False, together=False):
        """`together` runs the worker in this process, on the client's own connection."""
        super().__init__()
        self.contender, self.faults, self.proxied = contender, faults, proxied
        self.together, self.restarts = together, 0

    async def __aenter__(self):
        self.stack = await self.enter_async_context(LocalStack())
        self.runs_file = self.stack.folder / "runs"
        url = self.stack.postgres.url
        os.environ["RESILIENCE_POSTGRES__URL"] = url
        os.environ["RESILIENCE_TEMPORAL__ADDRESS"] = self.stack.temporal.address
        os.environ["RESILIENCE_TEMPORAL__TASK_QUEUE"] = "bench"
        configure()
        self.environment = os.environ | ({"BENCH_RUNS": str(self.runs_file)} if self.faults else {})
        if self.proxied:
            self.proxy = self.enter_context(FaultProxy(url))
            self.environment["RESILIENCE_POSTGRES__URL"] = self.proxy.url
        self.sql(TABLE)
        module = importlib.import_module(f"benchmarks.contenders.{self.contender}")
        self.client = await self.enter_async_context(module.connect())
        if self.together:
            working = asyncio.create_task(module.work(client=self.client.client))
            self.push_async_callback(asyncio.wait, [working])
            self.callback(working.cancel)
        else:
            self.start_worker()
            self.callback(lambda: (self.worker.kill(), self.worker.wait()))
            self.supervising = asyncio.create_task(self.supervise())
            self.callback(self.supervising.cancel)
        await self.warm_up()
        return self

    async def warm_up(self):
        async with asyncio.timeout(60):
            while self.contender == "dbos_queue" and not self.has_rows("dbos.queues"):
                await asyncio.sleep(0.5)  # its worker is still making the tables
            for n in range(10):
                await self.client.run(WARM_UP + n)
        self.sql("TRUNCATE rows")
        self.runs_file.write_bytes(b"")

    def start_worker(self):
        with (self.stack.folder / "worker.log").open("a") as log:
            command = [sys.executable, "-m", "benchmarks.contenders", self.contender]
            self.worker = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)

    async def stop_worker(self):
        """Gently, or Temporal would go on giving tasks to its polls."""
        self.supervising.cancel()
        self.worker.send_signal(signal.SIGINT)
        await asyncio.to_thread(self.worker.wait)

    async def supervise(self):
        while True:
            await asyncio.sleep(1)
            if self.worker.poll() is not None:
                self.restarts += 1
                self.start_worker()

    def sql(self, query):
        with psycopg.connect(self.stack.postgres.url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return [] if cursor.description is None else cursor.fetchall()

    def has_rows(self, table):
        with suppress(psycopg.errors.UndefinedTable):
            return self.sql(f"SELECT FROM {table}")

    @property
    def runs(self):
        return self.runs_file.stat().st_size

    @property
    def memory(self):
        """The worker's, in MB."""
        return psutil.Process(self.worker.pid).memory_info().rss / 1e6

    async def rows_reach(self, count, patience=60):
        """Wait for `count` rows, or for `patience` seconds with no new one."""
        seen, deadline = -1, 0
        with psycopg.connect(self.stack.postgres.url, autocommit=True) as connection:
            while seen < count and (seen < 0 or time.monotonic() < deadline):
                await asyncio.sleep(0.05 if count < 5000 else 0.25)
                [now] = connection.execute(
                    "SELECT count(*) FROM rows"
                    if count > 1000 and not self.faults
                    else "SELECT count(DISTINCT n) FROM rows"
                ).fetchone()
                if now > seen:
                    seen, deadline = now, time.monotonic() + patience

    def tally(self, count):
        """Rows missing, rows duplicated, and the Unix time of the last."""
        [(rows, distinct, last)] = self.sql("SELECT count(*), count(DISTINCT n), max(at) FROM rows")
        return count - distinct, rows - distinct, last and last.timestamp()
