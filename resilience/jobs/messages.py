"""What our workflows store in Temporal. Running jobs hold these, so fields are only ever added.

Everything travels as raw JSON, so it is the same under any payload converter.
"""

from base64 import urlsafe_b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import from_json
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from resilience._internal.codec import Codec, codec_for
from resilience.errors import InvalidInput, UnreadablePayload
from resilience.jobs.status import Failure, Progress
from resilience.telemetry.redaction import describe_error

MAX_JSON = 2**20
"""Of an input or a result. Temporal's own limit is twice this, and going over it wedges a job."""

MAX_PAYLOAD = 2**19
"""Of what a bookmark is resumed with."""

MAX_CHECKPOINT = 2**16

MAX_CRASHES = 3
"""How many workers a job or a map item may lose."""
SUSPECT_AFTER = 2
"""Work that has lost this many is a suspect. Suspects run one at a time, so none kills another."""

BEGIN = "resilience.begin"
STEP = "resilience.step"
ROWS, RUN_ROWS = "resilience.rows", "resilience.run_rows"
"""The workflow and the activity of batched jobs."""
GIVE_UP = "resilience.give_up"
SCHEDULED_WORKFLOW = "resilience.schedule"
"""Stands between a schedule and a user's own workflow."""
DETACHED = "resilience.detached"
RESUME = "resilience.resume."
LINEAGE_MEMO = "resilience.lineage"
BOOKMARKS_MEMO = "resilience.bookmarks"
PROGRESS_MEMO = "resilience.progress"
PROBLEM_MEMO = "resilience.problem"
RESULTS_MEMO = "resilience.results"
FINGERPRINT_MEMO = "resilience.fingerprint"
"""On each run of a schedule that is ours."""
TIMETABLE_MEMO = "resilience.timetable"
"""On each run of a schedule that was made at run time."""
_KIND = "resilience"


@dataclass(frozen=True)
class Lineage:
    """What a job inherits from the one that it retries or continues."""

    root: str
    began: float
    retries: int = 0
    done: tuple[str, ...] = ()
    """The steps that have succeeded."""
    attempt: int = 1
    """Of the first step that has not."""
    schedule: str | None = None
    scheduled_at: datetime | None = None
    inputs: dict[str, str] = field(default_factory=dict)
    """By step: the input with its generated defaults filled in, so that every attempt shares them."""
    elapsed: float = 0
    crashes: int = 0
    """These two are of the current step, up to when the workflow continued as new."""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """By step, as JSON."""
    timetable: str | None = None
    """For a schedule that no worker need declare: its keys as JSON, or nothing if made by hand."""


@dataclass(frozen=True)
class Step:
    """One job of a plan."""

    id: str
    job: str
    timeout: float
    most_crashes: int
    stops_unit: bool = True
    task_queue: str | None = None
    priority: int | None = None
    fairness: str | None = None
    """These three are the job's own, for a workflow that was started without them."""
    has_hook: bool = False


@dataclass(frozen=True)
class Plan:
    """What is left to do, as the worker that began the job saw it."""

    steps: list[Step] = field(default_factory=list)
    is_unit: bool = False
    retry_in: float | None = None
    """Set if attempt 1 was made on the spot, and failed."""
    workflow: str | None = None
    """A user's workflow to run, in place of steps."""
    superseded: bool = False
    """Only in histories of release 0.1.0: a later firing will do this one's work."""
    inputs: dict[str, str] = field(default_factory=dict)
    """To add to `Lineage.inputs`."""
    error: Failure | None = None
    """Goes with `retry_in`."""
    wait: float = 0
    """Set if attempt 1 was made on the spot, and raised `RetryLater`."""
    checkpoint: str | None = None
    """What that attempt got to."""


@dataclass(frozen=True)
class Request:
    """For an attempt at one step, or with no step, for the plan."""

    name: str
    lineage: Lineage
    step: Step | None = None
    attempt: int = 1
    elapsed: float = 0
    may_run: bool = False
    largest_result: int = MAX_JSON
    is_continued: bool = False
    omits_previous: bool = False
    """The schedule's previous result did not fit beside the input."""


@dataclass(frozen=True)
class Detached:
    """News of an activity that Temporal has timed out. Its result, or `NOTHING`, comes with it.

    With no field but its id, and no result, the activity did not run its body to the end.
    """

    activity_id: str
    next_in: float | None = None
    """Set while it still runs: the seconds until it signals again."""
    error: Failure | None = None
    retry_in: float | None = None
    checkpoint: str | None = None


@dataclass(frozen=True)
class Lost:
    """Work that has failed for good with no attempt left alive to call `on_give_up`."""

    job: str
    id: str
    attempt: int
    message: str


@dataclass(frozen=True)
class Resumption:
    """A payload for a bookmark."""

    payload: str
    at: float
    delayed: bool
    classes: tuple[str, ...] = ()
    """The names of the payload's types that JSON does not have, its own first."""


