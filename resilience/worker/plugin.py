"""`ResiliencePlugin`."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from temporalio.client import Client, ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.worker import ReplayerConfig, Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from resilience import settings
from resilience.errors import SetupError
from resilience.jobs.definition import Job, defined
from resilience.jobs.runtime.catalog import Catalog
from resilience.retry.decorator import parts_of
from resilience.telemetry.tracing import with_temporal_tracing
from resilience.temporal.activity_host import check_activity
from resilience.temporal.connection import PLUGIN_NAME
from resilience.temporal.converter import with_pydantic_support
from resilience.worker.interceptor import ResilienceInterceptor
from resilience.worker.lifespan import Lifespan
from resilience.worker.runtime import WorkerRuntime, our_workflows


class ResiliencePlugin(SimplePlugin):
    """Lets a worker of your own run jobs. Pass it to `Client.connect` or `Worker`, but not both.

    The worker then runs `jobs` (by default, every `@job` that has been imported), units,
    schedules and its task queue's outbox. It binds the fields of `@resilient` activities to
    structlog's context, and lets the default payload converter carry pydantic models too.
    """

    def __init__(self, jobs: Iterable[Callable[..., Any]] | None = None) -> None:
        settings.current().check(
            ["retry", "postgres", "resources", "temporal", "worker", "jobs", "units", "schedules"]
        )
        self._jobs = None if jobs is None else [_job_of(function) for function in jobs]
        self._queues: dict[str, str] = {}
        self._lifespans = WeakKeyDictionary[asyncio.AbstractEventLoop, Lifespan]()
        super().__init__(
            PLUGIN_NAME, data_converter=with_pydantic_support, workflow_runner=_with_passthrough
        )

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        config = super().configure_client(config)
        config["interceptors"] = with_temporal_tracing(config["interceptors"])
        return config

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if self not in config["client"].config()["plugins"]:  # it was given to the worker alone
            options = self.configure_client(config["client"].config(active_config=True))
            options["plugins"] = []
            config["client"] = Client(**options)
        config = super().configure_worker(config)
        if self._jobs is None and self._definitions:
            _refuse_half_a_queue(config)
        runtime = WorkerRuntime(self._definitions, config)
        for parts in filter(None, map(parts_of, config.get("activities", ()))):
            check_activity(runtime.state, *parts)
        for schedule in runtime.schedules:
            if self._queues.setdefault(schedule.name, schedule.task_queue) != schedule.task_queue:
                raise SetupError(
                    f"the schedule {schedule.name} would fire on two task queues; set [temporal] "
                    "task_queue, and give each worker a ResiliencePlugin(jobs=[...]) of its own"
                )
        runtime.register(config)
        interceptor = ResilienceInterceptor(runtime, config["client"].data_converter)
        config["interceptors"] = [*config.get("interceptors", ()), interceptor]
        return config

    def configure_replayer(self, config: ReplayerConfig) -> ReplayerConfig:
        config = super().configure_replayer(config)
        names = Catalog(self._definitions, settings.current().units).names
        config["workflows"] = [*config.get("workflows", ()), *our_workflows(names)]
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        config = worker.config(active_config=True)
        *_, ours = (
            each for each in config["interceptors"] if isinstance(each, ResilienceInterceptor)
        )
        lifespan = self._lifespans.setdefault(asyncio.get_running_loop(), Lifespan())
        async with ours.runtime.running(worker, config["client"], lifespan):
            await next(worker)

    @property
    def _definitions(self) -> list[Job]:
        return list(defined.values()) if self._jobs is None else self._jobs


def _refuse_half_a_queue(config: WorkerConfig) -> None:
    """Jobs would make the worker poll for the other kind of task too, and fail those it lacks."""
    has_workflows, has_activities = bool(config.get("workflows")), bool(config.get("activities"))
    if has_workflows != has_activities and not config.get("no_remote_activities"):
        has, lacks = ("workflows", "activities") if has_workflows else ("activities", "workflows")
        raise SetupError(
            f"the worker on {config['task_queue']} has {has} but no {lacks}, and jobs need both. "
            f"If other workers run this queue's {lacks}, pass ResiliencePlugin(jobs=[]) here, and "
            "run the jobs on a queue of their own. If none does, name the jobs: "
            "ResiliencePlugin(jobs=[...])"
        )


def _job_of(function: Callable[..., Any]) -> Job:
    if job := Job.of(function):
        return job
    raise TypeError(f"{function!r} is not a @job")


def _with_passthrough(runner: WorkflowRunner | None) -> WorkflowRunner:
    """These libraries either fail in the sandbox, or must not be loaded twice."""
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    ours = (
        "resilience",
        "psycopg",
        "psycopg_binary",
        "structlog",
        "opentelemetry",
        "pydantic_core",
        "annotated_types",
    )
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*ours))
