"""A page of the list, and the cursor that leads to the next."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel, Field

from resilience.errors import InvalidInput
from resilience.jobs.status import JobState, JobStatus
from resilience.jobs.submission import checked_id

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


class PageQuery(BaseModel):
    name: str | None = None
    state: JobState | None = None
    limit: int = Field(50, ge=1, le=200)
    cursor: str | None = Field(None, description="The `next_cursor` of the page before.")


@dataclass(frozen=True)
class JobPage:
    jobs: list[JobStatus]
    next_cursor: str | None


def cursor_after(status: JobStatus) -> str:
    text = f"{(status.created_at - _EPOCH) // _TICK} {status.id}"
    return urlsafe_b64encode(text.encode()).decode().rstrip("=")


def position(cursor: str) -> tuple[datetime, str]:
    try:
        ticks, id = urlsafe_b64decode(f"{cursor}==").decode().split(" ", 1)
        return _EPOCH + int(ticks) * _TICK, checked_id(id)
    except (ValueError, OverflowError):
        raise InvalidInput("cursor should be the next_cursor of an earlier page") from None
