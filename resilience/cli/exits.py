"""How a command begins, and how each error ends it: a message and an exit code."""

import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import typer

from resilience.cli.output import print_json, tell
from resilience.errors import JobError, JobFailed, SettingsError, SetupError
from resilience.jobs.status import JobState, JobStatus

if TYPE_CHECKING:
    from resilience.jobs.client.jobs import Jobs

FAILED, REFUSED, UNREACHABLE = 1, 2, 3


def exit_as(status: JobStatus) -> None:
    if status.state in (JobState.FAILED, JobState.CANCELLED):
        raise typer.Exit(FAILED)


@contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Check the settings, and turn any error that is not a bug of ours into an exit."""
    from resilience import settings
    from resilience.telemetry.exporters import set_up_exporters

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
    import asyncio

    from resilience.jobs.client.jobs import Jobs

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

    from resilience.policy.faults import is_transient
    from resilience.telemetry.redaction import redact

    if not (server := _server_behind(error)):
        return None
    # Temporal's client prints a nest of Rust structures, with the system's own words innermost.
    innermost = re.search(r'Os \{[^}]*message: "([^"]+)"', str(error))
    reason = redact(innermost[1] if innermost else str(error)) or "no answer"
    if is_transient(error):
        return UNREACHABLE, f"{server} can't be reached: {reason}"
    return REFUSED, f"{server} refused: {reason}"


def _server_behind(error: Exception) -> str | None:
    from temporalio.service import RPCError

    from resilience.policy.faults import is_database_error, is_transient
    from resilience.postgres.connecting import configured_url, parameters
    from resilience.temporal.connection import connect_options

    if is_database_error(error):
        given = parameters(configured_url())
        host = given.get("host") or given.get("hostaddr") or "libpq's default host"
        return f"PostgreSQL at {host}" + (f":{given['port']}" if given.get("port") else "")
    if isinstance(error, RPCError) or is_transient(error) or "Failed client connect" in str(error):
        return f"Temporal at {connect_options()['target_host']}"
    return None


def _set_up_logging(level: str) -> None:
    import structlog

    from resilience.telemetry.logging_setup import set_up_logging

    def drop_giving_up(_: object, __: str, event: Any) -> Any:
        if event["event"] == "retry.gave_up":  # `reporting` says the same, with no traceback
            raise structlog.DropEvent
        return event

    set_up_logging(level)
    structlog.configure(processors=[drop_giving_up, *structlog.get_config()["processors"]])
