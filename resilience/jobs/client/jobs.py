"""`Jobs`: run, resume and look after jobs."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

from temporalio.client import Client

from resilience._internal.codec import PLAIN
from resilience._internal.codec.records import special_types
from resilience._internal.durations import DurationLike, seconds
from resilience.attempts import identity
from resilience.jobs import messages
from resilience.jobs.client.backend import RETRYABLE, Backend, check_retryable
from resilience.jobs.client.listing import listed
from resilience.jobs.client.map_handle import MapHandle, retry_map
from resilience.jobs.client.results import Outcomes
from resilience.jobs.map.protocol import MAP
from resilience.jobs.map.uploading import SHARD_SUFFIX, numbered, start_map
from resilience.jobs.request import (
    NO_INPUT,
    Submission,
    Target,
    checked_id,
    new_id,
    parents_retries,
    startable_id,
)
from resilience.jobs.starter import with_retries
from resilience.jobs.status import JobState, JobStatus
from resilience.postgres.adapters.callers import caller_for

T = TypeVar("T")

Returning = Callable[..., Coroutine[Any, Any, T]]
Delay = DurationLike | None

PARALLELISM = 16


class Jobs:
    """The client for jobs. Every call is safe to repeat, and is retried under the policy."""

    def __init__(self, backend: Backend) -> None:
        self.task_queue = backend.task_queue
        self._backend = backend
        self._outcomes = Outcomes(backend)

    @classmethod
    def connect(cls, client: Client | None = None, *, task_queue: str | None = None) -> Self:
        """Connections open when first needed. With a worker's own `client`, jobs start eagerly."""
        return cls(Backend(client, task_queue))

    async def temporal_client(self) -> Client:
        """The client that the calls go through, for what only Temporal's own API does."""
        return await self._backend.temporal()

    async def close(self) -> None:
        """Close the connections to the jobs table."""
        self._backend.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @overload
    async def run(
        self,
        job: str | type | Target,
        input: Any = ...,
        *,
        id: str | None = None,
        delay: Delay = None,
    ) -> "JobHandle[Any]": ...
    @overload
    async def run(
        self, job: Returning[T], input: Any = ..., *, id: str | None = None, delay: Delay = None
    ) -> "JobHandle[T]": ...
    @overload
    async def run(
        self, job: Callable[..., T], input: Any = ..., *, id: str | None = None, delay: Delay = None
    ) -> "JobHandle[T]": ...
    async def run(
        self, job: Any, input: Any = NO_INPUT, *, id: str | None = None, delay: Delay = None
    ) -> "JobHandle[Any]":
        """Start a job, a unit or a workflow, now or after a durable `delay`.

        An id starts one job. With the same input you get that job again; with another, `JobConflict`.
        With no id, inside a job or a `@resilient` activity, it gets the same one in each attempt.
        """
        submission = await self._submission(job, input, id, delay)
        await with_retries("run", lambda: self._backend.start(submission))
        return JobHandle(self, submission.id, submission.target)

    async def map(
        self,
        job: Any,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        id: str | None = None,
        parallelism: int = PARALLELISM,
    ) -> MapHandle[Any]:
        """Run a job for each of many small items, each with its own retries and outcome.

        It returns once every item is stored in Temporal; if `items` raises, none runs.
        `parallelism` is how many shards of up to 1,000 items run at once, over all workers.
        """
        target = Target.of(job)
        parent, retries = identity.running.get() if id is None else None, parents_retries(id)
        id = new_id(target.name) if id is None else startable_id(id, reserve=SHARD_SUFFIX)
        id, is_new = await start_map(
            self._backend, target, id, numbered(target, items), parallelism, parent=parent
        )
        for _ in range(0 if is_new else retries):
            if (await self.status(id)).state in RETRYABLE:
                id = await retry_map(self._backend, id)
        return MapHandle(self, id, target)

    async def _submission(self, job: Any, input: Any, id: str | None, delay: Delay) -> Submission:
        submission = Submission.of(job, input, id, delay)
        if retries := parents_retries(id):
            return await with_retries(
                "run", partial(self._backend.past_failures, submission, retries)
            )
        return submission

    def map_handle(self, id: str, job: Any = None) -> MapHandle[Any]:
        """For a map that was started earlier. With `job`, its results are typed."""
        return MapHandle(self, checked_id(id), None if job is None else Target.of(job))

    async def enqueue(
        self,
        job: Any,
        input: Any = NO_INPUT,
        *,
        connection: Any = None,
        id: str | None = None,
        delay: Delay = None,
    ) -> "JobHandle[Any]":
        """Store a job, which runs if and only if `connection`'s transaction commits.

        `connection` is psycopg's, asyncpg's or Django's, or SQLAlchemy's session or connection.
        It needs no Temporal: a worker starts it. With no connection it is committed at once.
        """
        submission = await self._submission(job, input, id, delay)
        if connection is None:
            await with_retries("enqueue", lambda: self._backend.enqueue(submission))
        else:
            await self._backend.enqueue(submission, caller_for(connection))
        return JobHandle(self, submission.id, submission.target, enqueued=True)

    async def resume(
        self, id: str, bookmark: str, payload: Any = None, *, delay: Delay = None
    ) -> None:
        """Give a workflow's bookmark its payload, now or after a durable `delay`."""
        json = messages.encode(PLAIN.encode, payload, "the payload", messages.MAX_PAYLOAD)
        wait = seconds(delay or 0)
        classes = tuple(special_types(payload))
        offer = messages.Resumption(json, time.time() + wait, wait > 0, classes)
        tries = itertools.count()
        await with_retries(
            "resume", lambda: self._backend.resume(id, bookmark, offer, is_repeat=next(tries) > 0)
        )

    async def status(self, id: str, *, retry: bool = True) -> JobStatus:
        """Where a job is. Raises `SetupError` if it has ended, and this client can't decode how.

        A caller that polls can pass `retry=False`, so that an outage does not fill its log.
        """
        read = partial(self._backend.record, id)
        return (await (with_retries("status", read) if retry else read())).readable_status()

    async def cancel(self, id: str) -> None:
        """Ask a job to stop. One that has ended, or ends first, is left as it is."""
        await with_retries("cancel", lambda: self._backend.cancel(id))

    async def retry(self, id: str) -> "JobHandle[Any]":
        """Start a linked job where a failed or cancelled one stopped. Committed work is not redone."""
        if (status := await self.status(id)).name == MAP:
            check_retryable(status)
            return self.handle(await retry_map(self._backend, id))
        successor = await with_retries("retry", lambda: self._backend.retry(id))
        return self.handle(successor.id)

    def list(
        self,
        *,
        name: str | None = None,
        state: JobState | str | None = None,
        limit: int | None = 100,
    ) -> AsyncIterator[JobStatus]:
        """This task queue's jobs, newest first, with errors but no results or details."""
        return listed(self._backend, name, JobState(state.upper()) if state else None, limit)

    def handle(self, id: str, job: Any = None) -> "JobHandle[Any]":
        """For a job that was started earlier. With `job`, its result is typed."""
        return JobHandle(self, checked_id(id), None if job is None else Target.of(job))


