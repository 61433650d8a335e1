"""Servers, a proxy, workers and a client, all of them ours to break."""

import asyncio
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Self

import psycopg

from resilience.devserver.stack import LocalStack
from resilience.drill.breakpoints import BreakpointProxy
from resilience.drill.isolation import pointed_at
from resilience.drill.report import Timeline
from resilience.drill.worker_process import WorkerProcess
from resilience.errors import SetupError
from resilience.jobs.client.jobs import Jobs
from resilience.jobs.outbox.table import JobTable


class Harness:
    """Within `async with`, this process's settings name the harness's servers.

    Workers reach PostgreSQL through `proxy`; `jobs` and `url` go straight to it.
    """

    def __init__(self, timeline: Timeline, *, workers: int = 1, setup: Path | None = None) -> None:
        self.timeline = timeline
        self._size = workers
        self._setup = setup

    @property
    def url(self) -> str:
        return self.stack.postgres.url

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self.timeline.add("step", "Starting a temporary PostgreSQL and Temporal")
            self.stack = await cleanup.enter_async_context(LocalStack())
            address = self.stack.temporal.address
            cleanup.enter_context(pointed_at(self.url, address))
            self.proxy = cleanup.enter_context(BreakpointProxy(self.url))
            await self._prepare_database()
            self.workers = [
                WorkerProcess(self.proxy.url, address, self.timeline.add_event)
                for _ in range(self._size)
            ]
            for worker in self.workers:
                cleanup.callback(worker.kill)
            await self.start_workers()
            self.jobs = await cleanup.enter_async_context(Jobs.connect())
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def start_workers(self) -> None:
        """Start those that are not running."""
        await asyncio.gather(*(worker.start() for worker in self.workers))

    async def _prepare_database(self) -> None:
        with closing(JobTable("default")) as table:
            await table.write("exists")  # or a fault would be spent on our own migration
        if not self._setup:
            return
        try:
            with psycopg.connect(self.url, autocommit=True) as connection:
                connection.execute(self._setup.read_text("utf-8-sig").encode())
        except OSError as error:
            raise SetupError(f"{self._setup}: can't be read: {error.strerror}") from None
        except (psycopg.Error, UnicodeDecodeError) as error:
            raise SetupError(f"{self._setup}: {error}") from None
