"""All that `Jobs` asks of the servers. `fake_jobs` puts a subclass in its place."""

from collections.abc import AsyncIterable, AsyncIterator
from datetime import datetime
from functools import cached_property
from typing import ClassVar

from temporalio.client import Client
from temporalio.common import RawValue

from resilience.attempts.identity import Identity
from resilience.errors import JobNotFound
from resilience.jobs import history, messages
from resilience.jobs.client.backend import Backend, successor_of
from resilience.jobs.client.listing import Filter, listed, page
from resilience.jobs.client.results import Outcomes
from resilience.jobs.map import shards, uploading
from resilience.jobs.map.protocol import Item, Manifest, Report
from resilience.jobs.map.uploading import NewMap
from resilience.jobs.scheduling import sync
from resilience.jobs.scheduling.declaration import Declared
from resilience.jobs.starter import Starter, refuse_in_django_test, with_retries
from resilience.jobs.status import JobStatus, MapProgress
from resilience.jobs.target import Target
from resilience.temporal.starting import with_headers


class Service(Backend):
    """Adds waiting, listing, maps and schedules to the operations on one job."""

    stand_in: ClassVar[Service | None] = None
    """What every client in this process uses instead of its own, during a test."""

    @cached_property
    def _outcomes(self) -> Outcomes:
        return Outcomes(self)

    async def wait(self, id: str, name: str | None, *, enqueued: bool) -> str:
        """The result as JSON, or `JobFailed`."""
        return await self._outcomes.wait(id, name, enqueued=enqueued)

    def before_blocking_on(self, id: str) -> None:
        """A sync client calls this in its caller's thread, before it waits for a job or a map."""

    def listed(self, wanted: Filter, limit: int | None) -> AsyncIterator[JobStatus]:
        return listed(self, wanted, limit)

    async def page(
        self, wanted: Filter, limit: int, before: tuple[datetime, str] | None
    ) -> list[JobStatus]:
        """The newest enqueued jobs that come after the creation time and id `before`."""
        return await page(self, wanted, limit, before)

    async def start_map(
        self, new: NewMap, items: AsyncIterable[Item], parent: Identity | None
    ) -> tuple[str, bool]:
        return await uploading.start_map(self, new, items, parent)

    async def map_reports(self, id: str) -> AsyncIterator[Report]:
        async for report in shards.reports(await self.temporal(), await self._manifest(id)):
            yield report

    async def map_progress(self, id: str) -> MapProgress:
        async def read() -> RawValue | None:
            described = await (await self.temporal()).get_workflow_handle(id).describe()
            return await described.memo_value(messages.PROGRESS_MEMO, None, type_hint=RawValue)

        if packed := await with_retries("status", read):
            return history.read_progress(packed)
        return MapProgress((await self._manifest(id)).total)

    async def retry_map(self, id: str) -> str:
        manifest, client = await self._manifest(id), await self.temporal()
        next_id, lineage = successor_of(id, manifest.lineage)
        first, progress = await history.started_with(client, id), await self.map_progress(id)
        items = shards.unfinished(client, manifest, progress.total - progress.succeeded)
        new = NewMap(Target.of(manifest.job), next_id, manifest.parallelism, first.options, lineage)
        await uploading.start_map(Starter(with_headers(client, first.headers)), new, items)
        return next_id

    async def stop_shards(self, id: str) -> None:
        """A map that has been terminated can't do so itself."""
        manifest, client = await self._manifest(id), await self.temporal()
        await shards.stop(client, manifest.prefix, range(manifest.shards), gently=False)

    async def schedule(self, schedule: Declared) -> None:
        refuse_in_django_test()
        await sync.sync(await self.temporal(), [schedule])

    async def unschedule(self, name: str) -> bool:
        refuse_in_django_test()
        return await sync.delete_made(await self.temporal(), self.task_queue, name)

    async def _manifest(self, id: str) -> Manifest:
        if manifest := await with_retries("status", lambda: uploading.manifest_of(self, id)):
            return manifest
        raise JobNotFound(f"there is no map with the id {id}")


class LazyService:
    """Makes a `Service` from the settings at its first use, unless a test has put in its own."""

    def __init__(self, client: Client | None = None, task_queue: str | None = None) -> None:
        self._client, self._task_queue = client, task_queue
        self._service: Service | None = None

    def get(self) -> Service:
        if Service.stand_in:
            return Service.stand_in
        self._service = self._service or Service(self._client, self._task_queue)
        return self._service

    def close(self) -> None:
        """The next use makes another."""
        service, self._service = self._service, None
        if service:
            service.close()
