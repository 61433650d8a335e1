"""The operations on those jobs that HTTP may see. To a caller, no other job exists."""

import asyncio
import hashlib
import time
import uuid
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from resilience._internal.durations import seconds
from resilience.errors import InvalidInput, JobConflict, JobNotFound, SetupError
from resilience.jobs.client.listing import Filter
from resilience.jobs.client.service import LazyService, Service
from resilience.jobs.definition import Job
from resilience.jobs.messages import Resumption
from resilience.jobs.options import checked_id
from resilience.jobs.request import Submission
from resilience.jobs.status import JobState, JobStatus
from resilience.jobs.target import Target

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


class PageQuery(BaseModel):
    """The query parameters of a list of jobs."""

    name: str | None = None
    state: Annotated[JobState, BeforeValidator(lambda text: str(text).upper())] | None = None
    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, description="The `next_cursor` of the page before.")


@dataclass(frozen=True)
class JobPage:
    """One page of jobs, and the cursor of the next."""

    jobs: list[JobStatus]
    next_cursor: str | None


def cursor_after(status: JobStatus) -> str:
    text = f"{(status.created_at - _EPOCH) // _TICK} {status.id}"
    return urlsafe_b64encode(text.encode()).decode().rstrip("=")


def position(cursor: str) -> tuple[datetime, str]:
    try:
        ticks, id = urlsafe_b64decode(f"{cursor}==").decode().split(" ", 1)
        return _EPOCH + int(ticks) * _TICK, checked_id(id)
    except ValueError, OverflowError:
        raise InvalidInput("cursor should be the next_cursor of an earlier page") from None


class Exposed:
    """The jobs and workflows that a router serves."""

    def __init__(self, things: Iterable[Any]) -> None:
        self.targets: dict[str, Target] = {}
        self.workflows: set[str] = set()
        self._service = LazyService()
        for thing in dict.fromkeys(things):
            job, target = Job.of(thing), Target.of(thing)
            if job and not job.http:
                raise SetupError(f"the job {job.path} needs @job(http=True) to be served over HTTP")
            if target.name in self.targets:
                raise SetupError(f"two jobs are both named {target.name}; rename one")
            self.targets[target.name] = target
            if not job:
                self.workflows.add(target.name)

    @property
    def _backend(self) -> Service:
        return self._service.get()

    @property
    def _queues(self) -> list[str]:
        queues = (target.options.task_queue for target in self.targets.values())
        return list({self._backend.task_queue, *filter(None, queues)})

    def close(self) -> None:
        self._service.close()

    async def start(
        self, target: Target, input: str | None, key: str | None, delay: str | None
    ) -> JobStatus:
        """`input` has been validated, unless there is none."""
        id = None if key is None else self._id_for(target.name, key)
        checked = target.checked(input) if input is None or target.lock else target.marked(input)
        job = Submission.of_json(target, checked, {"id": id, "delay": delay})
        return await self._backend.enqueue(job)

    async def status(self, id: str) -> JobStatus:
        try:
            record = await self._backend.record(checked_id(id))
        except InvalidInput:
            raise JobNotFound from None
        if record.status.name in self.targets and record.task_queue in self._queues:
            return await self._backend.with_successor(record.readable_status())
        # With a server down an unknown id gives a 503, so this one has to as well.
        await self._backend.record(uuid.uuid4().hex)
        raise JobNotFound

    async def page(self, query: PageQuery) -> JobPage:
        names = [name for name in self.targets if query.name in (None, name)]
        states = [query.state] if query.state else list(JobState)
        before = position(query.cursor) if query.cursor else None
        found = await self._backend.page(
            Filter(self._queues, names, states), query.limit + 1, before
        )
        jobs = found[: query.limit]
        return JobPage(jobs, cursor_after(jobs[-1]) if len(found) > len(jobs) else None)

    async def cancel(self, id: str) -> JobStatus:
        if (status := await self.status(id)).state.is_final:
            return status
        await self._backend.cancel(id)
        return await self.status(id)

    async def retry(self, id: str) -> JobStatus:
        await self.status(id)
        return await self._backend.retry(id)

    async def resume(
        self, id: str, bookmark: str, payload: str | None, delay: str | None
    ) -> JobStatus:
        try:
            wait = seconds(delay or 0)
        except ValueError as error:
            raise InvalidInput(f"delay {error}") from None
        if (status := await self.status(id)).name not in self.workflows:
            raise JobConflict(f"the job {id} can't be resumed: only a workflow has bookmarks")
        while status.state is JobState.CREATED:  # Temporal can't take a signal for it yet
            await asyncio.sleep(0.1)
            status = await self.status(id)
        offer = Resumption(payload or "null", time.time() + wait, wait > 0)
        await self._backend.resume(id, bookmark, offer, is_repeat=False)
        return status

    def _id_for(self, name: str, key: str) -> str:
        scoped = "\n".join((self._backend.task_queue, name, checked_id(key, "Idempotency-Key")))
        return f"{name[:100]}-{hashlib.sha256(scoped.encode()).hexdigest()[:32]}"
