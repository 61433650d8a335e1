"""The stages of an attempt at a job or a map item, from reading its input to calling its function."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from resilience import settings
from resilience._internal.durations import format_duration
from resilience._internal.sync_bridge import interrupt, maybe_await, run_blocking
from resilience.attempts.admission import FairQueue
from resilience.attempts.attempt import Attempt, Outcome, Proceed, Stage, Succeeded
from resilience.attempts.load import LoadLimiter, Meter
from resilience.attempts.resources import Use
from resilience.errors import LockLost, LockTimeout, Permanent
from resilience.jobs import messages
from resilience.jobs.context import JobContext
from resilience.jobs.definition import Job
from resilience.jobs.runtime.inputs import Origin, read_input
from resilience.jobs.runtime.suspects import Suspects
from resilience.policy.faults import is_cancellation
from resilience.postgres.keys import PrivateKey
from resilience.postgres.lease import Lease
from resilience.postgres.link import Link
from resilience.postgres.pool import PoolTimeout
from resilience.postgres.store import Once
from resilience.postgres.transaction_locks import TransactionLock
from resilience.temporal.activity_host import WorkerState

FLAG_GRACE = 1.0
"""How long sync code has to notice the cancellation flag, and then to notice an exception."""
COMMIT_GRACE = 3.0
"""How long a cancellation waits for a commit that has begun."""
CANCEL_AGAIN_AFTER = 5.0
"""How long async code has to clean up, or to ignore its cancellation, before it gets another."""
MAX_LOCK_WAIT = 20.0
"""How long an attempt waits for a lock that another process holds, before it is deferred."""
LOCK, CONNECTION = "its lock", "a database connection"


class Capacity:
    """The threads, connections and queues that one worker's jobs and map items share."""

    def __init__(self, state: WorkerState) -> None:
        self.state = state
        self.threads = ThreadPoolExecutor(1024, "job")  # made as needed; admission is the limit
        self.load = LoadLimiter()
        self.suspects = Suspects()
        self.shared: Any = None
        size = settings.current().postgres.pool_size
        self._connections = {locks: FairQueue(size, CONNECTION) for locks in (False, True)}
        self._keys: dict[object, FairQueue] = {}

    def queue_for_key(self, key: object) -> FairQueue:
        if key not in self._keys:
            self._keys[key] = FairQueue(1, LOCK, in_order=True)
        return self._keys[key]

    def queues_for(self, job: Job, places: Sequence[FairQueue]) -> list[FairQueue]:
        """In this order, so that nothing scarce is held while waiting for something else."""
        queues = [*places, self.load.limits[job.name]]
        return [*queues, self._connections[bool(job.lock)]] if job.uses_postgres else queues

    async def release_unused(self) -> None:
        """Keep closing the connections and queues that no job needs, while the worker runs."""
        while True:
            await asyncio.sleep(1)
            self._keys = {key: queue for key, queue in self._keys.items() if not queue.is_unused()}
            self.state.close_spare()


@dataclass(frozen=True)
class Work:
    """What a host knows about one job or map item, and the stages need."""

    job: Job
    json: str | None
    origin: Origin
    max_result: int
    group: str
    """Admission is fair between groups: a job's name, or a map's id."""
    since: float
    in_unit: bool = False
    places: Sequence[FairQueue] = ()


