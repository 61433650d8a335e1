"""One run of a job's body: under its lock, in its transaction, and within its timeout."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any

from psycopg import Error

from resilience._internal.durations import format_duration
from resilience._internal.sync_bridge import interrupt, maybe_await, run_blocking
from resilience.errors import Permanent
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.policy.faults import is_cancellation
from resilience.postgres.lease import Lease
from resilience.postgres.store import Store

FLAG_GRACE = 1.0
"""How long sync code has to heed the cancellation flag, and then to heed an exception."""
COMMIT_GRACE = 3.0
"""How long a cancellation waits for a commit that has begun."""
CANCEL_AGAIN_AFTER = 5.0
"""How long async code has to clean up, or to ignore its cancellation, before it gets another."""


class JobExecutor:
    """Runs one attempt in a task or a thread of its own, and stops it when it has to end.

    So the body can't swallow a timeout or a cancellation: it is this object that gets them.
    """

    def __init__(
        self, job: Job, value: object, context: JobContext, largest_result: int, threads: Executor
    ) -> None:
        self._job = job
        self._value = value
        self._context = context
        self._largest_result = largest_result
        self._threads = threads
        self.began: float | None = None
        """When the body began. Until then, the job was only waiting its turn."""
        self.on_begin: Callable[[], object] = lambda: None
        self._has_returned = False
        self._lease: Lease | None = None
        self._in_body: tuple[int, Any] | None = None
        self._mutex = threading.Lock()

    async def run(self, store: Store | None, receipt: Sequence[str], patience: float) -> str:
        """The result as JSON. `patience` is how long to wait for the lock."""
        loop, timeout = asyncio.get_running_loop(), self._job.timeout
        work = self._under_lock(store, receipt, patience)
        running: asyncio.Future[str] = (
            loop.create_task(work)
            if self._job.is_async
            else loop.run_in_executor(self._threads, copy_context().run, run_blocking, work)
        )
        try:
            while not running.done():
                spent = 0 if self.began is None or self._has_returned else monotonic() - self.began
                if spent >= timeout:
                    raise TimeoutError(
                        f"the attempt ran past its timeout of {format_duration(timeout)}"
                    )
                await asyncio.wait([running], timeout=timeout - spent)
        except (asyncio.CancelledError, TimeoutError):
            if not await self._stop(running):
                raise
        try:
            return running.result()
        except asyncio.CancelledError:
            if self._lease and self._lease.lost:
                raise self._lease.error() from None
            raise

    async def _under_lock(
        self, store: Store | None, receipt: Sequence[str], patience: float
    ) -> str:
        job = self._job
        if not (store and job.lock):
            return await self._in_transaction(store, receipt)
        key = job.lock.render(self._value)
        async with store.lock(key, patience, False, True, is_async=job.is_async) as self._lease:
            self._lease.on_loss = self._context.cancellation.set
            return await self._in_transaction(store, receipt)

    async def _in_transaction(self, store: Store | None, receipt: Sequence[str]) -> str:
        job = self._job
        if store and job.takes_db:
            return await store.once_as_json(receipt, self._call, self._lease, is_async=job.is_async)
        return await self._call(None)

    async def _call(self, db: Any) -> str:
        job, context = self._job, self._context
        arguments = {job.input_parameter: self._value} if job.input_parameter else {}
        if job.takes_db:
            arguments["db"] = db
        if job.takes_context:
            arguments["context"] = context
        self.began = monotonic()
        self.on_begin()
        try:
            result = await self._call_body(arguments)
        except GeneratorExit:
            raise
        except BaseException as error:
            if context.cancelled:  # whatever it raises now is only a consequence
                raise asyncio.CancelledError from None
            if not is_cancellation(error):
                raise
            # Temporal would take it for a shutdown, and run the body again without end.
            raise Permanent(
                f"the job raised {type(error).__name__} although it was not cancelled"
            ) from error
        if self._lease:  # from here on, the connection itself refuses a commit without the lock
            self._lease.stop_interrupting()
        if context.cancelled:  # a body that returned early has only done part of its work
            raise asyncio.CancelledError
        self._has_returned = True
        return messages.encode(job.result.encode, result, "the result", self._largest_result)

    async def _call_body(self, arguments: dict[str, Any]) -> Any:
        self._in_body = (threading.get_ident(), arguments.get("db"))
        try:
            if self._context.cancelled:
                return None
            result = self._job.function(**arguments)
            return await maybe_await(result) if self._job.is_async else result
        finally:
            with self._mutex:
                self._in_body = None

    async def _stop(self, running: "asyncio.Future[str]") -> bool:
        """Stop the attempt, unless it is committing. Returns whether it succeeded after all."""
        running.add_done_callback(lambda future: future.cancelled() or future.exception())
        self._context.cancellation.set()
        if self._has_returned:
            await asyncio.wait([running], timeout=COMMIT_GRACE)
        if not self._job.is_async:
            await self._stop_thread(running)
        while self._job.is_async and running.cancel():
            await asyncio.wait([running], timeout=CANCEL_AGAIN_AFTER)
        return running.done() and not running.cancelled() and running.exception() is None

    async def _stop_thread(self, running: "asyncio.Future[str]") -> None:
        await asyncio.wait([running], timeout=FLAG_GRACE)
        with self._mutex:
            thread, db = self._in_body or (None, None)
            if thread:
                interrupt(thread, asyncio.CancelledError)
        if db:
            with suppress(Error):
                await asyncio.to_thread(db.cancel_safe, timeout=FLAG_GRACE)
        await asyncio.wait([running], timeout=FLAG_GRACE)
        # A thread that is stuck in a call keeps its lock, and can't commit when it comes out.
        # Without a lock it has no reason to keep the receipt from the next attempt.
        with self._mutex:
            if db and self._in_body and not self._lease:
                db.session.cut()
