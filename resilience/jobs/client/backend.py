"""Each operation on jobs, tried once, against Temporal and the table together."""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from temporalio.client import Client
from temporalio.service import RPCError

from resilience import settings
from resilience._internal.codec import codec_for
from resilience._internal.durations import format_duration
from resilience.errors import JobConflict, JobNotFound, Transient
from resilience.jobs import history, messages
from resilience.jobs.history import Record
from resilience.jobs.messages import Lineage, Resumption
from resilience.jobs.options import checked_id
from resilience.jobs.outbox.table import (
    JobTable,
    dump_context,
    load_context,
    status_of,
)
from resilience.jobs.request import Submission, on_another_queue
from resilience.jobs.starter import Starter, refuse_in_django_test
from resilience.jobs.status import JobState, JobStatus
from resilience.jobs.target import Target
from resilience.policy.faults import is_transient
from resilience.postgres.adapters.callers import Caller, Row
from resilience.temporal.connection import is_not_found, suppress_not_found

RETRYABLE = (JobState.FAILED, JobState.CANCELLED)
READ_TIMEOUT = 3.0
"""The SDK would keep trying an absent server for longer, while the table may have the answer."""


class Backend(Starter):
    """One task queue's jobs. `pool_size` limits the connections to the table."""

    def __init__(
        self,
        client: Client | None = None,
        task_queue: str | None = None,
        pool_size: int | None = None,
    ) -> None:
        super().__init__(client, task_queue)
        self._pool_size = pool_size
        self.has_table = settings.current().postgres.url is not None

    @cached_property
    def table(self) -> JobTable:
        return JobTable(self.namespace, self._pool_size)

    def close(self) -> None:
        if table := vars(self).pop("table", None):
            table.close()

    async def enqueue(self, job: Submission, connection: Caller | None = None) -> JobStatus:
        return await self.insert(await self.with_headers(job), connection)

    async def with_headers(self, job: Submission) -> Submission:
        """With those that this client's interceptors would add, since a worker will start it."""
        start = await self.rehearse(job)
        return replace(job, headers={**start.headers, **job.headers}) if start else job

    async def insert(self, job: Submission, connection: Caller | None) -> JobStatus:
        """With a sync connection, it never suspends."""

        async def ask(query: str, **parameters: object) -> list[Row]:
            if connection is None:
                return await self.table.write(query, **parameters)
            return await self.table.execute_on(connection, query, **parameters)

        if connection is None:
            refuse_in_django_test()
        else:
            await self.table.prepare(connection)
        columns = {
            "name": job.target.name,
            "input": job.input,
            "lineage": job.lineage,
            "trace": dump_context(job.headers, job.options),
        }
        queue, delay = job.options.task_queue or self.task_queue, job.options.delay
        for row in await ask("insert", id=job.id, task_queue=queue, delay=delay, **columns):
            return JobStatus(job.id, job.target.name, JobState.CREATED, row["created_at"])
        for row in await ask("confirm", id=job.id):
            job.check_same_as(row["name"], row["input"])
            if row["task_queue"] not in (queue, self.task_queue):
                raise on_another_queue(job.id, row["task_queue"])
            return status_of(row)
        raise Transient("a job with this id was pruned just now")

    async def record(self, id: str) -> Record:
        """Temporal is the truth about a job that it has. Before and after, the table is."""
        absent: Exception = JobNotFound(f"there is no job with the id {checked_id(id)}")
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                record = await history.read(await self.temporal(), id)
        except (RPCError, RuntimeError, TimeoutError) as error:
            if is_transient(error):
                absent = error
            elif not is_not_found(error):
                raise
        else:
            if not record.unreadable:
                return record
            row = await self.row(id)  # a worker that can read the outcome may have archived it
            return archived(row) if row and row["state"] == record.status.state else record
        if not (row := await self.row(id)):
            raise absent
        record = archived(row)
        if record.status.state.is_final:
            return record
        problem = (
            await history.lack_of_workers(await self.temporal(), row["task_queue"])
            if isinstance(absent, JobNotFound)
            else "Temporal is unreachable"
        )
        return replace(
            record, status=replace(record.status, problem=problem or record.status.problem)
        )

    async def with_successor(self, status: JobStatus) -> JobStatus:
        """With `retried_as`, as far as the servers answer."""
        if status.state in RETRYABLE:
            ids = [retry_id(status.id, 1)]
            if earlier := re.fullmatch(r"(.+)-retry-(\d{1,9})", status.id):
                ids.insert(0, retry_id(earlier[1], int(earlier[2]) + 1))
            for id in ids:
                if await self.exists(id):
                    return replace(status, retried_as=id)
        return status

    async def exists(self, id: str) -> bool:
        with suppress(RPCError, RuntimeError, TimeoutError):
            async with asyncio.timeout(READ_TIMEOUT / 4):
                return bool(await (await self.temporal()).get_workflow_handle(id).describe())
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                return await self.row(id) is not None
        except Exception as error:
            if not is_transient(error):
                raise
            return False

    async def row(self, id: str) -> Row | None:
        rows = await self.table.query("get", id=id) if self.has_table else []
        return rows[0] if rows else None

    async def resume(self, id: str, bookmark: str, offer: Resumption, *, is_repeat: bool) -> None:
        refuse_in_django_test()
        signal = messages.RESUME + checked_id(bookmark, "a bookmark's name")
        handle = (await self.temporal()).get_workflow_handle(checked_id(id))
        with suppress_not_found():
            await handle.signal(signal, messages.pack(offer))
            return
        state = (await self.record(id)).status.state
        if not state.is_final:
            raise Transient(f"the job {id} has not left the outbox yet")
        # The reply to our own first try may have been lost, and that try finished the job.
        if not (is_repeat and await history.was_signalled(handle, signal)):
            raise JobConflict(f"the job {id} can't be resumed: it has already {state.lower()}")

    async def cancel(self, id: str, *, force: bool = False) -> None:
        """A job that has ended is left as it is."""
        refuse_in_django_test()
        try:
            if await self.cancel_started(checked_id(id), force=force):
                return
            unreachable = None
        except (RPCError, RuntimeError) as error:
            unreachable = error
        if self.has_table and await self.table.query("cancel", id=id, force=force):
            return
        if unreachable:
            raise unreachable
        if not (await self.record(id)).status.state.is_final:
            await self.cancel_started(id, force=force)  # it left the outbox in between

    async def successor(self, id: str) -> Submission:
        """The job that retries this one. Its id follows from ours, so asking twice starts one."""
        record = await self.record(id)
        status = record.status
        check_retryable(status)
        next_id, lineage = successor_of(id, record.inherited())
        first, filled = await self.started_with(id, status.name)
        text = codec_for(Lineage).encode(replace(lineage, inputs=lineage.inputs | filled))
        return Submission(
            Target.of(status.name), next_id, first.input, first.options, text, first.headers
        )

    async def started_with(self, id: str, name: str) -> tuple[history.Start, dict[str, str]]:
        """Also the inputs whose generated defaults have been filled in."""
        client = await self.temporal()
        try:
            first = await history.started_with(client, id)
            return first, await history.filled_inputs(client, id, name)
        except RPCError as error:
            if not (is_not_found(error) and (row := await self.row(id))):
                raise
            _, headers, options = load_context(row["trace"], row["task_queue"])
            return history.Start(name, row["input"], options, headers), {}

    async def past_failures(self, job: Submission, retries: int) -> Submission:
        """A child as its parent starts it after `retries` retries, each of which retries it too."""
        with suppress(JobNotFound):
            for _ in range(retries):
                if (await self.record(job.id)).status.state not in RETRYABLE:
                    break
                job = replace(await self.successor(job.id), target=job.target, options=job.options)
        return job

    async def retry(self, id: str) -> JobStatus:
        job = await self.successor(id)
        if await self.row(id):  # its successor belongs in the archive too
            return await self.enqueue(job)
        await self.start(job)
        return (await self.record(job.id)).status


def archived(row: Row) -> Record:
    status = status_of(row)
    is_lost = status.state is JobState.SUCCEEDED and row["result"] is None
    unreadable = (
        messages.unreadable(f"the job {status.id} succeeded, but its result") if is_lost else None
    )
    return Record(status, row["task_queue"], row["result"], row["lineage"], unreadable)


def check_retryable(status: JobStatus) -> None:
    if status.state not in RETRYABLE:
        raise JobConflict(
            f"the job {status.id} is {status.state}; only a failed or cancelled one is retried"
        )


def successor_of(id: str, lineage: Lineage) -> tuple[str, Lineage]:
    if time.time() - lineage.began > (kept := settings.current().postgres.receipt_retention):
        raise JobConflict(
            f"the job {id} began over {format_duration(kept)} ago, and its receipts may be gone"
        )
    lineage = replace(lineage, retries=lineage.retries + 1, attempt=1, elapsed=0, crashes=0)
    return retry_id(lineage.root, lineage.retries), lineage


def retry_id(root: str, number: int) -> str:
    return f"{root[:240]}-retry-{number}"
