"""`ResiliencePlugin`."""

from dataclasses import replace

from temporalio.client import Client
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import DataConverter, DefaultPayloadConverter
from temporalio.plugin import SimplePlugin
from temporalio.worker import WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from resilience import settings
from resilience.retry.guard import Guard
from resilience.retry.outage import Outages
from resilience.retry.waiting_room import rooms
from resilience.worker.interceptor import ResilienceInterceptor

_DEFAULT_SLOTS = 100


class ResiliencePlugin(SimplePlugin):
    """Pass this to `Client.connect` or to `Worker`, but not to both.

    It checks the settings, sends heartbeats for `@resilient` activities, binds their fields to
    structlog's context, and uses the pydantic converter unless you chose another.
    """

    def __init__(self) -> None:
        settings.current().check(["retry", "postgres"])
        Outages.current()
        super().__init__(
            "resilience",
            data_converter=_with_pydantic,
            interceptors=[ResilienceInterceptor()],
            workflow_runner=_with_passthrough,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        config = super().configure_worker(config)
        for function in config.get("activities", ()):
            if guard := Guard.of(function):
                guard.policy()
        client = config["client"].config(active_config=True)
        if (converter := _with_pydantic(client["data_converter"])) is not client["data_converter"]:
            client["data_converter"], client["plugins"] = converter, []
            config["client"] = Client(**client)
        if not config.get("tuner"):
            slots = config.get("max_concurrent_activities") or _DEFAULT_SLOTS
            threads = getattr(config.get("activity_executor"), "_max_workers", slots)
            rooms[config["task_queue"]][True].slots = slots
            rooms[config["task_queue"]][False].slots = min(slots, threads)
        return config


def _with_pydantic(converter: DataConverter | None) -> DataConverter:
    converter = converter or DataConverter.default
    if converter.payload_converter_class is not DefaultPayloadConverter:
        return converter
    return replace(converter, payload_converter_class=PydanticPayloadConverter)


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
        "pydantic_core",
        "annotated_types",
    )
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*ours))
