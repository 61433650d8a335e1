"""A primary and a synchronous standby, each behind a proxy; Temporal; a provider; three workers."""

import asyncio
import os
import shutil
import subprocess
import sys
import time
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import Any, Self

import psycopg

from chaos.provider import Provider
from chaos.release import unpack_release
from resilience import configure
from resilience.devserver.postgres_server import PostgresServer
from resilience.devserver.process import Port
from resilience.drill import Timeline, WorkerProcess
from resilience.drill.isolation import redirected_environment
from resilience.testing import FaultProxy, LocalStack

HERE = Path(__file__).parent
RATE, CONCURRENCY = 8, 2
"""The provider's limits: calls a second, and calls at once for each tenant."""
RESILIENCE = [sys.executable, "-P", "-m", "resilience"]  # -P, or this folder hides the old release
NO_RECEIPTS = """
    CREATE OR REPLACE FUNCTION resilience.claim(wanted text, keep_seconds float8) RETURNS text
    LANGUAGE sql AS 'SELECT NULL::text'
"""


class Cluster:
    """It starts on release 0.1.0. Unprotected, it has no receipts, limits or idempotency keys."""

    def __init__(self, timeline: Timeline, *, is_protected: bool) -> None:
        self.timeline, self._is_protected = timeline, is_protected
        self.is_deployed = False

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            self.stack = await cleanup.enter_async_context(LocalStack())
            self.primary = self.stack.postgres
            folder = self.stack.folder / "second"
            folder.mkdir(mode=0o711)
            shutil.copy(self.stack.folder / "postgres.password", folder)
            self.standby = PostgresServer(folder, cleanup.enter_context(closing(Port())).number)
            cleanup.callback(self.standby.erase)
            self.sql((HERE / "schema.sql").read_text())
            await asyncio.to_thread(self._attach_standby)

            self.proxies = [
                cleanup.enter_context(FaultProxy(s.url)) for s in (self.primary, self.standby)
            ]
            self.url = _both(self.primary.url, self.primary.port, self.standby.port)
            proxied = _both(self.proxies[0].url, *(proxy.port for proxy in self.proxies))
            address = self.stack.temporal.address
            configure(postgres={"url": self.url}, temporal={"address": address})
            self.provider = cleanup.enter_context(Provider())
            old, self._new = self._environments(proxied, address)
            await asyncio.to_thread(_migrate, old)
            if not self._is_protected:
                self.sql(NO_RECEIPTS)
            self.workers = [
                WorkerProcess([*RESILIENCE, "worker"], old, self._hear) for _ in range(3)
            ]
            for worker in self.workers:
                cleanup.callback(worker.kill)
            await asyncio.gather(*(worker.start() for worker in self.workers))
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def _environments(self, url: str, address: str) -> tuple[dict[str, str], dict[str, str]]:
        both = redirected_environment(url, address) | {"RESILIENCE_SCHEDULES__ENABLED": "true"}
        release = unpack_release(self.stack.folder / "release")
        old = both | {
            "PYTHONPATH": os.pathsep.join([str(release), str(HERE.parent)]),
            "RESILIENCE_WORKER__MODULES": "chaos.application.released,chaos.application.approval",
        }
        new = both | {
            "PYTHONPATH": str(HERE.parent),
            "DJANGO_SETTINGS_MODULE": "chaos.application.django_settings",
            "CHAOS_PROVIDER": self.provider.url,
        }
        limits = {
            "RESILIENCE_RESOURCES__PAYMENTS__RATE": f"{RATE}/s",
            "RESILIENCE_RESOURCES__TENANT__CONCURRENCY": str(CONCURRENCY),
        }
        return old, new | (limits if self._is_protected else {"CHAOS_UNPROTECTED": "1"})

    async def deploy_next_worker(self) -> None:
        """One step of a rolling deploy, of which the first migrates the schema."""
        old = [worker for worker in self.workers if worker.environment is not self._new]
        if old == self.workers:
            await asyncio.to_thread(_migrate, self._new)
        old[0].environment = self._new
        await old[0].stop()
        await old[0].start()
        self.is_deployed = len(old) == 1

    def connect(self) -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.primary.url, autocommit=True)

    def sql(self, query: str) -> list[tuple[Any, ...]]:
        with self.connect() as connection:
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


def _migrate(environment: dict[str, str]) -> None:
    subprocess.run([*RESILIENCE, "migrate"], env=environment, check=True, stdout=subprocess.DEVNULL)


def _both(url: str, first: int, second: int) -> str:
    return url.replace(f":{first}/", f":{first},127.0.0.1:{second}/")
