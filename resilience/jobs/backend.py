"""Each operation on jobs, tried once, against Temporal and the table together."""

import asyncio
import time
from dataclasses import replace
from datetime import timedelta
from functools import cached_property

from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from resilience import settings
from resilience.codec import codec_for
from resilience.errors import JobConflict, JobNotFound, Transient
from resilience.jobs import history, wire
from resilience.jobs.history import Record
from resilience.jobs.status import JobState, JobStatus
from resilience.jobs.submission import Submission, Target, checked_id
from resilience.jobs.table import JobTable, Row, execute, status_of
from resilience.jobs.wire import Lineage, Resumption
from resilience.policy.durations import spell
from resilience.policy.faults import is_transient
from resilience.postgres.session import AnyConnection
from resilience.telemetry import tracing
from resilience.temporal.connection import connect_options, runtime

READ_TIMEOUT = 3.0
"""The SDK would keep trying an absent server for longer, while the table may have the answer."""


class Backend:
    def __init__(self, client: Client | None = None, task_queue: str | None = None) -> None:
        self._client = client
        self._options = {} if client else connect_options()
        self.namespace: str = client.namespace if client else self._options["namespace"]
        self.task_queue = task_queue or settings.current().temporal.task_queue
        self.has_table = settings.current().postgres.url is not None

    async def temporal(self) -> Client:
        """Connects at the first call, so that `enqueue` works with Temporal down."""
        if self._client is None:
            self._client = await Client.connect(
                **self._options,
                interceptors=tracing.with_temporal_tracing(),
                runtime=runtime(),
                lazy=True,
            )
        return self._client

    @cached_property
    def table(self) -> JobTable:
        return JobTable(self.namespace)

    def close(self) -> None:
        if table := vars(self).pop("table", None):
            table.close()

    async def start(self, job: Submission) -> None:
        client = await self.temporal()
        try:
            await client.start_workflow(
                job.target.name,
                args=[] if job.input is None else [wire.raw(job.input)],
                id=job.id,
                task_queue=job.task_queue or self.task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                start_delay=timedelta(seconds=job.delay) if job.delay else None,
                memo={wire.LINEAGE_MEMO: wire.raw(job.lineage)} if job.lineage else None,
                request_eager_start=not job.delay,
            )
        except WorkflowAlreadyStartedError:
            name, input = await history.started_with(client, job.id)
        else:
            return
        job.check_same_as(name, input)

    async def enqueue(self, job: Submission, connection: AnyConnection | None = None) -> JobStatus:
        """With a connection, `table.prepare()` must have run. With a sync one, it never suspends."""

        async def ask(query: str, **parameters: object) -> list[Row]:
            if connection is None:
                return await self.table.write(query, **parameters)
            return await execute(connection, query, namespace=self.namespace, **parameters)

        columns = {
            "name": job.target.name,
            "input": job.input,
            "lineage": job.lineage,
            "trace": tracing.current(),
        }
        queue = job.task_queue or self.task_queue
        for row in await ask("insert", id=job.id, task_queue=queue, delay=job.delay, **columns):
            return JobStatus(job.id, job.target.name, JobState.CREATED, row["created_at"])
        for row in await ask("confirm", id=job.id):
            job.check_same_as(row["name"], row["input"])
            return status_of(row)
        raise Transient("a job with this id was pruned just now")

    async def record(self, id: str) -> Record:
        """Temporal is the truth about a job that it has. Before and after, the table is."""
        absent: Exception = JobNotFound(f"there is no job with the id {checked_id(id)}")
        try:
            async with asyncio.timeout(READ_TIMEOUT):
                return await history.read(await self.temporal(), id)
        except (RPCError, RuntimeError, TimeoutError) as error:
            if is_transient(error):
                absent = error
            elif not is_not_found(error):
                raise
        if not (row := await self.row(id)):
            raise absent
        status = status_of(row)
        if not status.state.is_final:
            problem = (
                await history.lack_of_workers(await self.temporal(), row["task_queue"])
                if isinstance(absent, JobNotFound)
                else "Temporal is away"
            )
            status = replace(status, problem=problem)
        return Record(status, row["task_queue"], row["result"], row["lineage"])

    async def row(self, id: str) -> Row | None:
        rows = await self.table.query("get", id=id) if self.has_table else []
        return rows[0] if rows else None

    async def resume(self, id: str, bookmark: str, offer: Resumption, *, is_repeat: bool) -> None:
        signal = wire.RESUME + checked_id(bookmark, "a bookmark's name")
        handle = (await self.temporal()).get_workflow_handle(checked_id(id))
        try:
            await handle.signal(signal, wire.pack(offer))
            return
        except RPCError as error:
            if not is_not_found(error):
                raise
        state = (await self.record(id)).status.state
        if not state.is_final:
            raise Transient(f"the job {id} has not left the outbox yet")
        # The reply to our own first try may have been lost, and that try finished the job.
        if not (is_repeat and await history.was_signalled(handle, signal)):
            raise JobConflict(f"the job {id} can't be resumed: it has already {state.lower()}")

    async def cancel(self, id: str) -> None:
        """A job that has ended is left as it is."""
        try:
            if await self.cancel_started(checked_id(id)):
                return
            away = None
        except (RPCError, RuntimeError) as error:
            away = error
        if self.has_table and await self.table.query("cancel", id=id):
            return
        if away:
            raise away
        if not (await self.record(id)).status.state.is_final:
            await self.cancel_started(id)  # it left the outbox in between

    async def cancel_started(self, id: str) -> bool:
        """False if Temporal has no such job."""
        client = await self.temporal()
        handle = client.get_workflow_handle(id)
        try:
            await handle.cancel()
            described = await handle.describe()
            # No worker will come to act on the request, and nothing has run that needs undoing.
            stall = await history.stall_of(client, handle, described)
            unknown = (
                stall is not None and stall.type == "UnknownJob" and described.history_length < 9
            )
            if unknown:
                await handle.terminate(reason="cancelled before it began")
        except RPCError as error:
            if not is_not_found(error):
                raise
            return False
        return True

    async def successor(self, id: str) -> Submission:
        """The job that retries this one. Its id follows from ours, so asking twice starts one."""
        record = await self.record(id)
        status = record.status
        check_retryable(status)
        codec = codec_for(Lineage)
        lineage = (
            codec.decode(record.lineage)
            if record.lineage
            else Lineage(id, status.created_at.timestamp())
        )
        next_id, lineage = successor_of(id, lineage)
        try:
            _, input = await history.started_with(await self.temporal(), id)
        except RPCError as error:
            if not (is_not_found(error) and (row := await self.row(id))):
                raise
            input = row["input"]
        return Submission(
            Target.of(status.name), next_id, input, 0, codec.encode(lineage)[0], record.task_queue
        )

    async def retry(self, id: str) -> JobStatus:
        job = await self.successor(id)
        if await self.row(id):  # its successor belongs in the archive too
            return await self.enqueue(job)
        await self.start(job)
        return (await self.record(job.id)).status


def check_retryable(status: JobStatus) -> None:
    if status.state not in (JobState.FAILED, JobState.CANCELLED):
        raise JobConflict(
            f"the job {status.id} is {status.state}; only a failed or cancelled one is retried"
        )


def successor_of(id: str, lineage: Lineage) -> tuple[str, Lineage]:
    if time.time() - lineage.began > (kept := settings.current().postgres.receipt_retention):
        raise JobConflict(
            f"the job {id} began over {spell(kept)} ago, and its receipts may be gone"
        )
    lineage = replace(lineage, retries=lineage.retries + 1, attempt=1)
    return f"{lineage.root[:240]}-retry-{lineage.retries}", lineage


def is_not_found(error: BaseException) -> bool:
    missing = isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND
    return missing and not str(error).startswith("Namespace")
