"""Runs a worker until it is told to stop."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
import threading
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
from resilience.temporal.connection import connect_options
from resilience.worker.discovery import Found
from resilience.worker.health import Health, serving
from resilience.worker.plugin import ResiliencePlugin

CANCELLATION_GRACE = 4.0
"""How long work that was cancelled at the end of the grace period has to stop."""


async def run_worker(found: Found, stop: asyncio.Event) -> bool:
    """Work until `stop` is set. Returns False if some work would not end."""
    table, health = settings.current().worker, Health(stop)
    set_up_exporters(scraped=table.health_port is not None)
    with (
        serving(health, table.health_host, table.health_port)
        if table.health_port
        else nullcontext()
    ):
        return await _work(found, stop, health)


async def _work(found: Found, stop: asyncio.Event, health: Health) -> bool:
    client = await _connect(ResiliencePlugin(found.jobs.values()), stop)
    if client is None:
        return True
    current = settings.current()
    table = current.worker
    restrictions = SandboxRestrictions.default.with_passthrough_modules(*found.activity_modules)
    worker = health.worker = Worker(
        client,
        task_queue=current.temporal.task_queue,
        workflows=list(found.workflows.values()),
        activities=list(found.activities.values()),
        workflow_runner=SandboxedWorkflowRunner(restrictions=restrictions),
        activity_executor=ThreadPoolExecutor(2 * table.concurrency),
        max_concurrent_activities=table.concurrency,
        max_concurrent_local_activities=table.concurrency,
        graceful_shutdown_timeout=timedelta(seconds=table.shutdown_grace),
    )
    running = asyncio.create_task(worker.run())
    running.add_done_callback(lambda _: stop.set())
    while not (worker.is_running or stop.is_set()):  # the lifespan and the schedules come first
        await asyncio.sleep(0.01)
    if not worker.is_running:
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        return True
    log.info(
        "worker.started",
        task_queue=worker.task_queue,
        jobs=len(found.jobs),
        workflows=len(found.workflows),
        activities=len(found.activities),
    )
    await stop.wait()
    if not running.done():
        log.info("worker.stopping", grace=table.shutdown_grace)
        stopping = asyncio.create_task(worker.shutdown())
        await asyncio.wait([running, stopping], timeout=table.shutdown_grace + CANCELLATION_GRACE)
    if not running.done():
        log.error("worker.abandoned_work")
        return False
    await running
    log.info("worker.stopped")
    return True


async def _connect(plugin: ResiliencePlugin, stop: asyncio.Event) -> Client | None:
    """Wait for Temporal, however long it takes. None if told to stop first."""
    options = connect_options()
    address, warned = options["target_host"], False
    forwarding = LogForwardingConfig(logging.getLogger("temporalio.core"))
    logs = LoggingConfig(LoggingConfig.default.filter, forwarding)
    runtime = Runtime(telemetry=TelemetryConfig(logging=logs))
    plugins = [*options.pop("plugins", ()), plugin]
    while not stop.is_set():
        try:
            client = await Client.connect(**options, plugins=plugins, runtime=runtime)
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


REFUSED = 2


def supervise(count: int) -> int:
    """Run workers until told to stop. One that dies is replaced, unless its settings were refused."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    workers = [_start(index) for index in range(count)]
    while not stop.wait(0.5) and REFUSED not in (worker.poll() for worker in workers):
        for index, worker in enumerate(workers):
            if worker.returncode not in (None, REFUSED):
                log.error("worker.replaced", exit_code=worker.returncode)
                workers[index] = _start(index)
    for worker in workers:
        worker.terminate()
    return max(0 if (code := worker.wait()) == -signal.SIGTERM else abs(code) for worker in workers)


def _start(index: int) -> subprocess.Popen[bytes]:
    environment = dict(os.environ)
    if port := settings.current().worker.health_port:
        environment["RESILIENCE_WORKER__HEALTH_PORT"] = str(port + index)
    return subprocess.Popen([sys.executable, "-m", "resilience", "worker"], env=environment)
