"""`Jobs`: run, resume and look after jobs."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, Self, Unpack, overload

from temporalio.client import Client

from resilience import settings
from resilience._internal.codec import PLAIN
from resilience._internal.codec.records import special_types
from resilience._internal.durations import DurationLike, seconds
from resilience.attempts import identity
from resilience.jobs import messages
from resilience.jobs.client.backend import RETRYABLE, check_retryable
from resilience.jobs.client.listing import Filter, Moment, moment_of
from resilience.jobs.client.map_handle import MapHandle
from resilience.jobs.client.service import LazyService, Service
from resilience.jobs.definition import defined
from resilience.jobs.map.protocol import MAP
from resilience.jobs.map.uploading import MapOptions, NewMap, numbered
from resilience.jobs.options import RunOptions, checked_id
from resilience.jobs.request import Submission, parents_retries
from resilience.jobs.scheduling.declaration import ScheduleKeys, made_at_run_time
from resilience.jobs.signatures import Async, LateInput, Named, NoInput, OneInput, Several, Untyped
from resilience.jobs.starter import with_retries
from resilience.jobs.status import JobState, JobStatus
from resilience.jobs.target import NO_INPUT, Target
from resilience.postgres.adapters.callers import caller_for
from resilience.temporal.connection import client_plugins

Delay = DurationLike | None
type Items[V] = Iterable[V] | AsyncIterable[V]


class EnqueueOptions(RunOptions, total=False):
    """What `enqueue` takes."""

    connection: Any


class JobHandle[T]:
    """A job that has been started, as `run` and `enqueue` return it."""

    def __init__(
        self, jobs: Jobs, id: str, target: Target | None, *, enqueued: bool = False
    ) -> None:
        self.id = id
        """The job's id."""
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
                json = await self._jobs._backend.wait(
                    self.id, target.name if target else None, enqueued=self._enqueued
                )
        finally:
            if timer:
                timer.cancel()
        result: T = messages.read_result(target.result if target else PLAIN, json, self.id)
        return result

    async def status(self) -> JobStatus:
        """Return the job's state, and all else that is known about it."""
        return await self._jobs.status(self.id)

    async def resume(self, bookmark: str, payload: Any = None, *, delay: Delay = None) -> None:
        """Give one of the workflow's bookmarks its payload."""
        await self._jobs.resume(self.id, bookmark, payload, delay=delay)

    async def cancel(self, *, force: bool = False) -> None:
        """Ask the job to stop, as `Jobs.cancel` does."""
        await self._jobs.cancel(self.id, force=force)

    async def retry(self) -> JobHandle[T]:
        """Start the job again where it stopped, as `Jobs.retry` does, and return the new job."""
        return JobHandle(self._jobs, (await self._jobs.retry(self.id)).id, self._target)

    def __repr__(self) -> str:
        return f"JobHandle({self.id!r})"


