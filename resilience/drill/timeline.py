"""What happened and when, shown as it happens."""

from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, TextIO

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
