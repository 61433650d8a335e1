"""Runs a worker until it is told to stop."""

import asyncio
import gc
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import timedelta

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from resilience import settings
from resilience.errors import SetupError
from resilience.policy.faults import is_transient
from resilience.telemetry import log
from resilience.telemetry.exporters import set_up_exporters
from resilience.telemetry.redaction import Redacted
from resilience.temporal.connection import client_plugins, connect_options, plugins
from resilience.worker.discovery import Found
from resilience.worker.health import Health, serving
from resilience.worker.plugin import ResiliencePlugin

CANCELLATION_GRACE = 4.0
"""How long work that was cancelled at the end of the grace period has to stop."""


async def run_worker(found: Found, queues: Sequence[str], stop: asyncio.Event) -> bool:
    """Work until `stop` is set. Returns False if some work would not end."""
    table, health = settings.current().worker, Health(stop)
    set_up_exporters(scraped=table.health_port is not None)
    with (
        serving(health, table.health_host, table.health_port)
        if table.health_port
        else nullcontext()
    ):
        return await _work(found, queues, stop, health)


async def _work(found: Found, queues: Sequence[str], stop: asyncio.Event, health: Health) -> bool:
    """One of the SDK's workers for each queue. If one fails, they all stop."""
    plugin, grace = ResiliencePlugin(found.jobs.values()), settings.current().worker.shutdown_grace
    if (client := await _connect(stop)) is None:
        return True
    workers = health.workers = [_worker(client, queue, found, plugin) for queue in queues]
    gc.freeze()  # or each full collection would go through every imported module again
    runs = {worker: asyncio.create_task(worker.run()) for worker in workers}
    for run in runs.values():
        run.add_done_callback(lambda _: stop.set())
    # The lifespan and the schedules come first.
    while not (all(worker.is_running for worker in workers) or stop.is_set()):
        await asyncio.sleep(0.01)
    if all(worker.is_running for worker in workers):
        log.info(
            "worker.started",
            task_queue=",".join(queues),
            jobs=len(found.jobs),
            workflows=len(found.workflows),
            activities=len(found.activities),
        )
    await stop.wait()
    stopping = [asyncio.create_task(worker.shutdown()) for worker in workers if worker.is_running]
    for worker, run in runs.items():
        if not (worker.is_running or worker.is_shutdown):
            run.cancel()
    if stopping:
        log.info("worker.stopping", grace=grace)
    if (await asyncio.wait(runs.values(), timeout=grace + CANCELLATION_GRACE))[1]:
        log.error("worker.abandoned_work")
        return False
    for run in runs.values():
        with suppress(asyncio.CancelledError):
            run.result()
    if stopping:
        log.info("worker.stopped")
    return True


def _worker(client: Client, queue: str, found: Found, plugin: ResiliencePlugin) -> Worker:
    current = settings.current()
    table, is_main = current.worker, queue == current.temporal.task_queue
    restrictions = SandboxRestrictions.default.with_passthrough_modules(*found.passthrough_modules)
    return Worker(
        client,
        task_queue=queue,
        workflows=list(found.workflows.values()) if is_main else [],
        activities=list(found.activities.values()) if is_main else [],
        # Ours comes last, so that it sees the converter and the versioning of the others.
        plugins=[*(each for each in plugins() if each not in client_plugins()), plugin],
        workflow_runner=SandboxedWorkflowRunner(restrictions=restrictions),
        activity_executor=ThreadPoolExecutor(2 * table.concurrency),
        max_concurrent_activities=table.concurrency,
        max_concurrent_local_activities=table.concurrency,
        graceful_shutdown_timeout=timedelta(seconds=table.shutdown_grace),
    )


async def _connect(stop: asyncio.Event) -> Client | None:
    """Wait for Temporal, however long it takes. None if told to stop first."""
    options = connect_options()
    address, warned = options["target_host"], False
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    logs = LoggingConfig(LoggingConfig.default.filter, forwarding)
    runtime = Runtime(telemetry=TelemetryConfig(logging=logs))
    while not stop.is_set():
        try:
            client = await Client.connect(**options, plugins=client_plugins(), runtime=runtime)
            request = DescribeNamespaceRequest(namespace=client.namespace)
            await client.workflow_service.describe_namespace(request)
        except (RuntimeError, RPCError) as error:
            reason = Redacted.of(error).message
            if not is_transient(error):
                raise SetupError(
                    f"Temporal at {address} refused the connection: {reason}"
                ) from None
            if not warned:
                log.warning("worker.waiting_for_temporal", address=address, error=reason)
            warned = True
            await asyncio.sleep(0.5)
        else:
            return client
    return None
