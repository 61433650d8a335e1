"""Reads a JSON Lines file of inputs, one line at a time."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NoReturn

from resilience.errors import SetupError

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
