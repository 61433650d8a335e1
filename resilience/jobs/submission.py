"""A job that is about to be started, checked as far as the caller's process can check it."""

import inspect
import uuid
from dataclasses import dataclass
from typing import Any, Self

from resilience.codec import Codec, codec_for
from resilience.errors import InvalidInput, JobConflict
from resilience.jobs import wire
from resilience.jobs.definition import Job
from resilience.policy.durations import DurationLike, seconds

LONGEST_ID = 255
WORKFLOW = "__temporal_workflow_definition"
NO_INPUT: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Target:
    """A job, a workflow, or just the name of one."""

    name: str
    input: Codec
    result: Codec
    input_is_optional: bool = True
    description: str = ""

    @classmethod
    def of(cls, thing: Any) -> Self:
        if isinstance(thing, cls):
            return thing
        if isinstance(thing, str):
            return cls(checked_id(thing, "a job's name"), codec_for(Any), codec_for(Any))
        if job := Job.of(thing):
            return cls(job.name, job.input, job.result, job.input_is_optional, job.description)
        if not getattr(definition := getattr(thing, WORKFLOW, None), "name", None):
            raise TypeError(f"{thing!r} is not a @job, a workflow or a name")
        assert definition
        inputs = list(inspect.signature(definition.run_fn).parameters.values())[1:]
        if any(parameter.default is NO_INPUT for parameter in inputs[1:]):
            raise TypeError(f"{definition.name} takes several arguments; give it one, a dataclass")
        return cls(
            definition.name,
            codec_for((definition.arg_types or [Any])[0] if inputs else None),
            codec_for(definition.ret_type or Any),
            not inputs or inputs[0].default is not NO_INPUT,
            inspect.getdoc(definition.cls) or "",
        )

    def encode(self, value: object) -> str | None:
        if value is NO_INPUT:
            return self.checked(None)
        return wire.encode(self.input, value, f"the input of {self.name}")

    def checked(self, json: str | None) -> str | None:
        """JSON that the job will accept."""
        if json is not None:
            wire.decode(self.input, json, f"the input of {self.name}")
        elif not self.input_is_optional:
            raise InvalidInput(f"{self.name} needs an input")
        return json


@dataclass(frozen=True)
class Submission:
    target: Target
    id: str
    input: str | None
    delay: float = 0
    lineage: str | None = None
    task_queue: str | None = None

    @classmethod
    def of(cls, job: Any, value: object, id: str | None, delay: DurationLike | None) -> Self:
        target = Target.of(job)
        return cls.of_json(target, target.encode(value), id, delay)

    @classmethod
    def of_json(
        cls, target: Target, json: str | None, id: str | None, delay: DurationLike | None
    ) -> Self:
        try:
            wait = seconds(delay or 0)
        except ValueError as error:
            raise InvalidInput(f"delay {error}") from None
        id = new_id(target.name) if id is None else checked_id(id)
        return cls(target, id, json, wait)

    def check_same_as(self, name: str, input: str | None) -> None:
        """Raise unless the job that already has our id is this one."""
        if name != self.target.name:
            raise JobConflict(f"the id {self.id} belongs to another job")
        if input != self.input and self._value(input) != self._value(self.input):
            raise JobConflict(f"the id {self.id} belongs to a job with another input")

    def _value(self, json: str | None) -> object:
        try:
            return self.target.input.decode(json or "null")
        except ValueError:
            return json


def new_id(name: str) -> str:
    return f"{name[:100]}-{uuid.uuid4().hex}"


def checked_id(id: object, what: str = "a job's id") -> str:
    if not (isinstance(id, str) and 0 < len(id) <= LONGEST_ID and id.isprintable()):
        raise InvalidInput(f"{what} should be 1 to {LONGEST_ID} printable characters")
    return id
