"""Waits for a job to end, through restarts of either server."""

import asyncio

from temporalio.client import WorkflowFailureError
from temporalio.common import RawValue
from temporalio.service import RPCError

from resilience.errors import JobCancelled, JobConflict, JobFailed, JobStalled, UnreadablePayload
from resilience.jobs import history
from resilience.jobs.client.backend import Backend, archived
from resilience.jobs.outbox.table import is_batched
from resilience.jobs.outcomes import failure_of, is_cancelled, real_cause
from resilience.jobs.status import JobState
from resilience.policy.faults import is_transient
from resilience.temporal.connection import is_not_found

FIRST_LOOK = 1.0
LATER_LOOKS = 20.0
ARCHIVE_LAG = 35
"""In seconds: the longest that a row lags behind its job while a worker runs."""


class Outcomes:
    """Waits for the results of one client's jobs."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._working: set[str] = set()
        """Names that a worker has been seen to know, which are unlikely to stall."""

    async def wait(self, id: str, name: str | None, *, enqueued: bool) -> str:
        """The result as JSON, or `JobFailed`."""
        pause = 0.02
        while True:
            try:
                row = await self._backend.row(id) if enqueued else None
                if row and row["error_type"] == "JobConflict":
                    raise JobConflict(row["error_message"])
                # Until the row has left the outbox, a job with this id in Temporal may be another.
                enqueued = row is not None and (row["state"] == JobState.CREATED or is_batched(row))
                if row and enqueued:
                    result = _result_in(archived(row))
                else:
                    result = await self._from_temporal(id, name) or await self._from_table(id)
                if result is not None:
                    return result
            except Exception as error:
                if not is_transient(error):
                    raise
            await asyncio.sleep(pause)
            pause = min(1.5 * pause, 1)

    async def _from_temporal(self, id: str, name: str | None) -> str | None:
        handle = (await self._backend.temporal()).get_workflow_handle(id, result_type=RawValue)
        ending = asyncio.ensure_future(history.result_of(handle))
        try:
            await self._look_for_stall(handle, name, ending)
            result = await ending
        except WorkflowFailureError as error:
            cause = real_cause(error)
            failure = failure_of(cause)
            if is_cancelled(cause):
                raise _cancelled(id) from None
            raise JobFailed(id, failure.type, failure.message) from cause
        except UnreadablePayload:
            if await self._backend.row(id) is None:
                raise
            return await self._from_archive(id)
        except RPCError as error:
            if not is_not_found(error):
                raise
            return None
        finally:
            if not ending.cancel():
                ending.exception()  # or asyncio would log one that another error got ahead of
        self._working.add(name or "")
        return result

    async def _look_for_stall(
        self, handle: history.Handle, name: str | None, ending: asyncio.Future[str]
    ) -> None:
        waited, wait = 0.0, FIRST_LOOK
        while not (await asyncio.wait([ending], timeout=wait))[0]:
            waited, wait = waited + wait, min(2 * wait, LATER_LOOKS)
            if waited < LATER_LOOKS and name and name in self._working:
                continue
            client = await self._backend.temporal()
            if stall := await history.stall_of(client, handle, await handle.describe()):
                raise JobStalled(handle.id, stall.type, stall.message)

    async def _from_archive(self, id: str) -> str | None:
        """The outcome as a worker archives it, for a client that can't decode Temporal's copy."""
        for _ in range(ARCHIVE_LAG):
            if (row := await self._backend.row(id)) is None or row["finished_at"]:
                break
            await asyncio.sleep(1)
        return await self._from_table(id)

    async def _from_table(self, id: str) -> str | None:
        return _result_in(await self._backend.record(id))


def _result_in(record: history.Record) -> str | None:
    status = record.readable_status()
    if status.state is JobState.CANCELLED:
        raise _cancelled(status.id)
    if error := status.error:
        raise JobFailed(status.id, error.type, error.message)
    return record.result


def _cancelled(id: str) -> JobCancelled:
    return JobCancelled(id, "Cancelled", "the job was cancelled")
