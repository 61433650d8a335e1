"""`SyncJobs`: `Jobs` for Django, Flask and scripts, run on an event loop in a thread of its own."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, Unpack, overload

from resilience._internal.sync_bridge import await_future, run_blocking
from resilience.jobs.client.iterators import CallerIterable, ReadAhead
from resilience.jobs.client.jobs import Delay, EnqueueOptions, JobHandle, Jobs
from resilience.jobs.client.listing import Moment
from resilience.jobs.client.map_handle import MapHandle, Outcome
from resilience.jobs.map.uploading import MapOptions, refuse_scalars
from resilience.jobs.options import RunOptions
from resilience.jobs.request import Submission, parents_retries
from resilience.jobs.scheduling.declaration import ScheduleKeys
from resilience.jobs.signatures import Async, LateInput, Named, NoInput, OneInput, Several, Untyped
from resilience.jobs.status import JobState, JobStatus, MapProgress
from resilience.jobs.target import NO_INPUT
from resilience.postgres.adapters.callers import caller_for


class SyncJobs:
    """`Jobs` for sync code: it has the same methods without `await`, except `temporal_client`.

    Make one with `SyncJobs.connect()`. Threads can share it, and it can be made before a server forks.
    """

    def __init__(self, task_queue: str | None = None) -> None:
        self._task_queue = task_queue
        self._pid: int | None = None
        self._mutex = threading.Lock()

    @classmethod
    def connect(cls, *, task_queue: str | None = None) -> Self:
        return cls(task_queue)

    def close(self) -> None:
        if self._pid == os.getpid():
            self._call(Jobs.close)
            self._pid = None
            self._loop.call_soon_threadsafe(self._stop.set)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def run(
        self, job: Untyped, input: Any = ..., **options: Unpack[RunOptions]
    ) -> SyncJobHandle[Any]: ...
    @overload
    def run[T](self, job: NoInput[Async[T]], **options: Unpack[RunOptions]) -> SyncJobHandle[T]: ...
    @overload
    def run[T](self, job: NoInput[T], **options: Unpack[RunOptions]) -> SyncJobHandle[T]: ...
    @overload
    def run[V, T](
        self, job: OneInput[V, Async[T]], input: V, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def run[V, T](
        self, job: OneInput[V, T], input: V, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def run[T](
        self, job: Several[Async[T]], input: Named, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def run[T](
        self, job: Several[T], input: Named, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def run[T](
        self, job: LateInput[Async[T]], input: Any, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def run[T](
        self, job: LateInput[T], input: Any, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[T]: ...
    def run(
        self, job: Any, input: Any = NO_INPUT, **options: Unpack[RunOptions]
    ) -> SyncJobHandle[Any]:
        return SyncJobHandle(self, self._call(lambda jobs: jobs.run(job, input, **options)))

    @overload
    def enqueue(
        self, job: Untyped, input: Any = ..., **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[Any]: ...
    @overload
    def enqueue[T](
        self, job: NoInput[Async[T]], **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[T](
        self, job: NoInput[T], **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[V, T](
        self, job: OneInput[V, Async[T]], input: V, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[V, T](
        self, job: OneInput[V, T], input: V, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[T](
        self, job: Several[Async[T]], input: Named, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[T](
        self, job: Several[T], input: Named, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[T](
        self, job: LateInput[Async[T]], input: Any, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    @overload
    def enqueue[T](
        self, job: LateInput[T], input: Any, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[T]: ...
    def enqueue(
        self, job: Any, input: Any = NO_INPUT, **options: Unpack[EnqueueOptions]
    ) -> SyncJobHandle[Any]:
        if (connection := options.pop("connection", None)) is None:
            return SyncJobHandle(self, self._call(lambda jobs: jobs.enqueue(job, input, **options)))
        if (caller := caller_for(connection)).is_async:
            raise TypeError("this connection is async, so it needs `await Jobs.enqueue`")
        backend = self._started()._backend

        async def prepare(jobs: Jobs) -> Submission:
            return await backend.with_headers(await jobs._submission(job, input, options))

        needs_loop = backend.may_intercept or parents_retries(options.get("id"))
        submission = self._call(prepare) if needs_loop else Submission.of(job, input, options)
        run_blocking(backend.insert(submission, caller))  # in the caller's thread
        return SyncJobHandle(
            self, JobHandle(self._jobs, submission.id, submission.target, enqueued=True)
        )

    @overload
    def map(
        self, job: Untyped, items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[Any]: ...
    @overload
    def map[V, T](
        self, job: OneInput[V, Async[T]], items: Iterable[V], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    @overload
    def map[V, T](
        self, job: OneInput[V, T], items: Iterable[V], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    @overload
    def map[T](
        self, job: Several[Async[T]], items: Iterable[Named], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    @overload
    def map[T](
        self, job: Several[T], items: Iterable[Named], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    @overload
    def map[T](
        self, job: LateInput[Async[T]], items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    @overload
    def map[T](
        self, job: LateInput[T], items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[T]: ...
    def map(
        self, job: Any, items: Iterable[Any], **options: Unpack[MapOptions]
    ) -> SyncMapHandle[Any]:
        """`items` is read in the caller's thread, where a Django query set expects to be."""
        refuse_scalars(items)
        source = CallerIterable(items)
        handle = self._call(lambda jobs: jobs.map(job, source, **options), source.serve)
        return SyncMapHandle(self, handle)

    @overload
    def map_handle(self, id: str, job: Untyped | None = None) -> SyncMapHandle[Any]: ...
    @overload
    def map_handle[T](self, id: str, job: Callable[..., Async[T]]) -> SyncMapHandle[T]: ...
    @overload
    def map_handle[T](self, id: str, job: Callable[..., T]) -> SyncMapHandle[T]: ...
    def map_handle(self, id: str, job: Any = None) -> SyncMapHandle[Any]:
        return SyncMapHandle(self, self._started().map_handle(id, job))

    def schedule(
        self, name: str, job: Any, input: Any = NO_INPUT, **keys: Unpack[ScheduleKeys]
    ) -> None:
        self._call(lambda jobs: jobs.schedule(name, job, input, **keys))

    def unschedule(self, name: str) -> bool:
        return self._call(lambda jobs: jobs.unschedule(name))

    def resume(self, id: str, bookmark: str, payload: Any = None, *, delay: Delay = None) -> None:
        self._call(lambda jobs: jobs.resume(id, bookmark, payload, delay=delay))

    def status(self, id: str, *, retry: bool = True) -> JobStatus:
        return self._call(lambda jobs: jobs.status(id, retry=retry))

    def cancel(self, id: str, *, force: bool = False) -> None:
        self._call(lambda jobs: jobs.cancel(id, force=force))

    def retry(self, id: str) -> SyncJobHandle[Any]:
        return SyncJobHandle(self, self._call(lambda jobs: jobs.retry(id)))

    def list(
        self,
        *,
        name: str | None = None,
        state: JobState | str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int | None = 100,
    ) -> Iterator[JobStatus]:
        jobs = self._started()
        return self._iterate(
            jobs.list(name=name, state=state, since=since, until=until, limit=limit)
        )

    @overload
    def handle(self, id: str, job: Untyped | None = None) -> SyncJobHandle[Any]: ...
    @overload
    def handle[T](self, id: str, job: Callable[..., Async[T]]) -> SyncJobHandle[T]: ...
    @overload
    def handle[T](self, id: str, job: Callable[..., T]) -> SyncJobHandle[T]: ...
    def handle(self, id: str, job: Any = None) -> SyncJobHandle[Any]:
        return SyncJobHandle(self, self._started().handle(id, job))

    def _before_blocking_on(self, id: str) -> None:
        self._started()._backend.before_blocking_on(id)

    def _iterate[T](self, items: AsyncIterator[T]) -> Iterator[T]:
        ahead = ReadAhead(items)
        try:
            while batch := self._call(lambda _: ahead.take()):
                yield from batch
        finally:
            if not self._loop.is_closed():
                self._loop.call_soon_threadsafe(ahead.stop)

    def _call[T](
        self,
        function: Callable[[Jobs], Awaitable[T]],
        meanwhile: Callable[[Future[T]], None] = lambda _: None,
    ) -> T:
        async def call() -> T:
            return await function(jobs)

        jobs = self._started()
        future = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            meanwhile(future)
            return run_blocking(await_future(future, is_async=False))  # which a timeout can stop
        finally:
            future.cancel()  # after Ctrl-C

    def _started(self) -> Jobs:
        with self._mutex:
            if self._pid != os.getpid():
                self._jobs = Jobs.connect(task_queue=self._task_queue)
                _ = self._jobs._backend  # or two threads might each make one
                self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
                threading.Thread(target=_serve, args=(self._loop, self._stop), daemon=True).start()
                self._pid = os.getpid()
            return self._jobs


