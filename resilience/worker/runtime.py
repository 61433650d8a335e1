"""What the plugin adds to one worker: its jobs, units and schedules, and their background tasks."""

import asyncio
import os
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import (
    AsyncExitStack,
    asynccontextmanager,
    closing,
)
from datetime import timedelta
from functools import cache
from typing import Any, Unpack

from temporalio.client import Client
from temporalio.common import VersioningBehavior
from temporalio.worker import PollerBehaviorSimpleMaximum, Worker, WorkerConfig

from resilience import settings
from resilience.errors import SetupError
from resilience.jobs.definition import Job
from resilience.jobs.map.shards import cancel_shards, start_shards
from resilience.jobs.outbox.relay import CONNECTIONS, Relay
from resilience.jobs.outbox.table import JobTable
from resilience.jobs.runtime.activities import JobActivities
from resilience.jobs.runtime.batch import Batches
from resilience.jobs.runtime.catalog import Catalog
from resilience.jobs.runtime.executor import Capacity
from resilience.jobs.runtime.rows import Rows
from resilience.jobs.runtime.supervisor import Supervisor
from resilience.jobs.scheduling.declaration import declared
from resilience.jobs.scheduling.sync import keep_armed, sync
from resilience.jobs.starter import Starter
from resilience.jobs.workflows.job import workflows_for
from resilience.jobs.workflows.map import bulk_workflows
from resilience.policy.faults import is_transient
from resilience.policy.policy import RetryKeys
from resilience.retry.decorator import ours
from resilience.schedules.triggers import Custom
from resilience.settings.schedule_tables import UnitsTable
from resilience.telemetry import log
from resilience.temporal.activity_host import WorkerState
from resilience.temporal.heartbeats import Heartbeats
from resilience.temporal.sdk_internals import WORKFLOW, heartbeat_recorder
from resilience.temporal.starting import note_worker
from resilience.worker.lifespan import Lifespan

DEFAULT_SLOTS = 100
# For a worker with jobs: the SDK's default, and what we put in its place.
_TUNING: dict[str, tuple[object, object]] = {
    # Cancellation arrives with a heartbeat's reply.
    "max_heartbeat_throttle_interval": (timedelta(seconds=60), timedelta(seconds=2)),
    # A dead worker's workflows wait this long for it.
    "sticky_queue_schedule_to_start_timeout": (timedelta(seconds=10), timedelta(seconds=3)),
    # A task that finds no poll waiting is written to the server's store, and read back.
    "workflow_task_poller_behavior": (None, PollerBehaviorSimpleMaximum(40)),
    "nonsticky_to_sticky_poll_ratio": (0.2, 0.75),
}


