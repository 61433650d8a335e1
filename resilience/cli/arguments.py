"""Arguments that several commands take."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from resilience.errors import InvalidInput

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
Json = Annotated[str | None, typer.Argument(metavar="[JSON]", help="JSON, @file, or - for stdin.")]
Delay = Annotated[
    str | None, typer.Option(metavar="DURATION", help='Not before this long, such as "10m".')
]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress, then print the result.")]


def read_json(argument: str | None) -> str | None:
    """The text that a `Json` argument stands for."""
    from resilience.jobs.messages import MAX_JSON

    if argument is None or not (argument == "-" or argument.startswith("@")):
        return argument
    source = "stdin" if argument == "-" else argument[1:]
    try:
        with sys.stdin.buffer if argument == "-" else Path(source).open("rb") as file:
            data = file.read(MAX_JSON + 1)
        if len(data) > MAX_JSON:
            raise InvalidInput(f"{source}: is over the limit of {MAX_JSON:,} bytes")
        return data.decode("utf-8-sig").strip()
    except OSError as error:
        raise InvalidInput(f"{source}: can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{source}: is not UTF-8 text; save it as UTF-8") from None


def read_delay(argument: str | None) -> float:
    from resilience._internal.durations import seconds

    try:
        return seconds(argument or 0)
    except ValueError as error:
        raise InvalidInput(f"--delay {error}") from None
