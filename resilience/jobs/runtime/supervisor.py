"""Keeps the activities of jobs and maps alive, even through an outage of Temporal.

A server that comes back times out every activity that it has had no heartbeat from. Such an activity
is detached: it keeps running, and tells its workflow so, and then its outcome, by signal.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from resilience.attempts.attempt import Deferred
from resilience.jobs import messages
from resilience.jobs.messages import NOTHING, Detached
from resilience.jobs.status import Failure
from resilience.policy.faults import is_transient
from resilience.temporal.activity_host import result_of
from resilience.temporal.connection import is_not_found
from resilience.temporal.heartbeats import Heartbeat, Heartbeats

MIN_OUTAGE = 5.0
"""No heartbeat timeout can have passed in a shorter one."""
IN_FLIGHT = 3.0
"""An outcome may be lost if its activity ended this long before an outage."""
RPC_TIMEOUT = timedelta(seconds=2)
LATE = timedelta(seconds=3)
"""An activity that reaches us this long after its start may have timed out on the way."""


@dataclass(eq=False)
class _Activity:
    """An activity that is running, or whose outcome Temporal may not have."""

    beat: Heartbeat
    task: asyncio.Task[RawValue]
    began: float = field(default_factory=monotonic)
    ended: float = 0
    signal_at: float = 0


class Supervisor:
    """One worker's. `watch` runs for as long as the worker does."""

    def __init__(self, client: Client, heartbeats: Heartbeats, shutdown_grace: float) -> None:
        self._shutdown_grace = shutdown_grace
        self._client, self._heartbeats = client, heartbeats
        self._running: set[_Activity] = set()
        self._ended: list[_Activity] = []

    async def run(
        self,
        work: Callable[[], Awaitable[RawValue]],
        details: Callable[[], list[Any]],
        flag_cancelled: Callable[[], object],
        parent_id: str | None = None,
    ) -> RawValue:
        """Run `work` as the current activity. The two callbacks are called from another thread."""

        async def run_unless_timed_out() -> RawValue:
            # The SDK takes activities even while the event loop is too busy to begin them.
            is_late = not beat.info.is_local and datetime.now(UTC) - beat.info.started_time > LATE
            if is_late and await self._heartbeats.has_timed_out(beat):
                beat.is_detached = True
                result_of(Deferred("Waiting", "waiting for a worker that is less busy"))
            return await work()

        def stop() -> None:
            beat.stop = None
            flag_cancelled()
            task.get_loop().call_soon_threadsafe(task.cancel)

        beat = Heartbeat(activity.info(), details, stop, parent_id, is_ours=True)
        ours = _Activity(beat, task := asyncio.create_task(run_unless_timed_out()))
        self._heartbeats.running.add(beat)
        self._running.add(ours)
        if own := asyncio.current_task():  # which ends once the SDK has sent the outcome
            own.add_done_callback(lambda _: self._heartbeats.running.discard(beat))
        try:
            while not task.done():
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    if _is_unknown_to_temporal() and not beat.info.is_local:
                        beat.is_detached = True
                        at_shutdown = asyncio.create_task(self._stop_at_shutdown(beat))
                        task.add_done_callback(at_shutdown.cancel)
                    elif beat.stop:
                        stop()
        finally:
            beat.stop, beat.due = None, monotonic() + IN_FLIGHT
            self._running.discard(ours)
        if not beat.info.is_local:
            ours.ended, ours.signal_at = monotonic(), 0
            is_told = False
            with suppress(asyncio.CancelledError):  # the SDK may hear of a timeout only now
                is_told = beat.is_detached and await self._signal(ours)
            if not is_told:
                self._ended.append(ours)
            if (task.cancelled() or task.exception()) and beat.has_news:
                await self._heartbeats.send(beat)  # the next attempt begins with these
            if task.cancelled() and not activity.is_cancelled():  # the SDK has yet to hear
                result_of(Deferred("Waiting", "waiting for its cancellation", 1))
        return task.result()

    async def deliver_heartbeat(self) -> None:
        """Send the current activity's details, and wait until Temporal has them."""
        token = activity.info().task_token
        for beat in [each.beat for each in self._running if each.beat.info.task_token == token]:
            await self._heartbeats.has_timed_out(beat)

    async def _stop_at_shutdown(self, beat: Heartbeat) -> None:
        """The SDK cancels an activity only once, and a detached one has had that."""
        await activity.wait_for_worker_shutdown()
        await asyncio.sleep(self._shutdown_grace)
        if beat.stop:
            beat.stop()

    async def watch(self) -> None:
        answered = monotonic()
        while True:
            await asyncio.sleep(0.5)
            if not (self._running or self._ended):
                answered = monotonic()
            elif await self._is_temporal_up():
                was_outage, answered = monotonic() - answered > MIN_OUTAGE, monotonic()
                for each in (*self._running, *self._ended) if was_outage else ():
                    each.beat.is_detached, each.signal_at = not each.beat.info.is_local, 0
                due = [
                    each
                    for each in (*self._running, *self._ended)
                    if each.beat.is_detached and each.signal_at <= answered
                ]
                await asyncio.gather(*map(self._signal, due))
                self._ended = [
                    each
                    for each in self._ended
                    if each.beat.is_detached or each.ended > answered - IN_FLIGHT
                ]

    async def _is_temporal_up(self) -> bool:
        try:
            return await self._client.service_client.check_health(timeout=RPC_TIMEOUT)
        except Exception as error:  # a proxy may refuse this call, and that is an answer too
            return not is_transient(error)

    async def _signal(self, ours: _Activity) -> bool:
        """False if Temporal could not be reached."""
        info, has_ended = ours.beat.info, ours.task.done()
        interval = max((monotonic() - ours.began) / 20, 5)  # a history has room for only so many
        news, result = (
            _outcome_of(ours) if has_ended else (Detached(info.activity_id, interval), NOTHING)
        )
        handle = self._client.get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        try:
            await handle.signal(
                messages.DETACHED, args=[messages.pack(news), result], rpc_timeout=RPC_TIMEOUT
            )
        except Exception as error:  # a codec's, too
            if not is_not_found(error):
                return False
        if has_ended:
            ours.beat.is_detached = False
        elif not ours.ended:
            ours.signal_at = monotonic() + interval
        return True


def _is_unknown_to_temporal() -> bool:
    why = activity.cancellation_details()
    return bool(why and (why.not_found or why.timed_out) and not activity.is_worker_shutdown())


def _outcome_of(ours: _Activity) -> tuple[Detached, RawValue]:
    id, task = ours.beat.info.activity_id, ours.task
    if not task.cancelled() and (error := task.exception()) is None:
        return Detached(id), task.result()
    if not task.cancelled() and isinstance(error, ApplicationError) and error.non_retryable:
        failure = Failure(error.type or "", error.message)
        delay, checkpoint = messages.retry_in(error), messages.checkpoint_in(error)
        return Detached(id, error=failure, retry_in=delay, checkpoint=checkpoint), NOTHING
    return Detached(id), NOTHING
