"""The arguments that several commands take, and the files of JSON that they read."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from resilience.errors import InvalidInput, SetupError
lazy from resilience._internal.durations import seconds
lazy from resilience.jobs.client.listing import moment_of
lazy from resilience.jobs.messages import MAX_JSON

Id = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
Json = Annotated[str | None, typer.Argument(metavar="[JSON]", help="JSON, @file, or - for stdin.")]
Delay = Annotated[
    str | None, typer.Option(metavar="DURATION", help='Not before this long, such as "10m".')
]
Since = Annotated[
    str | None,
    typer.Option(metavar="TIME", help='Only jobs created since then: "1d" ago, or "2027-03-01".'),
]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress, then print the result.")]


def read_json(argument: str | None) -> str | None:
    """The text that a `Json` argument stands for."""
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
    try:
        return seconds(argument or 0)
    except ValueError as error:
        raise InvalidInput(f"--delay {error}") from None


def read_moment(argument: str | None, option: str) -> datetime | None:
    """A time with no offset is in this machine's zone, as `list` shows it."""
    try:
        return None if argument is None else datetime.fromisoformat(argument.strip()).astimezone()
    except ValueError, OverflowError:
        raise InvalidInput(f'{option} should be a time, such as "2027-03-01 08:00"') from None


def read_past(argument: str | None, option: str) -> datetime | None:
    for read in (read_moment, moment_of):
        with suppress(InvalidInput):
            return read(argument, option)
    raise InvalidInput(
        f'{option} should be a duration or a time, such as "1d" or "2027-03-01 08:00"'
    )


MAX_LINE = 4 * 2**20


@dataclass(frozen=True)
class InputLine:
    """One line of a file of inputs."""

    number: int
    json: str
    """As it was written, so that a decimal keeps all its digits."""


def read_inputs(path: Path) -> Iterator[InputLine]:
    """Each line that is not blank. An error names its line, but never quotes it."""
    try:
        with path.open("rb") as file:
            for number in count(1):
                if not (line := file.readline(MAX_LINE + 1)):
                    return
                try:
                    text = _checked(line)
                except ValueError as problem:
                    raise SetupError(f"{path}: line {number} {problem}") from None
                if text:
                    yield InputLine(number, text)
    except OSError as error:
        raise SetupError(f"{path}: can't be read: {error.strerror}") from None


def _checked(line: bytes) -> str:
    if len(line) > MAX_LINE:
        raise ValueError(f"is longer than {MAX_LINE >> 20} MiB")
    try:
        if text := line.decode("utf-8-sig").rstrip():
            json.loads(text, parse_int=str, parse_constant=_refuse_constant)
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"is not JSON: {error.msg} (column {error.colno}); write one value on each line"
        ) from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    return text.lstrip()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"is not JSON, which has no {name}")