class JobExecutor:
    """One attempt. The body has a task or a thread of its own, so it can't swallow a timeout."""

    def __init__(self, capacity: Capacity, work: Work, context: JobContext) -> None:
        self._capacity, self._work, self._context = capacity, work, context
        self._job = work.job
        self._admission = capacity.state.admission
        self._meter = Meter(work.job.name)
        self._arguments: list[object] = [context.parameters]
        self._value: object = None
        self._key: Any = None
        self._db: Any = None
        self._link: Link | None = None
        self._lease: Lease | None = None
        self._lock: Lease | TransactionLock | None = None
        self._lost = asyncio.get_running_loop().create_future()
        self._began: tuple[float, float] | None = None  # the time, and the loop's stalls until then
        self._has_returned = False
        self._thread: int | None = None  # while it is in the body
        self._mutex = threading.Lock()

    async def run(self, attempt: Attempt, once_admitted: Sequence[Stage] = ()) -> Outcome:
        """A success holds the result as JSON."""
        self._using = self._capacity.state.using(
            attempt, partial(_uses, self._job, self._arguments), has_db=self._job.uses_postgres
        )
        stages: list[Stage] = [self._read_input, *([self._queue_for_key] if self._job.lock else [])]
        stages += [self._using, self._admit, *once_admitted, self._enforce_timeout]
        stages += self._capacity.state.django_stages(is_async=self._job.is_async)
        stages += [self._hold_lock] if self._job.lock else []
        stages += [self._commit_once] if self._job.has_transaction else []
        attempt.arguments, attempt.identity = self._arguments, self._work.origin.identity()
        return await self._capacity.state.run(attempt, stages, partial(self._call, attempt))

    async def _read_input(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        job, work = self._job, self._work
        self._value = read_input(job, work.json, in_unit=work.in_unit)
        self._arguments.append(self._value)
        attempt.named_arguments = partial(job.arguments_for, self._value)
        if lock := job.lock:
            fields = job.target.key_fields(self._value)
            self._key = PrivateKey(lock.render(fields), lock.text, lock.render(fields, str))
        return await proceed()

    async def _queue_for_key(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        work, queue = self._work, self._capacity.queue_for_key(self._key)
        return await self._admission.through([queue], work.group, work.since, attempt, proceed)

    async def _admit(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        work = self._work
        queues = self._capacity.queues_for(work.job, work.places)
        try:
            return await self._admission.through(queues, work.group, work.since, attempt, proceed)
        except (LockTimeout, PoolTimeout) as error:
            if self._began:
                raise
            what = LOCK if isinstance(error, LockTimeout) else CONNECTION
            return self._admission.defer(attempt, what)

    async def _enforce_timeout(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        """For a sync job, the stages after this one run in its thread, and never suspend."""
        loop, capacity, timeout = asyncio.get_running_loop(), self._capacity, self._job.timeout
        rest: Any = proceed()
        running: asyncio.Future[Outcome] = (
            loop.create_task(rest)
            if self._job.is_async
            else loop.run_in_executor(capacity.threads, copy_context().run, run_blocking, rest)
        )
        capacity.load.start(self._meter)
        try:
            while not running.done():
                if (spent := self._time_spent()) >= timeout:
                    raise TimeoutError(
                        f"the attempt ran past its timeout of {format_duration(timeout)}"
                    )
                if self._lost.done():
                    raise LockLost(f"the lock {self._key!r} was lost with its connection")
                await asyncio.wait(
                    [running, self._lost], timeout=timeout - spent, return_when="FIRST_COMPLETED"
                )
        except asyncio.CancelledError, TimeoutError, LockLost:
            if not await self._stop(running):
                raise
        finally:
            capacity.load.stop(self._meter)
        try:
            return running.result()
        except asyncio.CancelledError:
            if self._lease and self._lease.lost:
                raise self._lease.error() from None
            raise

    def _time_spent(self) -> float:
        """Less the time for which other code blocked the loop, within the activity's own timeout."""
        if self._began is None or self._has_returned:
            return 0
        began, stalled = self._began
        by_others = self._capacity.load.stalled - stalled - self._meter.read()
        credit = min(max(by_others, 0), 0.2 * self._job.timeout + 20) if self._job.is_async else 0
        return monotonic() - began - credit

    async def _hold_lock(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        job, store = self._job, self._capacity.state.store
        attempt.waiting_for = LOCK
        wait = min(self._admission.time_to_wait(attempt), MAX_LOCK_WAIT)
        if job.transaction and not await store.can_lease(job.transaction, is_async=job.is_async):
            lost = partial(self._lost.get_loop().call_soon_threadsafe, self._lost.set_result, None)
            self._lock = TransactionLock(self._key, wait, lost)
            return await proceed()
        async with store.lock(self._key, wait, False, True, is_async=job.is_async) as lease:
            self._lock = self._lease = lease
            lease.on_loss = self._context.cancellation.set
            return await proceed()

    async def _commit_once(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        async def work(db: Any, link: Link) -> Any:
            self._db, self._link = db, link
            outcome = await proceed()
            assert isinstance(outcome, Succeeded)  # past this stage, a failure must be raised
            return outcome.value

        job, keys = self._job, self._work.origin.receipt_keys()
        assert job.transaction
        once = Once(keys, job.transaction, work, self._encode, job.is_async, self._lock)
        return Succeeded(await self._capacity.state.store.commit_once(once))

    async def _call(self, attempt: Attempt) -> Outcome:
        job, context = self._job, self._context
        await self._using.renew_turns(is_async=job.is_async)
        self._admission.stop_waiting(attempt)
        self._began = monotonic(), self._capacity.load.stalled
        try:
            with self._using.keeping_places():
                result = await self._call_function()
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
        return Succeeded(result if job.has_transaction else self._encode(result))

    def _encode(self, result: object) -> str:
        return messages.encode(self._job.result.encode, result, "the result", self._work.max_result)

    async def _call_function(self) -> Any:
        job = self._job
        arguments = job.call_arguments(self._value, self._db, self._context)
        self._thread = threading.get_ident()
        try:
            if self._context.cancelled:
                return None
            if job.is_async:
                return await self._meter.wait_for(maybe_await(job.function(**arguments)))
            return self._meter.call(partial(job.function, **arguments))
        finally:
            with self._mutex:
                self._thread = None

    async def _stop(self, running: asyncio.Future[Outcome]) -> bool:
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

    async def _stop_thread(self, running: asyncio.Future[Outcome]) -> None:
        await asyncio.wait([running], timeout=FLAG_GRACE)
        with self._mutex:
            if thread := self._thread:
                interrupt(thread, asyncio.CancelledError)
        if thread and self._link:
            await asyncio.to_thread(self._link.cancel)
        await asyncio.wait([running], timeout=FLAG_GRACE)
        # A thread that is stuck in a call keeps its lock, and can't commit when it comes out.
        # Without a lock it has no reason to keep the receipt from the next attempt.
        with self._mutex:
            if self._link and self._thread and not self._lock:
                self._link.cut()


def _uses(job: Job, arguments: list[object]) -> list[Use]:
    """The last of `arguments` is the input, once it has been read.

    As a method it would make a cycle, and collecting those took a quarter of a busy worker's time.
    """
    templates, fields = (
        job.config.templates(job.input_parameter),
        job.target.key_fields(arguments[-1]),
    )
    return [(name, key.render(fields) if key else "") for name, key in templates]
