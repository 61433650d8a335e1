"""The options and the id that a job is started with."""

import time
import uuid
from dataclasses import dataclass
from datetime import datetime
from hashlib import blake2b
from typing import Self, TypedDict, cast

from temporalio.common import Priority

from resilience._internal.durations import DurationLike, seconds
from resilience.errors import InvalidInput

MAX_ID = 255
MAX_ID_BYTES = 1000
"""Temporal's limit, for an id and for a name."""
MAX_FAIRNESS_BYTES = 64
PRIORITIES = range(1, 6)


class ChildOptions(TypedDict, total=False):
    """What every way to start a job takes. `priority` is from 1, the most urgent, to 5."""

    id: str | None
    priority: int | None


class RunOptions(ChildOptions, total=False):
    """What `run` and `enqueue` take. The job starts after `delay`, or `at` a moment."""

    delay: DurationLike | None
    at: datetime | None


@dataclass(frozen=True)
class StartOptions:
    """Where and when a job starts, and its place in a backlog. None leaves it to the default."""

    task_queue: str | None = None
    priority: int | None = None
    fairness: str | None = None
    delay: float = 0

    @classmethod
    def of_workflow(cls, task_queue: str, priority_key: int, fairness_key: str) -> Self:
        return cls(task_queue, priority_key or None, fairness_key or None)

    @property
    def temporal_priority(self) -> Priority:
        return Priority(self.priority, self.fairness)


def refuse_unknown(given: RunOptions | ChildOptions, known: type) -> None:
    for name in given.keys() - known.__annotations__.keys():
        raise TypeError(f"{name} is not an option; choose from {', '.join(known.__annotations__)}")


def checked_priority(priority: object) -> int | None:
    is_number = isinstance(priority, int) and not isinstance(priority, bool)
    if priority is None or (is_number and priority in PRIORITIES):
        return cast(int | None, priority)
    raise InvalidInput("priority should be a whole number from 1, the most urgent, to 5")


def checked_delay(delay: object, at: object) -> float:
    """Seconds from now. A moment that has passed means now."""
    if at is None:
        try:
            return seconds(delay or 0)
        except ValueError as error:
            raise InvalidInput(f"delay {error}") from None
    if delay is not None:
        raise InvalidInput("give either delay or at, but not both")
    if not isinstance(at, datetime) or at.utcoffset() is None:
        raise InvalidInput("at should be a datetime with a time zone")
    try:
        return seconds(max(at.timestamp() - time.time(), 0))
    except ValueError:
        raise InvalidInput("at is too far in the future") from None


def fairness_key(text: str) -> str:
    """The text itself if Temporal takes it, and otherwise its digest."""
    data = text.encode(errors="surrogatepass")
    fits = len(data) <= MAX_FAIRNESS_BYTES and text.isprintable()
    return text if fits else blake2b(data, digest_size=16).hexdigest()


def new_id(name: str, random: uuid.UUID | None = None) -> str:
    return f"{name[:100]}-{(random or uuid.uuid4()).hex}"


def checked_id(id: object, what: str = "a job's id") -> str:
    if not (isinstance(id, str) and 0 < len(id) <= MAX_ID and id.isprintable()):
        raise InvalidInput(f"{what} should be 1 to {MAX_ID} printable characters")
    return id


def startable_id(id: object, what: str = "a job's id", *, reserve: int = 0) -> str:
    """An id or a name that Temporal will take, even with `reserve` more bytes added to it."""
    text = checked_id(id, what)
    if (size := len(text.encode())) > (limit := MAX_ID_BYTES - reserve):
        raise InvalidInput(f"{what} is {size:,} bytes of UTF-8, and the limit is {limit:,}")
    return text
