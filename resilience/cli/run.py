"""`resilience run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from resilience.cli.arguments import Delay, Json, Wait, read_delay, read_json
from resilience.cli.exits import reporting, with_jobs
from resilience.cli.output import AsJson
from resilience.errors import InvalidInput

if TYPE_CHECKING:
    from resilience.jobs.client.jobs import Jobs


def run(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A job or a workflow.")],
    input: Json = None,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="An id starts one job, however often.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run it for each line of JSON, and wait.")
    ] = None,
    delay: Delay = None,
    wait: Wait = False,
    as_json: AsJson = False,
) -> None:
    """Start a job, and print its id or wait for its result."""
    from resilience.cli.following import report_start
    from resilience.cli.targets import target_named
    from resilience.jobs.request import NO_INPUT, RawJson

    with reporting(as_json):  # outside the event loop, which a module's own code may not expect
        target = target_named(name)
        if inputs and (input is not None or delay):
            raise InvalidInput("--inputs takes neither a JSON argument nor --delay")
    if inputs:
        from resilience.cli.following import run_each

        with_jobs(lambda jobs: run_each(jobs, target, inputs, id, as_json), as_json)
        return
    with reporting(as_json):
        json = target.checked(read_json(input))
        value, wait_for = NO_INPUT if json is None else RawJson(json), read_delay(delay)

    async def start(jobs: "Jobs") -> None:
        handle = await jobs.run(target, value, id=id, delay=wait_for)
        await report_start(jobs, handle.id, wait=wait, as_json=as_json)

    with_jobs(start, as_json)
