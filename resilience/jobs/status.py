"""What can be known about a job."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class JobState(StrEnum):
    """The stage of its life that a job is at."""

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
    """What a job last gave to `context.progress`."""

    done: float
    total: float | None = None
    message: str = ""


@dataclass(frozen=True)
class MapProgress:
    """How many of a map's items there are, and how many have ended each way."""

    total: int
    succeeded: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Failure:
    """An error's type and its redacted message."""

    type: str
    message: str


@dataclass(frozen=True)
class JobStatus:
    """What `status` returns."""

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
    retried_as: str | None = None
    """The id of the job that `retry` started in place of this one."""
    parent_id: str | None = None
    """The workflow that it is a child of."""