def read_lineage(json: str | None, id: str, created_at: datetime) -> Lineage:
    """A job that has none stored is its own root."""
    if json is None:
        return Lineage(id, created_at.timestamp())
    lineage: Lineage = codec_for(Lineage).decode(json)
    return lineage


def retry_in(error: BaseException | None) -> float | None:
    """The delay that a failed attempt asks for, if it is to be retried."""
    asked = _first_detail(error.details if isinstance(error, ApplicationError) else (), "retry_in")
    return None if asked is None else float(asked)


def backoff_summary(attempt: int, step: str, error_type: str, message: str) -> str:
    """`status` shows it, and reads the attempt and the step back out of it."""
    return f"attempt {attempt} of {step} failed with {error_type}: {message}"


def checkpoint_in(news: BaseException | Sequence[Any] | None) -> str | None:
    """From an attempt's failure or timeout, or from the details of its last heartbeat."""
    if isinstance(news, BaseException):
        news = getattr(news, "last_heartbeat_details", None) or getattr(news, "details", ())
    checkpoint = _first_detail(news or (), "checkpoint")
    return checkpoint if isinstance(checkpoint, str) else None


def had_begun(timeout: ActivityTimeout) -> bool:
    """Whether a suspect's attempt had stopped waiting. It says so in a heartbeat before its body."""
    return bool(_first_detail(timeout.last_heartbeat_details, "begun"))


def progress_in(detail: str) -> Progress | None:
    """A heartbeat that carries only other news still has to look like progress to release 0.1.0."""
    progress: Progress = codec_for(Progress).decode(detail)
    has_other_news = {"checkpoint", "begun"} & plain(detail).keys()
    return None if progress == Progress(0) and has_other_news else progress


def _first_detail(details: Sequence[Any], key: str) -> Any:
    return details[0].get(key) if details and isinstance(details[0], dict) else None


def raw(json: str) -> RawValue:
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=json.encode()))


NOTHING = raw("")
"""Stands for an argument that was not given."""


def text(value: RawValue | None) -> str:
    return (value.payload.data.decode(errors="replace") if value else "") or "null"


def optional_text(value: RawValue) -> str | None:
    """None if no input was given, which is not the same as None given as the input."""
    is_null = value.payload.metadata.get("encoding") == b"binary/null"
    return text(value) if value.payload.data or is_null else None


def json_of(value: RawValue | None, what: str) -> str:
    """A payload that any converter may have written, as JSON."""
    encoding = value.payload.metadata.get("encoding", b"") if value else b"binary/null"
    if value and encoding == b"binary/plain":
        return f'"{urlsafe_b64encode(value.payload.data).decode()}"'
    if not (encoding.startswith(b"json/") or encoding == b"binary/null"):
        raise unreadable(what)
    return text(value)


def unreadable(what: str) -> UnreadablePayload:
    return UnreadablePayload(
        f"{what} is encoded in a way that this client can't decode; "
        "name a plugin that has the worker's codec and converter in [temporal] plugins"
    )


def pack(message: object) -> RawValue:
    metadata = {"encoding": b"json/plain", _KIND: type(message).__name__.encode()}
    data = codec_for(type(message)).adapter.dump_json(message, exclude_defaults=True)
    return RawValue(Payload(metadata=metadata, data=data))


def is_packed(value: RawValue) -> bool:
    """Whether it is one of our messages, and not a user's value."""
    return _KIND in value.payload.metadata


def unpack[T](kind: type[T], value: RawValue) -> T:
    message: T = codec_for(kind).decode(value.payload.data)
    return message


def encode(
    write: Callable[[object], str], value: object, what: str, largest: int = MAX_JSON
) -> str:
    try:
        json = write(value)
    except ValueError as error:
        raise InvalidInput(f"{what} can't be stored: {describe_error(error, value)}") from None
    check_size(json, what, largest)
    return json


def decode(codec: Codec, json: str, what: str) -> Any:
    check_size(json, what)
    return _decode(codec, json, what)


def read_result(codec: Codec, json: str, id: str) -> Any:
    return _decode(codec, json, f"the job {id} succeeded, but as the type asked for its result")


def _decode(codec: Codec, json: str, what: str) -> Any:
    try:
        return codec.decode(json)
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid: {describe_error(error, plain(json))}") from None


def plain(json: str) -> Any:
    """The values in `json`, whatever their types should be. Text that is no JSON is one value."""
    try:
        return from_json(json)
    except ValueError:
        return json


def check_size(json: str, what: str, largest: int = MAX_JSON) -> None:
    if (size := len(json.encode(errors="replace"))) > largest:
        raise InvalidInput(f"{what} is {size:,} bytes of JSON, and the limit is {largest:,}")
