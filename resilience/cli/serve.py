"""`resilience serve`."""

import signal
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from resilience.errors import SetupError


def serve(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs [api] token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
) -> None:
    """Serve the jobs with http=True, and [api] workflows, over HTTP."""
    from resilience import settings
    from resilience.api import create_app
    from resilience.api.server import listen, run_server
    from resilience.postgres.connecting import configured_url
    from resilience.telemetry.exporters import set_up_exporters
    from resilience.telemetry.logging_setup import set_up_logging

    settings.current().check_all()
    set_up_logging(settings.current().worker.log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again when done
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        configured_url()
        exposed = _exposed()
        set_up_exporters()
        run_server(create_app(exposed), listener)


def _exposed() -> list[Any]:
    from resilience import settings
    from resilience.jobs.definition import Job
    from resilience.worker.discovery import discover

    current, found = settings.current(), discover()
    exposed: list[Any] = [f for f in found.jobs.values() if (job := Job.of(f)) and job.http]
    for name in current.api.workflows:
        if name not in found.workflows:
            problem = f"names {name!r}, but no such workflow is in [worker] modules"
            raise current.refuse(("api", "workflows"), problem)
        exposed.append(found.workflows[name])
    if not exposed:
        raise SetupError("found nothing to serve; give a job http=True, or set [api] workflows")
    return exposed
