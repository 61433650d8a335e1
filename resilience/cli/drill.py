"""`resilience drill`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, cast
lazy import asyncio
lazy import random

import typer

from resilience.cli.inputs import read_inputs
from resilience.cli.output import AsJson, printable
from resilience.errors import SetupError
lazy from resilience import settings
lazy from resilience.drill import Drill, Timeline
lazy from resilience.settings.tables import RetryTable
lazy from resilience.telemetry.logging_setup import set_up_logging


def drill(
    job: Annotated[str, typer.Argument(help="The name of a job, a unit or a workflow.")],
    inputs: Annotated[
        Path, typer.Option(metavar="FILE", help="A JSON Lines file. Each line runs one job.")
    ],
    local: Annotated[
        bool, typer.Option("--local", help="Start temporary servers to break. Required.")
    ] = False,
    setup: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE|COMMAND", help="SQL or a command that makes your tables. Repeatable."
        ),
    ] = None,
    check: Annotated[
        list[str] | None,
        typer.Option(metavar="SQL", help="Must return true, or no rows, at the end. Repeatable."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Fixes the order of the faults.")] = None,
    patience: Annotated[
        int, typer.Option(min=1, help="Give up when no job has ended for this many seconds.")
    ] = 60,
    as_json: AsJson = False,
) -> None:
    """Run a job while PostgreSQL, its connections and the worker break under it."""
    if not local:
        raise SetupError(
            "a drill crashes its servers, so it never uses the configured ones; "
            "add --local, and it starts its own"
        )
    # `[retry]` may name the user's code, which only the worker, behind its fence, may import.
    settings.configure(retry=cast(Any, RetryTable()))
    settings.current().check_all()
    set_up_logging("warning")
    lines = {line.number: line.json for line in read_inputs(inputs)}
    if not lines:
        raise SetupError(f"{inputs}: has no inputs; write one JSON value on each line")
    seed = random.randrange(10_000) if seed is None else seed
    timeline = Timeline(sys.stderr if as_json else sys.stdout)
    verdict = asyncio.run(Drill(job, lines, seed, setup or (), check or (), patience).run(timeline))
    if as_json:
        entries = [asdict(entry) for entry in timeline.entries]
        print(
            json.dumps({"passed": verdict.passed, **asdict(verdict), "timeline": entries}, indent=2)
        )
    else:
        print("", *map(printable, verdict.lines()), sep="\n")
    raise typer.Exit(0 if verdict.passed else 1)
