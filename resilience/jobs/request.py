"""A job that is about to be started, checked as far as the caller's process can check it."""

import inspect
import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from resilience._internal.codec import PLAIN, Codec, codec_for
from resilience._internal.codec.identity import canonical
from resilience._internal.durations import DurationLike, seconds
from resilience.attempts import identity
from resilience.attempts.templates import KeyTemplate
from resilience.errors import InvalidInput, JobConflict
from resilience.jobs import messages
from resilience.jobs.definition import Job
from resilience.temporal.converter import JSONConverter
from resilience.temporal.sdk_internals import WORKFLOW
from resilience.temporal.starting import Headers

MAX_ID = 255
MAX_ID_BYTES = 1000
"""Temporal's limit, for an id and for a name."""
NO_INPUT: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class RawJson:
    """An input that is JSON already, and is sent as it was written."""

    text: str
    index: int | None = None
    """For a map item: its index, if that is not its place among the items."""


class _WorkflowCodec(Codec):
    """Reads a value as a user's workflow will, with the plugin's converter."""

    def __init__(self, annotation: Any) -> None:
        super().__init__(annotation, config=None)
        self._converter = JSONConverter()

    def decode(self, text: str | bytes) -> Any:
        json = text if isinstance(text, str) else text.decode()
        try:
            return self._converter.from_payload(messages.raw(json).payload, self.annotation)
        except (TypeError, RuntimeError):
            return super().decode(text)  # whose error does not quote the value


@dataclass(frozen=True)
class Target:
    """A job, a workflow, or just the name of one."""

    name: str
    input: Codec
    result: Codec
    input_is_optional: bool = True
    description: str = ""
    default: Any = NO_INPUT
    lock: KeyTemplate | None = None

    @classmethod
    def of(cls, thing: Any) -> "Target":
        if isinstance(thing, cls):
            return thing
        if isinstance(thing, str):
            return cls(startable_id(thing, "a job's name"), PLAIN, PLAIN)
        if job := Job.of(thing):
            optional, default = job.input_is_optional, job.default_input
            return cls(
                job.name, job.input, job.result, optional, job.description, default, job.lock
            )
        if not getattr(getattr(thing, WORKFLOW, None), "name", None):
            raise TypeError(f"{thing!r} is not a @job, a workflow or a name")
        return _workflow_target(thing)

    def encode(self, value: object) -> str | None:
        if value is NO_INPUT:
            return self.checked(None)
        if isinstance(value, RawJson):
            return self.checked(value.text)
        json = messages.encode(self.input.encode_as_given, value, f"the input of {self.name}")
        return self.checked(json) if self.lock else json

    def checked(self, json: str | None) -> str | None:
        """JSON that the job will accept."""
        if json is None and not self.input_is_optional:
            raise InvalidInput(f"{self.name} needs an input")
        what = f"the input of {self.name}"
        value = self.default if json is None else messages.decode(self.input, json, what)
        if self.lock:
            self.lock.render(value)
        return json

    def identity(self, json: str | None) -> str | None:
        """Text that is the same for equal inputs."""
        if json is None:
            return (
                None if self.default is NO_INPUT else canonical(self.default, self.input.annotation)
            )
        try:
            return self.input.identity(json)
        except ValueError:
            return json


@lru_cache(maxsize=1024)
def _workflow_target(workflow: type) -> Target:
    definition = getattr(workflow, WORKFLOW)
    inputs = list(inspect.signature(definition.run_fn).parameters.values())[1:]
    if any(parameter.default is NO_INPUT for parameter in inputs[1:]):
        raise TypeError(f"{definition.name} takes several arguments; give it one, a dataclass")
    returns = definition.ret_type or Any
    return Target(
        definition.name,
        _WorkflowCodec((definition.arg_types or [Any])[0] if inputs else type(None)),
        codec_for(bytes) if returns is bytes else _WorkflowCodec(returns),
        not inputs or inputs[0].default is not NO_INPUT,
        inspect.getdoc(definition.cls) or "",
        inputs[0].default if inputs else None,
    )


@dataclass(frozen=True)
class Submission:
    """Everything that a job is started with."""

    target: Target
    id: str
    input: str | None
    delay: float = 0
    lineage: str | None = None
    task_queue: str | None = None
    headers: Headers = field(default_factory=dict)
    """Those of the caller that enqueued it, or of the job that it retries."""

    @classmethod
    def of(cls, job: Any, value: object, id: str | None, delay: DurationLike | None) -> Self:
        target = Target.of(job)
        json = target.encode(value)
        if id is None and (parent := identity.running.get()):
            id = parent.child_id(target.name, target.identity(json) or "")
        return cls.of_json(target, json, id, delay)

    @classmethod
    def of_json(
        cls, target: Target, json: str | None, id: str | None, delay: DurationLike | None
    ) -> Self:
        try:
            wait = seconds(delay or 0)
        except ValueError as error:
            raise InvalidInput(f"delay {error}") from None
        id = new_id(target.name) if id is None else startable_id(id)
        return cls(target, id, json, wait)

    def check_same_as(self, name: str, input: str | None) -> None:
        """Raise unless the job that already has our id is this one."""
        if name != self.target.name:
            raise JobConflict(f"the id {self.id} belongs to another job")
        if input != self.input and self.target.identity(input) != self.target.identity(self.input):
            raise JobConflict(f"the id {self.id} belongs to a job with another input")


def parents_retries(id: str | None) -> int:
    """How often the running work has been retried, if a child of it is to get its id from it."""
    parent = identity.running.get()
    return parent.retries if parent and id is None else 0


def on_another_queue(id: str, task_queue: str) -> JobConflict:
    return JobConflict(f"the id {id} belongs to a job on the task queue {task_queue}")


def new_id(name: str) -> str:
    return f"{name[:100]}-{uuid.uuid4().hex}"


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
