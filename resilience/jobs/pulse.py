"""An attempt's line to Temporal: progress goes out, and cancellation comes in."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

from temporalio import activity
from temporalio.service import RPCError

from resilience.jobs.context import JobContext

EVERY = 1.0
ASKED_TO = "the job was cancelled"


@contextmanager
def pulsing(context: JobContext) -> Iterator[None]:
    attempt = asyncio.current_task()
    assert attempt
    pulse: asyncio.TimerHandle | asyncio.Task[None]

    def start() -> None:
        nonlocal pulse
        is_local = activity.info().is_local
        pulse = asyncio.create_task(_look_for_cancellation(attempt) if is_local else _beat(context))

    pulse = asyncio.get_running_loop().call_later(EVERY, start)  # most attempts never need one
    try:
        yield
    finally:
        pulse.cancel()


async def _beat(context: JobContext) -> None:
    while True:
        activity.heartbeat(*([asdict(context.last_progress)] if context.last_progress else []))
        await asyncio.sleep(EVERY)


async def _look_for_cancellation(attempt: "asyncio.Task[object]") -> None:
    """A local activity can't heartbeat, and would hear of it only with the next workflow task."""
    info = activity.info()
    handle = activity.client().get_workflow_handle(
        info.workflow_id or "", run_id=info.workflow_run_id
    )
    while True:
        with suppress(RPCError):
            described = await handle.describe()
            if (
                described.close_time
                or described.raw_description.workflow_extended_info.cancel_requested
            ):
                attempt.cancel(ASKED_TO)
                return
        await asyncio.sleep(EVERY)
