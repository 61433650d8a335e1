"""What happened in a drill, shown as it happens, and how it turned out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, Self, TextIO

import psycopg
from rich.console import Console

Kind = Literal["step", "fault", "retry", "log", "succeeded", "failed"]

_STYLES = {"step": "bold", "fault": "red", "retry": "yellow", "succeeded": "green", "failed": "red"}
_SHOWN = ("workflow_id", "attempt", "delay", "lock", "duration", "error_type", "error")


@dataclass(frozen=True)
class Entry:
    """One event of a drill."""

    at: float
    kind: Kind
    text: str


class Timeline:
    """A drill's events, in order."""

    def __init__(self, show_on: TextIO | None = None) -> None:
        self.entries: list[Entry] = []
        self._began = monotonic()
        self._console = Console(
            file=show_on, quiet=not show_on, highlight=False, markup=False, emoji=False
        )

    def add(self, kind: Kind, text: str) -> None:
        text = "".join(c if c.isprintable() else " " for c in text)
        entry = Entry(round(monotonic() - self._began, 2), kind, text)
        self.entries.append(entry)
        line = f"{entry.at:5.1f}s  {kind:9}  {text}"
        self._console.print(line, style=_STYLES.get(kind), soft_wrap=True)

    def add_event(self, event: Mapping[str, Any]) -> None:
        """Add a line of a worker's log."""
        fields = (f"{key}={str(event[key])[:70]}" for key in _SHOWN if key in event)
        kind: Kind = "retry" if event["event"] == "retry.scheduled" else "log"
        self.add(kind, " ".join([str(event["event"])[:120], *fields]))

    def count(self, kind: Kind) -> int:
        return sum(entry.kind == kind for entry in self.entries)


ROWS_SHOWN = 5


@dataclass(frozen=True)
class Outcome:
    """How one of a drill's jobs ended."""

    id: str
    line: int
    state: Literal["succeeded", "failed", "unfinished"]
    error: str | None = None


@dataclass(frozen=True)
class Check:
    """A user's SQL check, and its result."""

    sql: str
    passed: bool
    problem: str | None

    @classmethod
    def run(cls, url: str, sql: str) -> Self:
        """It passes if the query returns true, or no rows."""
        problem = _problem(url, sql)
        return cls(sql, problem is None, problem)


def _problem(url: str, sql: str) -> str | None:
    options = "-c default_transaction_read_only=on -c statement_timeout=60s"
    try:
        with psycopg.connect(url, options=options) as connection:
            # A prepared statement is a single one, so no second result goes unread.
            cursor = connection.execute(sql.encode(), prepare=True)
            if cursor.description is None:
                return "is not a query"
            wrong = [row for row in cursor if not (row and all(value is True for value in row))]
    except psycopg.Error as error:
        return f"could not run: {error.diag.message_primary or error}"
    if not wrong:
        return None
    shown = ", ".join(f"({', '.join(map(_format, row))})" for row in wrong[:ROWS_SHOWN])
    more = len(wrong) - ROWS_SHOWN
    return f"returned {shown}" + (f" and {more} more" if more > 0 else "")


def _format(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)[:100]


@dataclass(frozen=True)
class Verdict:
    """A drill's report."""

    job: str
    seed: int
    faults: list[str]
    """Those that struck work in running, in order."""
    missed: list[str]
    retries: int
    jobs: list[Outcome]
    checks: list[Check]

    @property
    def passed(self) -> bool:
        succeeded = all(job.state == "succeeded" for job in self.jobs)
        return succeeded and all(check.passed for check in self.checks)

    def lines(self) -> Iterator[str]:
        yield f"faults   {', '.join(self.faults) or 'none'}"
        if self.missed:
            yield f"not run  {', '.join(self.missed)}: no job was left with a write to interrupt"
        unwell = [job for job in self.jobs if job.state != "succeeded"]
        succeeded = len(self.jobs) - len(unwell)
        yield f"jobs     {succeeded} of {len(self.jobs)} succeeded; retries: {self.retries}"
        for job in unwell:
            yield f"         line {job.line}: {job.error}"
        for check in self.checks:
            yield f"check    {'passed' if check.passed else 'FAILED'}: {' '.join(check.sql.split())}"
            if check.problem:
                yield f"         {check.problem}"
        if not self.checks:
            yield "check    none, so a double write would go unseen; add --check SQL"
        word = "PASSED" if self.passed else "FAILED"
        yield f"{word}   {self.job}, under {len(self.faults)} of the faults (--seed {self.seed})"
