"""Calls deferred activities back before their time, once what they wait for has room again.

It only ever speeds them up. If this worker dies, or the server refuses the call, each still returns
after its own delay.
"""

import asyncio
import heapq
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from itertools import count
from math import inf
from time import monotonic
from typing import NamedTuple

from temporalio import activity
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetActivityRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from resilience.attempts.attempt import Attempt, Deferred, Outcome, Proceed, Room
from resilience.temporal.connection import is_not_found

TICK = 0.05
MAX_BACKLOG = 0.25
"""None is called back while activities wait this long for the worker, so others are not held up."""
MARGIN = 0.5
"""One that is due this soon is left alone, since a reset would interrupt it if it had begun."""
MAX_REMEMBERED = 100_000
AFTER_REFUSAL = 10.0
_TOO_SLOW = (RPCStatusCode.CANCELLED, RPCStatusCode.DEADLINE_EXCEEDED)


class _Entry(NamedTuple):
    """A deferred activity. The oldest work sorts first."""

    since: float
    order: int
    due: float
    recall: Callable[[], Awaitable[bool]]


class Recalls:
    """One worker's deferred activities, by what they wait for."""

    def __init__(self) -> None:
        self._deferred = defaultdict[Room, list[_Entry]](list)
        self._arriving: list[tuple[float, Room, _Entry]] = []
        """Those whose deferral may not have reached Temporal yet."""
        self._order = count()
        self._size = 0
        self._client: Client | None = None
        self._backlog_at = -inf
        self._mutex = threading.Lock()

    async def note(self, attempt: Attempt, proceed: Proceed) -> Outcome:
        """The stage that remembers a deferred attempt."""
        assert attempt.slot
        if attempt.slot.queued_for > MAX_BACKLOG:
            self._backlog_at = monotonic()
        outcome = await proceed()
        # A reset sets the count of attempts back, which a workflow that limits them would notice.
        if isinstance(outcome, Deferred) and outcome.room and attempt.caller.max_attempts == inf:
            recall = attempt.slot.recall or self._by_reset()
            if recall and self._client and self._size < MAX_REMEMBERED:
                entry = _Entry(
                    attempt.since, next(self._order), monotonic() + outcome.delay, recall
                )
                with self._mutex:
                    self._arriving.append((monotonic(), outcome.room, entry))
                    self._size += 1
        return outcome

    def _by_reset(self) -> Callable[[], Awaitable[bool]] | None:
        info = activity.info()
        if not (self._client and info.workflow_id and info.workflow_run_id) or info.is_local:
            return None
        return partial(
            _reset, self._client, info.workflow_id, info.workflow_run_id, info.activity_id
        )

    async def run(self, client: Client) -> None:
        """Keep calling them back, for as long as the worker runs."""
        self._client, swept_at = client, monotonic()
        while True:
            await asyncio.sleep(TICK if self._size else 5 * TICK)
            self._file_arrivals()
            if monotonic() - swept_at > 10:
                self._forget_returned()
                swept_at = monotonic()
            if monotonic() - self._backlog_at < MAX_BACKLOG:
                continue
            wanted = [entry for room in list(self._deferred) for entry in self._oldest(room)]
            if not all(await asyncio.gather(*(entry.recall() for entry in wanted))):
                await asyncio.sleep(AFTER_REFUSAL)

    def _file_arrivals(self) -> None:
        with self._mutex:
            settled = monotonic() - MARGIN
            for _, room, entry in (each for each in self._arriving if each[0] < settled):
                heapq.heappush(self._deferred[room], entry)
            self._arriving = [each for each in self._arriving if each[0] >= settled]
            self._size = len(self._arriving) + sum(map(len, self._deferred.values()))

    def _oldest(self, room: Room) -> list[_Entry]:
        entries, taken, wanted = self._deferred[room], list[_Entry](), room()
        while entries and len(taken) < wanted:
            if (entry := heapq.heappop(entries)).due > monotonic() + MARGIN:
                taken.append(entry)
        return taken

    def _forget_returned(self) -> None:
        now = monotonic()
        for room, entries in list(self._deferred.items()):
            entries[:] = sorted(entry for entry in entries if entry.due > now)
            if not entries:
                del self._deferred[room]


async def _reset(client: Client, workflow_id: str, run_id: str, activity_id: str) -> bool:
    """False if the server is unreachable, is overloaded or does not allow it."""
    request = ResetActivityRequest(
        namespace=client.namespace,
        identity=client.identity,
        execution=WorkflowExecution(workflow_id=workflow_id, run_id=run_id),
        id=activity_id,
        keep_paused=True,
    )
    try:
        await client.workflow_service.reset_activity(request, timeout=timedelta(seconds=MARGIN))
    except RPCError as error:
        return is_not_found(error) or error.status in _TOO_SLOW
    return True
