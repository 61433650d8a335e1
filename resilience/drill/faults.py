"""The ways in which a drill breaks things."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from psycopg import AsyncConnection

from resilience.drill.breakpoints import Moment
from resilience.drill.harness import Harness

OUTAGE = 1.0


async def _nothing(harness: Harness) -> None:
    pass


@dataclass(frozen=True)
class Fault:
    """One fault that a drill injects, and how to undo it."""

    name: str
    description: str
    moment: Moment
    """Where a job is held for `cause`. The reply that it waits for there never comes."""
    cause: Callable[[Harness], Awaitable[None]] = _nothing
    repair: Callable[[Harness], Awaitable[None]] = _nothing
    patience: float | None = None
    """After this long, it strikes a running job that has not reached `moment`."""

    async def inject(self, harness: Harness, work_is_over: Callable[[], bool]) -> bool:
        """Wait for a job to reach `moment`, and strike. False if the work ended first.

        The stop is set before the first suspension, so a task made just before this can't slip by.
        """
        clock = asyncio.get_running_loop().time
        began = clock()
        with harness.proxy.break_at(self.moment) as reached_event:
            while not reached_event.is_set():
                if work_is_over():
                    return False
                if self.patience is not None and clock() - began > self.patience:
                    break
                await asyncio.sleep(0.01)
            harness.timeline.add("fault", self.description)
            await self.cause(harness)
        await self.repair(harness)
        return True


async def _crash_postgres(harness: Harness) -> None:
    await asyncio.to_thread(harness.stack.postgres.crash)


async def _start_postgres(harness: Harness) -> None:
    await asyncio.sleep(OUTAGE)
    harness.timeline.add("step", "Starting PostgreSQL again")
    await asyncio.to_thread(harness.stack.postgres.start)


async def _kill_connections(harness: Harness) -> None:
    async with await AsyncConnection.connect(harness.url) as connection:
        await connection.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )


async def _kill_workers(harness: Harness) -> None:
    for worker in harness.workers:
        worker.kill()


async def _start_workers(harness: Harness) -> None:
    harness.timeline.add("step", "Starting a new worker; Temporal takes 10 s to miss the old one")
    await harness.start_workers()


CRASH_POSTGRES = Fault(
    "crash-postgres",
    "Crashing PostgreSQL in the middle of a job's writes",
    Moment.WRITTEN,
    _crash_postgres,
    _start_postgres,
)
KILL_CONNECTIONS = Fault(
    "kill-connections",
    "Killing every connection in the middle of a job's writes",
    Moment.WRITTEN,
    _kill_connections,
)
DROP_COMMIT_REPLY = Fault(
    "drop-commit-reply", "Dropping the reply to a COMMIT that took effect", Moment.COMMITTED
)
KILL_WORKER = Fault(
    "kill-worker",
    "Killing the worker (SIGKILL) before it can report a job",
    Moment.COMMITTED,
    _kill_workers,
    _start_workers,
    patience=3,
)
FAULTS = (CRASH_POSTGRES, KILL_CONNECTIONS, DROP_COMMIT_REPLY, KILL_WORKER)
