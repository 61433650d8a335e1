"""What can be known about a job."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class JobState(StrEnum):
    CREATED = "CREATED"
    QUEUED = "QUEUED"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELLED = "CANCELLED"

    @property
    def is_final(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True)
class Progress:
    done: float
    total: float | None = None
    message: str = ""


@dataclass(frozen=True)
class MapProgress:
    total: int
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Failure:
    type: str
    message: str


@dataclass(frozen=True)
class JobStatus:
    id: str
    name: str
    state: JobState
    created_at: datetime
    finished_at: datetime | None = None
    result: Any = None
    """As plain JSON values. A handle's `result` is typed."""
    error: Failure | None = None
    step: str | None = None
    attempt: int | None = None
    progress: Progress | None = None
    bookmarks: tuple[str, ...] = ()
    """Those that the workflow waits at."""
    problem: str | None = None
    """Why the job is not getting on, if something holds it up."""
