"""How a command begins, and how each error ends it: a message and an exit code."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any
lazy import asyncio

import typer
lazy import structlog
lazy from temporalio.service import RPCError

from resilience.cli.output import print_json, tell
from resilience.errors import JobError, JobFailed, SettingsError, SetupError
from resilience.jobs.status import JobState, JobStatus
lazy from resilience import settings
lazy from resilience.jobs.client.jobs import Jobs
lazy from resilience.policy.faults import is_database_error, is_transient
lazy from resilience.postgres.connecting import configured_url, parameters
lazy from resilience.telemetry.exporters import set_up_exporters
lazy from resilience.telemetry.logging_setup import set_up_logging
lazy from resilience.telemetry.redaction import redact
lazy from resilience.temporal.connection import connect_options

FAILED, REFUSED, UNREACHABLE = 1, 2, 3


def exit_as(status: JobStatus) -> None:
    if status.state in (JobState.FAILED, JobState.CANCELLED):
        raise typer.Exit(FAILED)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Check the settings, and turn any error that is not a bug of ours into an exit."""
    try:
        settings.current().check_all()
        _set_up_logging(settings.current().worker.log_level)
        set_up_exporters()
        yield
    except typer.Exit:
        raise
    except Exception as error:
        if not (explained := explain(error)):
            raise
        code, message = explained
        for line in message.split("\n"):
            tell(line)
        if as_json:
            kind = "Unreachable" if code == UNREACHABLE else type(error).__name__
            print_json({"error": {"type": kind, "message": message}})
        raise typer.Exit(code) from None


def with_jobs(work: Callable[[Jobs], Awaitable[None]], as_json: bool) -> None:
    async def connected() -> None:
        async with Jobs.connect() as jobs:
            await work(jobs)

    with reporting(as_json):
        asyncio.run(connected())


def explain(error: Exception) -> tuple[int, str] | None:
    """The exit code and the message."""
    if isinstance(error, JobFailed):
        return REFUSED if error.error_type == "UnknownJob" else FAILED, str(error)
    if isinstance(error, JobError | SettingsError | SetupError):
        return REFUSED, str(error)

    if not (server := _server_behind(error)):
        return None
    # Temporal's client prints a nest of Rust structures, with the system's own words innermost.
    innermost = re.search(r'Os \{[^}]*message: "([^"]+)"', str(error))
    reason = redact(innermost[1] if innermost else str(error)) or "no answer"
    if is_transient(error):
        return UNREACHABLE, f"{server} can't be reached: {reason}"
    return REFUSED, f"{server} refused: {reason}"


def _server_behind(error: Exception) -> str | None:
    if is_database_error(error):
        given = parameters(configured_url())
        host = given.get("host") or given.get("hostaddr") or "libpq's default host"
        return f"PostgreSQL at {host}" + (f":{given['port']}" if given.get("port") else "")
    if isinstance(error, RPCError) or is_transient(error) or "Failed client connect" in str(error):
        return f"Temporal at {connect_options()['target_host']}"
    return None


def _set_up_logging(level: str) -> None:
    def drop_giving_up(_: object, __: str, event: Any) -> Any:
        if event["event"] == "retry.gave_up":  # `reporting` says the same, with no traceback
            raise structlog.DropEvent
        return event

    set_up_logging(level)
    structlog.configure(processors=[drop_giving_up, *structlog.get_config()["processors"]])