class WorkerRuntime:
    """All the state that one worker has of ours."""

    heartbeats: Heartbeats
    """Set while the worker runs."""

    def __init__(self, jobs: Iterable[Job], config: WorkerConfig) -> None:
        current = settings.current()
        self._task_queue = config["task_queue"]
        # Units and schedules are not for a worker that has only the user's activities.
        jobs = list(jobs)
        only_activities = bool(config.get("activities")) and not (jobs or config.get("workflows"))
        # A worker on the queue that some jobs name helps the main one, which has the rest.
        main = current.temporal.task_queue
        only_helps = self._task_queue != main and any(job.queue == self._task_queue for job in jobs)
        main = main if only_helps else self._task_queue
        has_units = current.speaks_for(main) and not only_activities
        units = current.units if has_units else UnitsTable.model_validate({})
        catalog = Catalog(jobs, units, self._task_queue, only_helps=only_helps)
        catalog.prepare()
        workflows = {getattr(cls, WORKFLOW).name: cls for cls in config.get("workflows", ())}
        for name in workflows.keys() & set(catalog.names):
            raise SetupError(f"a workflow and a job or unit are both named {name}; rename one")
        workflows.pop(None, None)
        startable: dict[str, Any] = workflows | {name: name for name in units.named}
        startable |= {name: job.source for name, job in catalog.jobs.items()}
        known = [] if only_activities else declared(main, startable, is_complete=not only_helps)
        catalog.add_schedules(known)
        self.schedules = [
            each for each in known if not only_helps or each.options.task_queue == self._task_queue
        ]
        self.state = WorkerState(_slots(config))
        self._activities = JobActivities(catalog, Capacity(self.state))
        slots = config.get("max_concurrent_activities") or DEFAULT_SLOTS
        self._rows = Rows(Batches(self._activities, slots))

    def register(self, config: WorkerConfig) -> None:
        """A worker with nothing of ours to run keeps polling for just what it did."""
        names = self._activities.catalog.names
        deployment = config.get("deployment_config")
        is_versioned = (
            deployment.use_worker_versioning if deployment else config.get("use_worker_versioning")
        )
        note_worker(config["client"], self._task_queue, is_versioned=bool(is_versioned))
        if not (names or self.schedules or (config.get("workflows") and config.get("activities"))):
            return
        if not (names or config.get("activities")):  # a schedule needs only a local activity
            config["no_remote_activities"] = True
        workflows = our_workflows(names, _versioning(config))
        activities: list[Any] = [
            self._activities.begin,
            self._activities.step,
            self._activities.give_up,
            self._rows.batches.run,
            self._rows.run,
            start_shards,
            cancel_shards,
        ]
        config["workflows"] = [*config.get("workflows", ()), *workflows]
        config["activities"] = [*config.get("activities", ()), *activities]
        for option, (default, tuned) in _TUNING.items():
            if names and config.get(option) == default:
                config[option] = tuned  # type: ignore[literal-required]

    @asynccontextmanager
    async def running(
        self, worker: Worker, client: Client, lifespan: Lifespan
    ) -> AsyncIterator[None]:
        capacity = self._activities.capacity
        _detach_forks_from_signals()
        async with AsyncExitStack() as cleanup:

            def in_background(work: Coroutine[Any, Any, None]) -> None:
                cleanup.push_async_callback(_cancel, asyncio.create_task(work))

            cleanup.callback(self.state.close)
            self.heartbeats = Heartbeats(client, heartbeat_recorder(worker))
            cleanup.callback(self.heartbeats.close)
            grace = worker.config(active_config=True)["graceful_shutdown_timeout"].total_seconds()
            self._activities.supervisor = Supervisor(client, self.heartbeats, grace)
            in_background(self._activities.supervisor.watch())
            in_background(capacity.release_unused())
            in_background(self.state.recalls.run(client))
            capacity.shared = await cleanup.enter_async_context(lifespan.entered())
            try:
                await self._sync_schedules(client)
            except Exception as error:
                if not is_transient(error):
                    raise
                # Jobs need not wait for this.
                in_background(
                    self._sync_schedules(client, max_retries=sys.maxsize, max_elapsed=None)
                )
            for schedule in self.schedules:
                if isinstance(schedule.trigger, Custom) and schedule.table.enabled:
                    in_background(keep_armed(client, schedule))
            if settings.current().postgres.url is not None:
                table = cleanup.enter_context(closing(JobTable(client.namespace, CONNECTIONS)))
                self._rows.table = table
                in_background(Relay(Starter(client, self._task_queue), table, self._rows).run())
            yield

    async def _sync_schedules(self, client: Client, **keys: Unpack[RetryKeys]) -> None:
        if self.schedules:
            changes = await ours(sync, "sync_schedules", **keys)(client, self.schedules)
            log.info("schedules.synced", **Counter[str](changes.values()))


def our_workflows(
    names: Iterable[str], versioning: VersioningBehavior = VersioningBehavior.UNSPECIFIED
) -> list[type]:
    return [*workflows_for(names, versioning), *bulk_workflows(versioning)]


def _slots(config: WorkerConfig) -> dict[str, int]:
    """By kind. With a tuner, their number is not known."""
    if config.get("tuner"):
        return {}
    slots = config.get("max_concurrent_activities") or DEFAULT_SLOTS
    threads = getattr(config.get("activity_executor"), "_max_workers", slots)
    local = config.get("max_concurrent_local_activities") or DEFAULT_SLOTS
    return {"task": slots, "thread": min(slots, threads), "local": local, "row": slots}


@cache
def _detach_forks_from_signals() -> None:
    """A forked child shares the event loop's signal pipe, so its SIGTERM would stop the worker."""

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    os.register_at_fork(after_in_child=in_child)


def _versioning(config: WorkerConfig) -> VersioningBehavior:
    """A versioned worker with no default needs a behavior from us. Ours replay on any build."""
    deployment, unspecified = config.get("deployment_config"), VersioningBehavior.UNSPECIFIED
    is_versioned = deployment is not None and deployment.use_worker_versioning
    if deployment and is_versioned and deployment.default_versioning_behavior == unspecified:
        return VersioningBehavior.AUTO_UPGRADE
    return unspecified


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task], timeout=1)
