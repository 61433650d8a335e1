"""Heartbeats and log context, for our activities and no others."""

import inspect
from time import monotonic
from typing import Any

from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.converter import DataConverter
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from resilience.retry.decorator import parts_of
from resilience.temporal.activity_host import is_our_heartbeat, worker_state
from resilience.temporal.failures import worker_converter
from resilience.temporal.heartbeats import Heartbeat
from resilience.worker.runtime import WorkerRuntime

HEARTBEAT_MARGIN = 5.0
"""How long before its heartbeat timeout an activity gets its first heartbeat from us, at most."""


class ResilienceInterceptor(Interceptor):
    """One for each worker, so the plugin also finds the worker's `runtime` through it."""

    def __init__(self, runtime: WorkerRuntime, converter: DataConverter) -> None:
        self.runtime = runtime
        self.converter = converter
        self.self_heartbeating: set[str] = set()
        """The types of activity that have been seen to send heartbeats of their own."""

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next, self)


class _Inbound(ActivityInboundInterceptor):
    """Surrounds one attempt of an activity."""

    def __init__(self, next: ActivityInboundInterceptor, owner: ResilienceInterceptor) -> None:
        super().__init__(next)
        self._owner = owner

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeats = _Heartbeats(outbound, self._owner)
        self.next.init(self._heartbeats)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        worker_state.set(self._owner.runtime.state)
        worker_converter.set(self._owner.converter)
        if (parts := parts_of(input.fn)) is None:
            return await self.next.execute_activity(input)
        info = activity.info()
        if not (info.heartbeat_details or _calls_heartbeat(input.fn)):
            self._heartbeats.start(info)
        try:
            with bound_contextvars(
                job=parts[0].name, workflow_id=info.workflow_id, attempt=info.attempt
            ):
                return await self.next.execute_activity(input)
        finally:
            self._heartbeats.stop()


def _calls_heartbeat(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and "heartbeat" in code.co_names


class _Heartbeats(ActivityOutboundInterceptor):
    """Keeps an activity alive that has a heartbeat timeout, and sends no heartbeat of its own.

    In one that does, ours would hide a hang. They also let a cancellation in, so they begin only
    when the activity is about to time out.
    """

    def __init__(self, next: ActivityOutboundInterceptor, owner: ResilienceInterceptor) -> None:
        super().__init__(next)
        self._owner = owner
        self._beat: Heartbeat | None = None

    def start(self, info: activity.Info) -> None:
        if info.heartbeat_timeout and info.activity_type not in self._owner.self_heartbeating:
            timeout = info.heartbeat_timeout.total_seconds()
            self._beat = Heartbeat(
                info, due=monotonic() + max(timeout / 2, timeout - HEARTBEAT_MARGIN)
            )
            self._owner.runtime.heartbeats.running.add(self._beat)

    def stop(self) -> None:
        if self._beat:
            self._owner.runtime.heartbeats.running.discard(self._beat)

    def heartbeat(self, *details: Any) -> None:
        if self._beat and not is_our_heartbeat.get():
            self._owner.self_heartbeating.add(self._beat.info.activity_type)
            self.stop()
        self.next.heartbeat(*details)
