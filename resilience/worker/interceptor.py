"""Heartbeats and log context, for our activities and no others."""

import asyncio
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from structlog.contextvars import bound_contextvars
from temporalio import activity
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
)

from resilience.retry.guard import Guard
from resilience.retry.waiting_room import heartbeat_interval


class ResilienceInterceptor(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Inbound(next)


class _Inbound(ActivityInboundInterceptor):
    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heart = _Heart(outbound)
        self.next.init(self._heart)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        guard = Guard.of(input.fn)
        if guard is None:
            return await self.next.execute_activity(input)
        info = activity.info()
        if not info.is_local:
            self._heart.start(heartbeat_interval(info), info.heartbeat_details)
        try:
            with bound_contextvars(
                job=guard.name, workflow_id=info.workflow_id, attempt=info.attempt
            ):
                return await self.next.execute_activity(input)
        finally:
            self._heart.stop()


class _Heart(ActivityOutboundInterceptor):
    """Repeats the user's last details. `activity.heartbeat` would block the loop in a sync activity."""

    _timer: asyncio.TimerHandle | None = None

    def start(self, interval: float, details: Sequence[Any]) -> None:
        self._interval, self._details = interval, deepcopy(details)
        self._wait()

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def heartbeat(self, *details: Any) -> None:
        if self._timer:
            self._details = deepcopy(details)  # what they change later is not yet a checkpoint
        self.next.heartbeat(*details)

    def _wait(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._beat)

    def _beat(self) -> None:
        self.next.heartbeat(*self._details)
        self._wait()
