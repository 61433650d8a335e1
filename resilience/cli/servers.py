"""The commands that keep running: `worker` and `serve`."""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from typing import Annotated, Any
lazy import asyncio

import typer

from resilience.errors import SetupError
lazy from resilience import settings
lazy from resilience._internal.credentials import hide_secrets
lazy from resilience.api import create_app
lazy from resilience.api.server import listen, run_server
lazy from resilience.devserver.stack import LocalStack
lazy from resilience.jobs.definition import Job
lazy from resilience.postgres.connecting import configured_url
lazy from resilience.settings.sources import LOCAL_FOLDER
lazy from resilience.telemetry.exporters import set_up_exporters
lazy from resilience.telemetry.logging_setup import set_up_logging
lazy from resilience.worker.discovery import Found, discover
lazy from resilience.worker.runner import run_worker
lazy from resilience.worker.supervising import Children


def worker(
    local: Annotated[
        bool, typer.Option("--local", help="Also run Temporal and PostgreSQL, in .resilience/.")
    ] = False,
    local_temporal: Annotated[
        bool,
        typer.Option("--local-temporal", help="Also run Temporal, and keep your own PostgreSQL."),
    ] = False,
    processes: Annotated[
        int,
        typer.Option(min=1, max=256, help="How many workers to run, such as one for each core."),
    ] = 1,
    queues: Annotated[
        list[str] | None,
        typer.Option(
            "--queue", metavar="NAME", help="Serve only this task queue. Can be repeated."
        ),
    ] = None,
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when the code or the settings change.")
    ] = False,
) -> None:
    """Run the jobs, workflows and activities in [worker] modules."""
    settings.current().check_all()
    set_up_logging(settings.current().worker.log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # until the worker takes it over
    with ExitStack() as cleanup:
        if local or local_temporal:
            _start_local_stack(cleanup, with_postgres=local)
        if reload or processes > 1:
            children = Children(processes, [f"--queue={queue}" for queue in queues or ()])
            raise typer.Exit(children.keep_reloading() if reload else children.keep_running())
        found = discover()
        if not (found.startable or found.activities):
            modules = ", ".join(settings.current().worker.modules)
            raise SetupError(f"found nothing to run in {modules}; set [worker] modules")
        asyncio.run(_work(found, found.queues(queues or ()), cleanup))


def _start_local_stack(cleanup: ExitStack, *, with_postgres: bool) -> None:
    stack = cleanup.enter_context(LocalStack(LOCAL_FOLDER, with_postgres=with_postgres))
    settings.use_local_stack(stack.settings)
    os.environ["RESILIENCE_TEMPORAL__ADDRESS"] = stack.temporal.address
    print(f"Temporal    {stack.temporal.address}\nWeb UI      {stack.temporal.ui_url}", flush=True)
    if with_postgres:
        url = os.environ["RESILIENCE_POSTGRES__URL"] = stack.postgres.url
        print(f"PostgreSQL  {hide_secrets(url)} (in full: {LOCAL_FOLDER}/stack.json)", flush=True)


async def _work(found: Found, queues: list[str], cleanup: ExitStack) -> None:
    def abandon() -> None:
        cleanup.close()
        os._exit(1)  # an ordinary exit would wait for the threads and tasks that won't stop

    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    loop.add_signal_handler(signal.SIGINT, lambda: abandon() if stop.is_set() else stop.set())
    if not await run_worker(found, queues, stop):
        abandon()


def serve(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs [api] token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
) -> None:
    """Serve the jobs with http=True, and [api] workflows, over HTTP."""
    settings.current().check_all()
    set_up_logging(settings.current().worker.log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn raises it again when done
    with listen(host, port) as listener, suppress(KeyboardInterrupt):
        configured_url()
        exposed = _exposed()
        set_up_exporters()
        run_server(create_app(exposed), listener)


def _exposed() -> list[Any]:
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