class JobHandle(Generic[T]):
    """A job that has been started. Its methods are those of `Jobs`, for this job's id."""

    def __init__(
        self, jobs: Jobs, id: str, target: Target | None, *, enqueued: bool = False
    ) -> None:
        self.id = id
        self._enqueued = enqueued
        self._jobs = jobs
        self._target = target

    async def result(self, timeout: Delay = None) -> T:
        """Wait for the job, and return its result or raise `JobFailed`. A timeout leaves it running."""
        target = self._target
        make_room = identity.on_waiting_for_a_job.get()
        timer = asyncio.get_running_loop().call_later(1, make_room) if make_room else None
        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout)):
                json = await self._jobs._outcomes.wait(
                    self.id, target.name if target else None, enqueued=self._enqueued
                )
        finally:
            if timer:
                timer.cancel()
        result: T = messages.read_result(target.result if target else PLAIN, json, self.id)
        return result

    async def status(self) -> JobStatus:
        return await self._jobs.status(self.id)

    async def resume(self, bookmark: str, payload: Any = None, *, delay: Delay = None) -> None:
        await self._jobs.resume(self.id, bookmark, payload, delay=delay)

    async def cancel(self) -> None:
        await self._jobs.cancel(self.id)

    async def retry(self) -> "JobHandle[T]":
        return JobHandle(self._jobs, (await self._jobs.retry(self.id)).id, self._target)

    def __repr__(self) -> str:
        return f"JobHandle({self.id!r})"
