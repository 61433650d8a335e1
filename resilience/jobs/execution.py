"""One run of a job's body: under its lock, in its transaction, and within its timeout."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import copy_context
from time import monotonic
from typing import Any, TypeVar

from psycopg import Error

from resilience.errors import Permanent
from resilience.jobs import wire
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.policy.durations import spell
from resilience.policy.faults import is_cancellation
from resilience.postgres.session import Session
from resilience.postgres.store import Store
from resilience.twins import interrupt, run_blocking

T = TypeVar("T")

FLAG_GRACE = 1.0
"""How long sync code has to heed the cancellation flag, and then to heed an exception."""


class Execution:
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
        self._in_body: tuple[int, Any] | None = None
        self._mutex = threading.Lock()

    async def run(self, store: Store | None, receipt: str, patience: float) -> str:
        """The result as JSON. `patience` is how long to wait for the lock."""
        return await self.supervise(lambda: self._under_lock(store, receipt, patience))

    async def supervise(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work`, which leads to `call`, here or, for a sync job, in a thread."""
        if self._job.is_async:
            return await work()

        async def coroutine() -> T:
            return await work()

        loop = asyncio.get_running_loop()
        running = loop.run_in_executor(self._threads, copy_context().run, run_blocking, coroutine())
        try:
            while not running.done():
                spent = monotonic() - (self.began or monotonic())
                if spent >= self._job.timeout:
                    raise self._timed_out()
                await asyncio.wait([running], timeout=self._job.timeout - spent)
        except BaseException:
            if not await self._stop(running):
                raise
        return running.result()

    async def _under_lock(self, store: Store | None, receipt: str, patience: float) -> str:
        if not (store and self._job.lock):
            return await self._in_transaction(store, receipt, None)
        async with store.lock(self._job.lock.render(self._value), patience, False, True) as lease:
            lease.on_loss = self._context.cancellation.set
            return await self._in_transaction(store, receipt, lease.session)

    async def _in_transaction(self, store: Store | None, receipt: str, on: Session | None) -> str:
        if store and self._job.takes_db:
            return await store.once_as_json(receipt, self.call, on)
        return await self.call(None)

    async def call(self, db: Any) -> str:
        job, context = self._job, self._context
        arguments = {job.input_parameter: self._value} if job.input_parameter else {}
        if job.takes_db:
            arguments["db"] = db
        if job.takes_context:
            arguments["context"] = context
        self.began = monotonic()
        self.on_begin()
        try:
            result = (
                await self._call_async(arguments) if job.is_async else self._call_sync(arguments)
            )
        except BaseException as error:
            if context.cancelled or not is_cancellation(error) or isinstance(error, GeneratorExit):
                raise
            # Temporal would take it for a shutdown, and run the body again without end.
            raise Permanent(f"the body raised {type(error).__name__}, unasked") from error
        return wire.encode(job.result, result, "the result", self._largest_result)

    async def _call_async(self, arguments: dict[str, Any]) -> Any:
        try:
            async with asyncio.timeout(self._job.timeout) as limit:
                return await self._job.function(**arguments)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                self._context.cancellation.set()
            raise
        except TimeoutError:
            if not limit.expired():
                raise
            self._context.cancellation.set()
            raise self._timed_out() from None

    def _call_sync(self, arguments: dict[str, Any]) -> Any:
        self._in_body = (threading.get_ident(), arguments.get("db"))
        try:
            result = None if self._context.cancelled else self._job.function(**arguments)
        finally:
            with self._mutex:
                self._in_body = None
        if self._context.cancelled:  # a body that returned early has only done part of its work
            raise asyncio.CancelledError
        return result

    async def _stop(self, running: "asyncio.Future[Any]") -> bool:
        """Ask a thread to stop, then make it. Returns whether it had succeeded after all."""
        running.add_done_callback(lambda future: future.cancelled() or future.exception())
        self._context.cancellation.set()
        await asyncio.wait([running], timeout=FLAG_GRACE)
        with self._mutex:
            thread, db = self._in_body or (None, None)
            if thread:
                interrupt(thread, asyncio.CancelledError)
        if db:
            with suppress(Error):
                await asyncio.to_thread(db.cancel_safe, timeout=FLAG_GRACE)
        # A thread that is stuck in a call keeps its lock, and can't commit when it comes out.
        await asyncio.wait([running], timeout=FLAG_GRACE)
        return running.done() and not running.cancelled() and running.exception() is None

    def _timed_out(self) -> TimeoutError:
        return TimeoutError(f"the attempt ran past its timeout of {spell(self._job.timeout)}")
