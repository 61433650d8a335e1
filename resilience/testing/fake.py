"""`fake_jobs`: start and run jobs in a test, with no server."""

import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, NoReturn

from resilience._internal.sync_bridge import run_blocking
from resilience.attempts.config import instant_retries
from resilience.attempts.identity import Identity
from resilience.errors import (
    JobCancelled,
    JobConflict,
    JobFailed,
    JobNotFound,
    JobStalled,
    SetupError,
)
from resilience.jobs import messages
from resilience.jobs.client.backend import RETRYABLE, successor_of
from resilience.jobs.client.listing import Filter
from resilience.jobs.client.service import Service
from resilience.jobs.history import Record, Start
from resilience.jobs.map.protocol import MAP, Item, Report
from resilience.jobs.map.uploading import NewMap
from resilience.jobs.messages import Resumption
from resilience.jobs.request import Submission
from resilience.jobs.scheduling.declaration import Declared
from resilience.jobs.status import Failure, JobState, JobStatus, MapProgress
from resilience.postgres.adapters import uses_django
from resilience.testing.local_runs import LocalRun, LocalRunner


@dataclass(frozen=True)
class StartedJob:
    """A job or a map item that was started under `fake_jobs`."""

    name: str
    """The job's name."""
    id: str
    """Its id."""
    input: Any
    """Its input, as the job will get it."""
    delay: float = 0
    """How many seconds it was to wait."""
    priority: int | None = None
    """Its priority, if it has one."""
    queue: str | None = None
    """Its task queue, if it has its own."""


class FakeJobs:
    """What `fake_jobs` gives its block."""

    def __init__(self, service: _FakeService) -> None:
        self._service = service
        self.started = service.started
        """A `StartedJob` for each job and map item, in order. One that was started twice under one id
        is here once.
        """
        self.schedules = service.schedules
        """What each schedule that `Jobs.schedule` has made would start, by the schedule's name."""

    def drain(self) -> Any:
        """Run the waiting jobs, and those that they start with no delay. In async code, await it.

        It returns the status of each. A failure raises nothing here.
        """
        if _has_running_loop():
            return self._service.drain(_on_this_loop)
        with asyncio.Runner() as loop:

            async def in_this_thread(run: LocalRun) -> None:
                (loop.run if run.is_async else run_blocking)(run.to_the_end())

            return run_blocking(self._service.drain(in_this_thread))


@contextmanager
def fake_jobs(*, db: Any = None, shared: Any = None) -> Iterator[FakeJobs]:
    """In this block, every `Jobs`, `SyncJobs` and router keeps its jobs in memory, with no server.

    A job that takes `db` gets the one given here, or else a transaction on `[postgres] url`.
    `shared` is for `context.shared`.
    """
    service, before = _FakeService(LocalRunner(db, shared)), Service.stand_in
    Service.stand_in = service
    try:
        yield FakeJobs(service)
    finally:
        Service.stand_in = before


async def _on_this_loop(run: LocalRun) -> None:
    def in_a_thread() -> None:
        try:
            run_blocking(run.to_the_end())
        finally:
            if uses_django():  # or the test's database could not be dropped
                sys.modules["django.db"].connections.close_all()

    await (run.to_the_end() if run.is_async else asyncio.to_thread(in_a_thread))


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


