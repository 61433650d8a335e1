"""What can be known about a job."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any


class JobState(StrEnum):
    """The stage of its life that a job is at."""

    CREATED = "CREATED"
    """It has been enqueued, and no worker has taken its row yet."""
    QUEUED = "QUEUED"
    """Temporal has it, and it waits for its time or for a worker."""
    RUNNING = "RUNNING"
    """It has begun. It may be between attempts, or waiting for something."""
    SUCCEEDED = "SUCCEEDED"
    """It has a result."""
    FAILED = "FAILED"
    """It has failed for good."""
    CANCELLED = "CANCELLED"
    """It was cancelled before it could succeed."""

    @property
    def is_final(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True)
class Progress:
    """What a job last gave to `context.progress`."""

    done: float
    """How much has been done."""
    total: float | None = None
    """How much there is to do, if that is known."""
    message: str = ""
    """Up to 200 characters."""


@dataclass(frozen=True)
class MapProgress:
    """How many of a map's items there are, and how many have ended each way."""

    total: int
    """All the items."""
    succeeded: int = 0
    """Those that have a result."""
    failed: int = 0
    """Those that have failed for good."""


@dataclass(frozen=True)
class Failure:
    """An error's type and its redacted message."""

    type: str
    """The name of the error's class."""
    message: str
    """Its message, with arguments and secrets taken out."""


@dataclass(frozen=True)
class JobStatus:
    """What `status` returns."""

    id: str
    """The job's id."""
    name: str
    """The name of the job, unit or workflow."""
    state: JobState
    """How far it has come."""
    created_at: datetime
    """When it was started or enqueued. While Temporal has its workflow, when that began."""
    finished_at: datetime | None = None
    """When it ended."""
    result: Any = None
    """Its result as plain JSON values. A handle's `result` gives it with its type."""
    error: Failure | None = None
    """What it failed with."""
    step: str | None = None
    """The step that it is at."""
    attempt: int | None = None
    """The number of its latest attempt."""
    progress: Progress | None = None
    """What it last gave to `context.progress`."""
    bookmarks: tuple[str, ...] = ()
    """The bookmarks that the workflow waits at."""
    problem: str | None = None
    """Why the job is not getting on, if something holds it up."""
    retried_as: str | None = None
    """The id of the job that `retry` started in place of this one."""
    parent_id: str | None = None
    """The workflow that it is a child of."""
