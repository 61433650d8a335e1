"""What the commands print."""

import json
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
lazy from pydantic_core import to_json

from resilience.jobs.status import Progress

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def printable(text: object) -> str:
    """Text with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def print_rows(rows: Sequence[Sequence[object]]) -> None:
    """Print aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 48) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def print_json(value: object) -> None:
    """In ASCII, which a terminal can't act on. NaN and infinity, which JSON lacks, become text."""
    print(json.dumps(json.loads(to_json(value, inf_nan_mode="strings")), indent=2))


def describe_progress(progress: Progress) -> str:
    total = f"/{progress.total:.12g}" if progress.total else ""
    return f"{progress.done:.12g}{total} {progress.message}".rstrip()


def tell(text: object) -> None:
    """A line for the person, on stderr, so that stdout holds only the answer."""
    print(printable(text), file=sys.stderr, flush=True)
