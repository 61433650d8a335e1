"""A worker's heartbeats, sent from a thread so that users' code can't delay them."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from math import inf
from time import monotonic
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload, Payloads, WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    RecordActivityTaskHeartbeatRequest,
    UpdateActivityOptionsRequest,
)
from temporalio.client import Client
from temporalio.service import RPCError

from resilience.temporal.connection import is_not_found
from resilience.temporal.converter import converter_for
from resilience.temporal.sdk_internals import RecordHeartbeat

TICK = 0.1
EVERY = 1.0
LONG_AFTER, LONG_EVERY = 60.0, 11.0
"""Temporal Cloud bills each heartbeat. The SDK gives an activity up after 15 s without one."""
LONG_TIMEOUT = timedelta(seconds=33)
BLOCKED_AFTER = 0.9
RPC_TIMEOUT = timedelta(seconds=5)
HUNG_AFTER = 900.0
"""A worker whose event loop has been blocked for this long is left to time out."""


@dataclass(eq=False)
class Heartbeat:
    """One running activity. Its callbacks are called from the heartbeat thread."""

    info: activity.Info
    details: Callable[[], list[Any]] = list
    stop: Callable[[], object] | None = None
    """Called if the thread finds that the workflow no longer wants the activity."""
    parent_id: str | None = None
    """A workflow whose cancellation stops the activity too, without waiting for a workflow task."""
    is_ours: bool = False
    """Whether our own workflow set its timeout, which may then be lengthened."""
    is_detached: bool = False
    """Temporal may have timed the activity out, and then sends it no cancellation."""
    due: float = field(default_factory=lambda: monotonic() + EVERY)  # most never need one
    sent: list[Any] = field(default_factory=list)
    payloads: Sequence[Payload] = ()
    checked: float = field(default_factory=monotonic)
    began: float = field(default_factory=monotonic)
    longer_timeout: timedelta | None = None
    lengthen_at: float = field(default_factory=lambda: monotonic() + LONG_AFTER)

    @property
    def interval(self) -> float:
        longest = EVERY if monotonic() - self.began < LONG_AFTER else LONG_EVERY
        timeout = self.longer_timeout or self.info.heartbeat_timeout
        return min(timeout.total_seconds() / 3, longest) if timeout else EVERY

    @property
    def has_news(self) -> bool:
        return self.details() != self.sent


class Heartbeats:
    """Heartbeats for running activities, and looks for cancellations that could not arrive."""

    def __init__(self, client: Client, record: RecordHeartbeat) -> None:
        self.running: set[Heartbeat] = set()
        self._client = client
        self._record = record
        self._loop = asyncio.get_running_loop()
        self._asked_loop_at: float | None = None
        self._closed = False
        threading.Thread(
            target=asyncio.run, args=[self._run()], name="heartbeats", daemon=True
        ).start()

    def close(self) -> None:
        self._closed = True

    async def send(self, beat: Heartbeat) -> None:
        """Send the latest details now. A codec is only ever called on the worker's event loop."""
        info, details = beat.info, beat.details()
        owner = (info.workflow_type or "", info.activity_id, info.activity_type, info.task_queue)
        converter = converter_for(self._client, info.workflow_id or "", owner)
        beat.payloads, beat.sent = await converter.encode(details) if details else (), details
        self._record(info.task_token, beat.payloads)

    async def has_timed_out(self, beat: Heartbeat) -> bool:
        """Send a heartbeat past the SDK, which would keep Temporal's answer to itself."""
        await self.send(beat)
        request = RecordActivityTaskHeartbeatRequest(
            namespace=beat.info.namespace,
            task_token=beat.info.task_token,
            details=Payloads(payloads=beat.payloads),
        )
        try:
            await self._client.workflow_service.record_activity_task_heartbeat(request, retry=True)
        except RPCError as error:
            return is_not_found(error)
        return False

    async def _run(self) -> None:
        """Beside CPU-bound threads all I/O is slow, so the heartbeats come before anything else."""
        checking: asyncio.Task[None] | None = None
        checked_at = monotonic()
        while not self._closed:
            await asyncio.sleep(TICK)
            due = [beat for beat in self.running.copy() if beat.due <= monotonic()]
            # Between the heartbeats of a long activity, a cancellation is still looked for.
            is_time_to_check = monotonic() - checked_at > LONG_EVERY / 3 and self.running
            if not (due or is_time_to_check):
                continue
            if (blocked_for := self._loop_blocked_for()) > HUNG_AFTER:
                continue
            is_blocked = blocked_for > BLOCKED_AFTER
            for beat in due:
                with suppress(Exception):  # the activity, the worker or its loop has just ended
                    await self._beat(beat, is_blocked)
            if checking is None or checking.done():
                checking, checked_at = asyncio.create_task(self._check(is_blocked)), monotonic()

    async def _beat(self, beat: Heartbeat, is_blocked: bool) -> None:
        beat.due = monotonic() + beat.interval
        if beat.info.is_local:  # which can't heartbeat
            return
        has_changed = beat.has_news
        if has_changed and not self._client.data_converter.payload_codec:
            await self.send(beat)
            return
        self._record(beat.info.task_token, beat.payloads)
        if has_changed and not is_blocked:
            asyncio.run_coroutine_threadsafe(self.send(beat), self._loop)

    async def _check(self, is_blocked: bool) -> None:
        await self._look_for_cancellations(is_blocked)
        for beat in self.running.copy():
            if beat.is_ours and not beat.info.is_local and beat.lengthen_at <= monotonic():
                beat.lengthen_at = inf
                with suppress(RPCError):  # then it goes on with three heartbeats to its timeout
                    await self._lengthen_timeout(beat)

    async def _lengthen_timeout(self, beat: Heartbeat) -> None:
        info = beat.info
        request = UpdateActivityOptionsRequest(
            namespace=info.namespace,
            identity=self._client.identity,
            execution=WorkflowExecution(
                workflow_id=info.workflow_id or "", run_id=info.workflow_run_id or ""
            ),
            id=info.activity_id,
        )
        request.activity_options.heartbeat_timeout.FromTimedelta(LONG_TIMEOUT)
        request.update_mask.paths.append("heartbeat_timeout")
        service = self._client.workflow_service
        await service.update_activity_options(request, retry=True, timeout=RPC_TIMEOUT)
        beat.longer_timeout = LONG_TIMEOUT

    async def _look_for_cancellations(self, is_blocked: bool) -> None:
        parents: dict[str | None, bool] = {None: False}
        due = [b for b in self.running.copy() if b.stop and b.checked <= monotonic() - EVERY / 2]
        for beat in due:
            with suppress(Exception):
                if beat.parent_id and beat.parent_id not in parents:
                    parents[beat.parent_id] = await is_cancel_requested(
                        self._client, beat.parent_id
                    )
                beat.checked = monotonic()
                # The SDK's own cancellation comes in a heartbeat's reply, and through the event loop.
                is_deaf = is_blocked or beat.info.is_local or beat.is_detached
                is_unwanted = parents[beat.parent_id] or (is_deaf and await self._is_unwanted(beat))
                if is_unwanted and (stop := beat.stop) is not None:
                    stop()

    def _loop_blocked_for(self) -> float:
        if self._asked_loop_at is None:
            self._asked_loop_at = monotonic()
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(setattr, self, "_asked_loop_at", None)
        return monotonic() - (self._asked_loop_at or monotonic())

    async def _is_unwanted(self, beat: Heartbeat) -> bool:
        """Whether the workflow has ended, is to be cancelled, or has begun another attempt."""
        info = beat.info
        handle = self._client.get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        try:
            described = (await handle.describe(rpc_timeout=RPC_TIMEOUT)).raw_description
        except RPCError as error:
            return is_not_found(error)
        same_type = [
            p for p in described.pending_activities if p.activity_type.name == info.activity_type
        ]
        is_ours = any(
            (p.activity_id, p.attempt) == (info.activity_id, info.attempt) for p in same_type
        )
        return (
            described.workflow_execution_info.HasField("close_time")
            or described.workflow_extended_info.cancel_requested
            or (bool(same_type) and not is_ours and not info.is_local)
        )


async def is_cancel_requested(client: Client, id: str) -> bool:
    """Whether the workflow is running, and has been asked to cancel."""
    try:
        described = await client.get_workflow_handle(id).describe(rpc_timeout=RPC_TIMEOUT)
    except RPCError:
        return False
    return (
        described.raw_description.workflow_extended_info.cancel_requested
        and not described.close_time
    )