class _FakeService(Service):
    """Keeps each job as a `LocalRun`, and each map as the runs of its items."""

    def __init__(self, runner: LocalRunner) -> None:
        super().__init__()
        self.has_table = self.may_intercept = False
        self.started: list[StartedJob] = []
        self.schedules: dict[str, StartedJob] = {}
        self._runner = runner
        self._runs: dict[str, LocalRun] = {}
        self._maps: dict[str, tuple[NewMap, JobStatus, dict[int, LocalRun]]] = {}

    async def drain(self, run_one: Callable[[LocalRun], Awaitable[None]]) -> list[JobStatus]:
        ran, due = [], list(self._runs.values())
        with instant_retries():
            while due := [run for run in due if run.can_begin]:
                for run in due:
                    if run.can_begin:
                        await run_one(run)
                        ran.append(run.record.status)
                due = [run for run in self._runs.values() if not run.submission.options.delay]
        return ran

    async def temporal(self) -> NoReturn:
        raise SetupError("fake_jobs has no Temporal; for this call, use LocalStack")

    async def start(self, job: Submission, *, eagerly: bool = True) -> None:
        if job.id in self._maps:
            job.check_same_as(MAP, None)
        elif first := self._runs.get(job.id):
            job.check_same_as(first.submission.target.name, first.submission.input)
        else:
            self._add(job)

    def _add(self, job: Submission, step: str | None = None) -> LocalRun:
        run = self._runs[job.id] = self._runner.new_run(job, self.task_queue, step)
        self.started.append(_described(job))
        return run

    async def insert(self, job: Submission, connection: object) -> JobStatus:
        await self.start(job)
        return self._runs[job.id].record.status

    async def record(self, id: str) -> Record:
        if id in self._runs:
            return self._runs[id].record
        if id not in self._maps:
            raise JobNotFound(f"there is no job with the id {id}")
        states = {run.record.status.state for run in self._maps[id][2].values()}
        order = (JobState.RUNNING, JobState.QUEUED, JobState.CANCELLED, JobState.FAILED)
        state = next((state for state in order if state in states), JobState.SUCCEEDED)
        error = Failure("ItemsFailed", "some items failed") if state is JobState.FAILED else None
        return Record(replace(self._maps[id][1], state=state, error=error), self.task_queue)

    async def exists(self, id: str) -> bool:
        return id in self._runs or id in self._maps

    async def started_with(self, id: str, name: str) -> tuple[Start, dict[str, str]]:
        job = self._runs[id].submission
        return Start(name, job.input, replace(job.options, delay=0), job.headers), {}

    def before_blocking_on(self, id: str) -> None:
        """In the caller's thread, a job is inside a Django test's transaction."""
        for run in () if _has_running_loop() else run_blocking(self._runs_of(id)):
            if run.can_begin:
                with instant_retries():
                    (asyncio.run if run.is_async else run_blocking)(run.to_the_end())

    async def wait(self, id: str, name: str | None, *, enqueued: bool) -> str:
        for run in await self._runs_of(id):
            if run.can_begin:
                with instant_retries():
                    await _on_this_loop(run)
        while (record := await self.record(id)).status.state is JobState.RUNNING:
            await asyncio.sleep(0.01)
        if record.status.state is JobState.QUEUED:
            raise JobStalled(id, "UnknownJob", "fake_jobs runs only jobs that have been imported")
        if record.status.state is JobState.CANCELLED:
            raise JobCancelled(id, "Cancelled", "the job was cancelled")
        if error := record.status.error:
            raise JobFailed(id, error.type, error.message)
        return record.result or "null"

    async def resume(self, id: str, bookmark: str, offer: Resumption, *, is_repeat: bool) -> None:
        if (state := (await self.record(id)).status.state).is_final:
            raise JobConflict(f"the job {id} can't be resumed: it has already {state.lower()}")

    async def cancel(self, id: str, *, force: bool = False) -> None:
        for run in await self._runs_of(id):
            run.cancel()

    async def stop_shards(self, id: str) -> None:
        """`cancel` has stopped each item."""

    async def listed(self, wanted: Filter, limit: int | None) -> AsyncIterator[JobStatus]:
        ids = [*(id for id, run in self._runs.items() if not run.is_item), *self._maps]
        statuses = [(await self.record(id)).status for id in ids]
        newest_first = sorted(statuses, key=lambda status: status.created_at)[::-1]
        for status in [*filter(wanted.accepts, newest_first)][:limit]:
            yield await self.with_successor(status)

    async def page(
        self, wanted: Filter, limit: int, before: tuple[datetime, str] | None
    ) -> list[JobStatus]:
        found = {(each.created_at, each.id): each async for each in self.listed(wanted, None)}
        older = [at for at in sorted(found, reverse=True) if not before or at < before]
        return [found[at] for at in older[:limit]]

    async def start_map(
        self, new: NewMap, items: AsyncIterable[Item], parent: Identity | None
    ) -> tuple[str, bool]:
        inputs = {index: text async for index, text in items}
        values = [new.target.identity(text) for text in inputs.values()]
        id = parent.child_id(new.target.name, f"map {values}") if parent else new.id
        if not await self.exists(id):
            self._add_map(replace(new, id=id), inputs)
            return id, True
        first, _, runs = self._maps.get(id, (None, None, {}))
        theirs = [new.target.identity(run.submission.input) for run in runs.values()]
        if first is None or (first.target.name, theirs) != (new.target.name, values):
            raise JobConflict(f"the id {id} belongs to a map of another job or of other items")
        return id, False

    def _add_map(self, new: NewMap, inputs: dict[int, Any]) -> None:
        status = JobStatus(new.id, MAP, JobState.QUEUED, datetime.now(UTC))
        lineage = new.lineage or messages.read_lineage(None, new.id, status.created_at)
        text, runs = messages.text(messages.pack(lineage)), {}
        for index, json in inputs.items():
            item = Submission(new.target, f"{new.id}[{index}]", json, new.options, text)
            runs[index] = self._add(item, f"{new.target.name}[{index}]")
        self._maps[new.id] = replace(new, lineage=lineage), status, runs

    async def retry_map(self, id: str) -> str:
        first, _, runs = self._maps[id]
        assert first.lineage
        next_id, lineage = successor_of(id, first.lineage)
        left = {
            i: r.submission.input for i, r in runs.items() if r.record.status.state in RETRYABLE
        }
        if next_id not in self._maps:
            self._add_map(replace(first, id=next_id, lineage=lineage), left)
        return next_id

    async def map_reports(self, id: str) -> AsyncIterator[Report]:
        with suppress(JobFailed):
            await self.wait(id, None, enqueued=False)
        yield self._report_of(id)

    async def map_progress(self, id: str) -> MapProgress:
        report = self._report_of(id)
        return MapProgress(len(self._maps[id][2]), len(report.results), len(report.failures))

    def _report_of(self, id: str) -> Report:
        if id not in self._maps:
            raise JobNotFound(f"there is no map with the id {id}")
        records = {index: run.record for index, run in self._maps[id][2].items()}
        return Report(
            {index: each.result for index, each in records.items() if each.result},
            {index: each.status.error for index, each in records.items() if each.status.error},
        )

    async def _runs_of(self, id: str) -> list[LocalRun]:
        await self.record(id)
        return [self._runs[id]] if id in self._runs else list(self._maps[id][2].values())

    async def schedule(self, schedule: Declared) -> None:
        job = Submission(schedule.target, schedule.id, schedule.input, schedule.options)
        self.schedules[schedule.name] = _described(job)

    async def unschedule(self, name: str) -> bool:
        return self.schedules.pop(name, None) is not None


def _described(job: Submission) -> StartedJob:
    options, value = job.options, None
    if job.input is not None:
        try:
            value = job.target.input.decode(job.input)
        except ValueError:  # a map's item, which will fail by itself
            value = messages.plain(job.input)
    name = job.target.name
    return StartedJob(name, job.id, value, options.delay, options.priority, options.task_queue)