def _serve(loop: asyncio.AbstractEventLoop, stop: asyncio.Event) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stop.wait())


class SyncJobHandle[T]:
    """`JobHandle` for sync code: it has the same methods, without `await`."""

    def __init__(self, jobs: SyncJobs, handle: JobHandle[T]) -> None:
        self.id = handle.id
        self._jobs = jobs
        self._handle = handle

    def result(self, timeout: Delay = None) -> T:
        self._jobs._before_blocking_on(self.id)
        return self._jobs._call(lambda _: self._handle.result(timeout))

    def status(self) -> JobStatus:
        return self._jobs.status(self.id)

    def resume(self, bookmark: str, payload: Any = None, *, delay: Delay = None) -> None:
        self._jobs.resume(self.id, bookmark, payload, delay=delay)

    def cancel(self, *, force: bool = False) -> None:
        self._jobs.cancel(self.id, force=force)

    def retry(self) -> SyncJobHandle[T]:
        return SyncJobHandle(self._jobs, self._jobs._call(lambda _: self._handle.retry()))


class SyncMapHandle[T]:
    """`MapHandle` for sync code: it has the same methods, without `await`."""

    def __init__(self, jobs: SyncJobs, handle: MapHandle[T]) -> None:
        self.id = handle.id
        self._jobs = jobs
        self._handle = handle

    def progress(self) -> MapProgress:
        return self._jobs._call(lambda _: self._handle.progress())

    def wait(self, timeout: Delay = None) -> MapProgress:
        self._jobs._before_blocking_on(self.id)
        return self._jobs._call(lambda _: self._handle.wait(timeout))

    def outcomes(self) -> Iterator[Outcome[T]]:
        return self._read(self._handle.outcomes())

    def results(self) -> Iterator[Outcome[T]]:
        return self._read(self._handle.results())

    def failures(self) -> Iterator[Outcome[T]]:
        return self._read(self._handle.failures())

    def _read(self, outcomes: AsyncIterator[Outcome[T]]) -> Iterator[Outcome[T]]:
        self._jobs._before_blocking_on(self.id)
        return self._jobs._iterate(outcomes)

    def cancel(self) -> None:
        self._jobs.cancel(self.id)

    def retry(self) -> SyncMapHandle[T]:
        return SyncMapHandle(self._jobs, self._jobs._call(lambda _: self._handle.retry()))