class Jobs:
    """The client for jobs, which `Jobs.connect()` makes. Its calls are retried under the policy."""

    def __init__(self, client: Client | None = None, task_queue: str | None = None) -> None:
        settings.current().check(["postgres", "temporal"])
        if client is None:
            client_plugins()  # so that a wrong name stops the program here
        self._task_queue, self._service = task_queue, LazyService(client, task_queue)

    @classmethod
    def connect(cls, client: Client | None = None, *, task_queue: str | None = None) -> Self:
        """Make a client. It takes its servers from the settings when it is first used, so it can be
        made at import time.

        `client` is a Temporal client of your own to use. If it is a worker's, jobs start sooner.
        """
        return cls(client, task_queue)

    @property
    def task_queue(self) -> str:
        """The task queue of jobs that name none."""
        return self._task_queue or self._backend.task_queue

    @property
    def _backend(self) -> Service:
        return self._service.get()

    async def temporal_client(self) -> Client:
        """Return the Temporal client that the calls go through, for what only its own API does."""
        return await self._backend.temporal()

    async def close(self) -> None:
        """Close the connections to PostgreSQL. If it is used again, it reads the settings again."""
        self._service.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @overload
    async def run(
        self, job: Untyped, input: Any = ..., **options: Unpack[RunOptions]
    ) -> JobHandle[Any]: ...
    @overload
    async def run[T](
        self, job: NoInput[Async[T]], **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[T](self, job: NoInput[T], **options: Unpack[RunOptions]) -> JobHandle[T]: ...
    @overload
    async def run[V, T](
        self, job: OneInput[V, Async[T]], input: V, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[V, T](
        self, job: OneInput[V, T], input: V, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[T](
        self, job: Several[Async[T]], input: Named, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[T](
        self, job: Several[T], input: Named, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[T](
        self, job: LateInput[Async[T]], input: Any, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def run[T](
        self, job: LateInput[T], input: Any, **options: Unpack[RunOptions]
    ) -> JobHandle[T]: ...
    async def run(
        self, job: Any, input: Any = NO_INPUT, **options: Unpack[RunOptions]
    ) -> JobHandle[Any]:
        """Start a job, a unit or a workflow: now, after a durable `delay`, or `at` a moment.

        Leave `input` out if the job takes none, or to get its default.
        An id starts one job. With the same input you get that job again; with another, `JobConflict`.
        With no id, inside a job or a `@resilient` activity, it gets the same one in each attempt.
        `priority`, from 1 (urgent) to 5, replaces the job's own.
        """
        submission = await self._submission(job, input, options)
        definition, backend = submission.target.job, self._backend
        # Temporal does not know the ids of batched jobs, so only the table can keep them unique.
        in_table = bool(definition and definition.batch and backend.has_table)
        start = backend.enqueue if in_table else backend.start
        await with_retries("run", partial(start, submission))
        return JobHandle(self, submission.id, submission.target, enqueued=in_table)

    @overload
    async def enqueue(
        self, job: Untyped, input: Any = ..., **options: Unpack[EnqueueOptions]
    ) -> JobHandle[Any]: ...
    @overload
    async def enqueue[T](
        self, job: NoInput[Async[T]], **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[T](
        self, job: NoInput[T], **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[V, T](
        self, job: OneInput[V, Async[T]], input: V, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[V, T](
        self, job: OneInput[V, T], input: V, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[T](
        self, job: Several[Async[T]], input: Named, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[T](
        self, job: Several[T], input: Named, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[T](
        self, job: LateInput[Async[T]], input: Any, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    @overload
    async def enqueue[T](
        self, job: LateInput[T], input: Any, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[T]: ...
    async def enqueue(
        self, job: Any, input: Any = NO_INPUT, **options: Unpack[EnqueueOptions]
    ) -> JobHandle[Any]:
        """Store a job, which runs if and only if `connection`'s transaction commits.

        `connection` is psycopg's, asyncpg's or Django's, or SQLAlchemy's session or connection.
        It needs no Temporal: a worker starts it. With no connection it is committed at once.
        The other options are those of `run`.
        """
        connection = options.pop("connection", None)
        submission = await self._submission(job, input, options)
        if connection is None:
            await with_retries("enqueue", lambda: self._backend.enqueue(submission))
        else:
            await self._backend.enqueue(submission, caller_for(connection))
        return JobHandle(self, submission.id, submission.target, enqueued=True)

    @overload
    async def map(
        self, job: Untyped, items: Items[Any], **options: Unpack[MapOptions]
    ) -> MapHandle[Any]: ...
    @overload
    async def map[V, T](
        self, job: OneInput[V, Async[T]], items: Items[V], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    @overload
    async def map[V, T](
        self, job: OneInput[V, T], items: Items[V], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    @overload
    async def map[T](
        self, job: Several[Async[T]], items: Items[Named], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    @overload
    async def map[T](
        self, job: Several[T], items: Items[Named], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    @overload
    async def map[T](
        self, job: LateInput[Async[T]], items: Items[Any], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    @overload
    async def map[T](
        self, job: LateInput[T], items: Items[Any], **options: Unpack[MapOptions]
    ) -> MapHandle[T]: ...
    async def map(
        self, job: Any, items: Items[Any], **options: Unpack[MapOptions]
    ) -> MapHandle[Any]:
        """Run a job for each of many small items, each with its own retries and outcome.

        It returns once every item is stored in Temporal; if `items` raises, none runs.
        `parallelism` is how many shards of up to 1,000 items run at once, over all workers.
        """
        new, backend = NewMap.of(Target.of(job), options), self._backend
        parent = identity.running.get() if options.get("id") is None else None
        id, is_new = await backend.start_map(new, numbered(new.target, items), parent)
        for _ in range(parent.retries if parent and not is_new else 0):
            if (await self.status(id)).state in RETRYABLE:
                id = await backend.retry_map(id)
        return MapHandle(self, id, new.target)

    async def _submission(self, job: Any, input: Any, options: RunOptions) -> Submission:
        submission = Submission.of(job, input, options)
        if retries := parents_retries(options.get("id")):
            return await with_retries(
                "run", partial(self._backend.past_failures, submission, retries)
            )
        return submission

    async def schedule(
        self, name: str, job: Any, input: Any = NO_INPUT, **keys: Unpack[ScheduleKeys]
    ) -> None:
        """Make a schedule, or change the one of this name: `schedule("ada", report, 7, at="8:00")`.

        Its options are the keys of `[schedules.NAME]`. It lasts until `unschedule`.
        """
        made = made_at_run_time(name, self.task_queue, job, input, keys)
        await with_retries("run", partial(self._backend.schedule, made))

    async def unschedule(self, name: str) -> bool:
        """Delete a schedule that `schedule` made, and return whether there was one."""
        name = checked_id(name, "a schedule's name")
        return await with_retries("cancel", partial(self._backend.unschedule, name))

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
        """Return a job's status. Raises `SetupError` if it has ended, and this client can't decode how.

        A caller that polls can pass `retry=False`, so that an outage does not fill its log.
        """
        read = partial(self._backend.record, id)
        record = await (with_retries("status", read) if retry else read())
        return await self._backend.with_successor(record.readable_status())

    async def cancel(self, id: str, *, force: bool = False) -> None:
        """Ask a job to stop. One that has ended, or ends first, is left as it is.

        `force` ends its workflow at once, with no worker and no cleanup.
        """
        backend = self._backend
        await with_retries("cancel", lambda: backend.cancel(id, force=force))
        if force and (await with_retries("status", partial(backend.record, id))).status.name == MAP:
            await with_retries("cancel", partial(backend.stop_shards, id))

    async def retry(self, id: str) -> JobHandle[Any]:
        """Start a linked job where a failed or cancelled one stopped. Committed work is not redone."""
        if (status := await self.status(id)).name == MAP:
            check_retryable(status)
            return self.handle(await self._backend.retry_map(id))
        successor = await with_retries("retry", lambda: self._backend.retry(id))
        return self.handle(successor.id)

    def list(
        self,
        *,
        name: str | None = None,
        state: JobState | str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int | None = 100,
    ) -> AsyncIterator[JobStatus]:
        """Iterate over the jobs of this task queue and of the imported jobs' queues, newest first.

        Their statuses have errors, but no results.
        `since` and `until` bound when they were created: each is a time, or a duration ago.
        """
        queues = {self.task_queue, *(job.queue for job in defined.values() if job.queue)}
        wanted = Filter(
            sorted(queues),
            [name] if name else None,
            [JobState(state.upper())] if state else tuple(JobState),
            moment_of(since, "since"),
            moment_of(until, "until"),
        )
        return self._backend.listed(wanted, limit)

    @overload
    def handle(self, id: str, job: Untyped | None = None) -> JobHandle[Any]: ...
    @overload
    def handle[T](self, id: str, job: Callable[..., Async[T]]) -> JobHandle[T]: ...
    @overload
    def handle[T](self, id: str, job: Callable[..., T]) -> JobHandle[T]: ...
    def handle(self, id: str, job: Any = None) -> JobHandle[Any]:
        """Return the handle of a job that was started earlier. With `job`, its result is typed."""
        return JobHandle(self, checked_id(id), None if job is None else Target.of(job))

    @overload
    def map_handle(self, id: str, job: Untyped | None = None) -> MapHandle[Any]: ...
    @overload
    def map_handle[T](self, id: str, job: Callable[..., Async[T]]) -> MapHandle[T]: ...
    @overload
    def map_handle[T](self, id: str, job: Callable[..., T]) -> MapHandle[T]: ...
    def map_handle(self, id: str, job: Any = None) -> MapHandle[Any]:
        """Return the handle of a map that was started earlier. With `job`, its results are typed."""
        return MapHandle(self, checked_id(id), None if job is None else Target.of(job))
