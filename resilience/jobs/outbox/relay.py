"""Moves the table's rows along: into Temporal, to their outcome, and out when they are old.

It polls. NOTIFY would make every enqueuing transaction queue for one lock at its commit, and does
not pass through a pooler.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Protocol

from resilience import settings
from resilience.jobs import history, messages
from resilience.jobs.options import new_id
from resilience.jobs.outbox.following import BATCH, Follower, gather_all
from resilience.jobs.outbox.lanes import LAST_PRIORITY, Lanes
from resilience.jobs.outbox.retrying import Retrying
from resilience.jobs.outbox.table import JobTable
from resilience.jobs.request import Submission
from resilience.jobs.starter import Starter
from resilience.jobs.target import Target
from resilience.postgres.adapters.callers import Row
from resilience.telemetry import metrics

CONNECTIONS = 2
POLL = 0.05
MAX_BATCH_PAUSE = 5.0


class Batching(Protocol):
    """What the relay knows of its worker's batched jobs, which it leaves to an activity."""

    @property
    def names(self) -> Collection[str]: ...

    @property
    def is_claiming(self) -> bool: ...


@dataclass
class _Feed:
    """How one job's rows are going into Temporal."""

    lanes: Lanes
    sample: Row | None = None
    """One of the last full batch. Temporal's own count of a backlog is seconds old."""
    started_at: float = 0


class Relay:
    """Serves one task queue: only that queue's workers have its codec and its interceptors."""

    def __init__(self, starter: Starter, table: JobTable, batching: Batching) -> None:
        self._starter, self._table, self._batching = starter, table, batching
        self._follower = Follower(starter, table)
        self._feeds: dict[str, _Feed] = {}
        self._last_batch: str | None = None
        self._batch_at, self._batch_pause = -inf, POLL
        self._retrying = Retrying()
        self._retention = settings.current().jobs.retention

    async def run(self) -> None:
        await asyncio.gather(
            self._repeat(self._start_some, every=POLL),
            self._repeat(self._follower.follow_some, every=0.25),
            self._repeat(self._measure_lag, every=2),
            self._repeat(self._prune_some, every=min(self._retention, 60)),
        )

    async def _start_some(self) -> bool:
        """Each job has a backlog of its own, so one holds no other up."""
        table, queue = self._table, self._starter.task_queue
        names = await table.waiting_names(queue)
        self._feeds = {
            name: self._feeds.get(name) or _Feed(Lanes(table, queue, name))
            for name in names
            if name not in self._batching.names
        }
        if len(self._feeds) == len(names) or self._batching.is_claiming:
            self._batch_pause = POLL
        elif monotonic() - self._batch_at > self._batch_pause:
            await self._start_batch()
        return any(await gather_all(map(self._feed, self._feeds.values())))

    async def _start_batch(self) -> None:
        """Temporal may give it to a worker that has one already, so ask less and less often."""
        self._batch_at = monotonic()
        self._batch_pause = min(2 * self._batch_pause + POLL, MAX_BATCH_PAUSE)
        client = await self._starter.temporal()
        if not (self._last_batch and await history.awaits_worker(client, self._last_batch)):
            batch = Submission(Target.of(messages.ROWS), new_id(messages.ROWS), None)
            await self._starter.start(batch, eagerly=False)
            self._last_batch = batch.id

    async def _feed(self, feed: _Feed) -> bool:
        """During a backlog its rows wait here, or `run` would wait behind them.

        More urgent rows pass, and each second so does the first of each lane.
        """
        each, last_priority = BATCH, LAST_PRIORITY
        sample, feed.sample = feed.sample, None
        if sample and await history.awaits_worker(await self._starter.temporal(), sample["id"]):
            feed.sample = sample
            if monotonic() - feed.started_at < 1:
                last_priority = int(sample["lane"][0]) - 1
            else:
                each = 1
        rows = await feed.lanes.claim(BATCH, each=each, last_priority=last_priority)
        if last_priority == LAST_PRIORITY:
            feed.started_at = monotonic()
        is_full, started = len(rows) == BATCH, list[Row]()

        async def start(row: Row) -> None:
            if await self._follower.start(row):
                started.append(row)

        try:
            await gather_all(map(start, rows))
        finally:
            if started:
                ids, first_look = [row["id"] for row in started], 2 if is_full else 0.2
                await self._table.write("mark_started", ids=ids, first_look=first_look)
                if is_full:
                    feed.sample = max(started, key=lambda row: row["lane"][0])
        return is_full

    async def _measure_lag(self) -> bool:
        for row in await self._table.query("lag"):
            metrics.outbox_lag.value = row["seconds"]
        return False

    async def _prune_some(self) -> bool:
        return len(await self._table.query("prune", retention=self._retention, limit=1000)) == 1000

    async def _repeat(self, step: Callable[[], Awaitable[bool]], every: float) -> None:
        """`step` says whether there is more to do."""
        while True:
            await asyncio.sleep(0 if await self._retrying.until_done(step) else every)
