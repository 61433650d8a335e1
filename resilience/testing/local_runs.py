"""The host of a job under `fake_jobs`: the caller's own thread or event loop."""

import asyncio
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from math import inf
from typing import Any
from uuid import uuid4

from resilience._internal.codec import codec_for
from resilience._internal.sync_bridge import maybe_await
from resilience.attempts import pipeline
from resilience.attempts.attempt import Attempt, Deferred, Failed, Outcome, Retry, Succeeded
from resilience.errors import RetryLater
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job, defined
from resilience.jobs.history import Record
from resilience.jobs.messages import Lineage
from resilience.jobs.request import Submission
from resilience.jobs.runtime.inputs import Origin, read_input, with_generated_defaults
from resilience.jobs.status import Failure, JobState, JobStatus
from resilience.postgres.store import Once, Store
from resilience.retry.decorator import in_django_transaction
from resilience.temporal.activity_host import durable_stages

MAX_WAITS = 1000
"""After this many, `RetryLater` spends retries, so that a test ends."""


class LocalRunner:
    """What the runs of one `fake_jobs` block share."""

    def __init__(self, db: Any, shared: Any) -> None:
        self.db, self.shared = db, shared
        self.namespace = f"fake-{uuid4().hex}"
        """So that no test finds the receipts of another."""
        self._known: dict[str, Job] = {}

    def new_run(self, job: Submission, default_queue: str, step: str | None) -> LocalRun:
        name = job.target.name
        imported = (each for each in defined.values() if each.name == name)
        if definition := job.target.job or self._known.get(name) or next(imported, None):
            self._known[name] = definition
        status = JobStatus(job.id, name, JobState.QUEUED, datetime.now(UTC))
        record = Record(status, job.options.task_queue or default_queue, lineage=job.lineage)
        return LocalRun(self, job, definition, record, step)


class LocalRun:
    """One job or map item. It has retries and a transaction, but no timeout, lock or limit."""

    def __init__(
        self,
        runner: LocalRunner,
        submission: Submission,
        job: Job | None,
        record: Record,
        step: str | None,
    ) -> None:
        self.submission, self.record = submission, record
        self.is_async, self.is_item = bool(job and job.is_async), step is not None
        self._runner, self._job, self._step = runner, job, step or record.status.name
        self._context = JobContext(submission.id, record.status.name, shared=runner.shared)
        self._waits = 0

    @property
    def can_begin(self) -> bool:
        return self._job is not None and self.record.status.state is JobState.QUEUED

    def cancel(self) -> None:
        self._context.cancellation.set()
        if self.record.status.state is JobState.QUEUED:
            self._update(state=JobState.CANCELLED, finished_at=datetime.now(UTC))

    async def to_the_end(self) -> None:
        """For a sync job, it never suspends."""
        assert self._job
        job, context, lineage = self._job, self._context, self.record.inherited()
        context.resume_from(lineage.checkpoints.get(self._step), job.has_transaction)
        self._update(state=JobState.RUNNING, step=job.name)
        skipped, state = 0.0, JobState.CANCELLED
        try:
            while isinstance(
                outcome := await self._attempt(job, lineage, skipped), Retry | Deferred
            ):
                context.attempt += isinstance(outcome, Retry)
                skipped += outcome.delay
            if isinstance(outcome, Succeeded):
                self.record, state = replace(self.record, result=outcome.value), JobState.SUCCEEDED
                self._update(result=messages.plain(outcome.value))
            elif isinstance(outcome, Failed) and outcome.description:
                shown, state = outcome.description.redacted, JobState.FAILED
                self._update(error=Failure(shown.type, shown.message))
        except asyncio.CancelledError:
            if not context.cancelled:
                raise
        finally:
            self._update(state=state, attempt=context.attempt, finished_at=datetime.now(UTC))
            self._update(progress=context.last_progress)
        if context.checkpoint_json:
            lineage = replace(lineage, checkpoints={self._step: context.checkpoint_json})
            self.record = replace(self.record, lineage=codec_for(Lineage).encode(lineage))

    async def _attempt(self, job: Job, lineage: Lineage, elapsed: float) -> Outcome:
        context, json = self._context, self.submission.input
        origin = Origin(self._runner.namespace, lineage, self._step, job, json)
        attempt = Attempt(job.name, job.config.policy(), context.attempt, elapsed)
        attempt.is_async, attempt.workflow_id = job.is_async, context.id
        attempt.identity, attempt.arguments = origin.identity(), (seen := list[object]())

        async def body() -> Outcome:
            if self._step not in lineage.inputs:
                lineage.inputs[self._step] = with_generated_defaults(job, json) or ""
            seen.append(value := read_input(job, lineage.inputs[self._step] or json))
            attempt.named_arguments = partial(job.arguments_for, value)
            try:
                return Succeeded(await self._commit(job, origin, value))
            except RetryLater as later:
                self._waits += 1
                if self._waits > MAX_WAITS or elapsed + later.after > (
                    attempt.policy.max_elapsed or inf
                ):
                    raise
                return Deferred("RetryLater", str(later), later.after)

        return await pipeline.run(attempt, durable_stages(attempt), body)

    async def _commit(self, job: Job, origin: Origin, value: object) -> str:
        async def call(db: object, _: object = None) -> Any:
            function = in_django_transaction(job.function, job.atomic, job.isolation)
            result = await maybe_await(function(**job.call_arguments(value, db, self._context)))
            if self._context.cancelled:
                raise asyncio.CancelledError
            return result

        encode = partial(messages.encode, job.result.encode, what="the result")
        if not job.takes_db or self._runner.db is not None:
            return encode(await call(self._runner.db))
        assert job.transaction
        with closing(Store()) as store:
            once = Once(origin.receipt_keys(), job.transaction, call, encode, job.is_async)
            return await store.commit_once(once)

    def _update(self, **fields: Any) -> None:
        self.record = replace(self.record, status=replace(self.record.status, **fields))
