"""A primary and a synchronous standby, each behind a proxy; Temporal; and three workers."""

import asyncio
import shutil
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, Self

import psycopg

from resilience import configure
from resilience.devserver.postgres_server import PostgresServer
from resilience.devserver.process import Port
from resilience.drill import Timeline, WorkerProcess
from resilience.postgres import schema
from resilience.testing import FaultProxy, LocalStack

HERE = Path(__file__).parent


class Cluster:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self.stack = await cleanup.enter_async_context(LocalStack())
            self.primary = self.stack.postgres
            folder = self.stack.folder / "second"
            folder.mkdir(mode=0o711)
            shutil.copy(self.stack.folder / "postgres.password", folder)
            self.standby = PostgresServer(folder, cleanup.enter_context(closing(Port())).number)
            cleanup.callback(self.standby.erase)
            self.sql(schema.script() + (HERE / "schema.sql").read_text())
            await asyncio.to_thread(self._attach_standby)

            self.proxies = [
                cleanup.enter_context(FaultProxy(s.url)) for s in (self.primary, self.standby)
            ]
            self.url = _both(self.primary.url, self.primary.port, self.standby.port)
            proxied = _both(self.proxies[0].url, *(proxy.port for proxy in self.proxies))
            address = self.stack.temporal.address
            configure(postgres={"url": self.url}, temporal={"address": address})
            self.workers = [WorkerProcess(proxied, address, self._hear) for _ in range(3)]
            for worker in self.workers:
                cleanup.callback(worker.kill)
            await asyncio.gather(*(worker.start() for worker in self.workers))
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def sql(self, query: str) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.primary.url, autocommit=True) as connection:
            cursor = connection.execute(query.encode())
            return cursor.fetchall() if cursor.description else []

    def fail_over(self) -> None:
        self.primary.crash()
        self.primary, self.standby = self.standby, self.primary
        self._require_standby("")
        self.sql("SELECT pg_promote()")
        self._attach_standby()

    def _attach_standby(self) -> None:
        self.standby.follow(self.primary)
        self._require_standby("*")
        while self.sql("SELECT sync_state FROM pg_stat_replication") != [("sync",)]:
            time.sleep(0.05)

    def _require_standby(self, names: str) -> None:
        self.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
        self.sql("SELECT pg_reload_conf()")

    def _hear(self, event: dict[str, Any]) -> None:
        if event.get("level") == "error":
            self.timeline.add_event(event)


def _both(url: str, first: int, second: int) -> str:
    return url.replace(f":{first}/", f":{first},127.0.0.1:{second}/")
