"""What a caller knows about the job or workflow that it starts: its name, types and options."""

import inspect
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from resilience._internal.annotations import signature_of
from resilience._internal.codec import PLAIN, Codec, codec_for
from resilience._internal.codec.identity import canonical
from resilience.attempts.templates import KeyTemplate
from resilience.errors import InvalidInput
from resilience.jobs import messages
from resilience.jobs.arguments import SEVERAL, Arguments, marked_if_ambiguous
from resilience.jobs.options import StartOptions, checked_priority, fairness_key, startable_id
from resilience.temporal.converter import JSONConverter
from resilience.temporal.sdk_internals import WORKFLOW

if TYPE_CHECKING:
    from resilience.jobs.definition import Job

NO_INPUT: Any = inspect.Parameter.empty
JOB = "__resilience_job__"
"""The attribute in which `@job` leaves its definition."""


@dataclass(frozen=True)
class RawJson:
    """An input or a map item that is JSON already, and is sent as it was written: `RawJson(text)`."""

    text: str
    """The JSON."""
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
        except TypeError, RuntimeError:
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
    fairness: KeyTemplate | None = None
    options: StartOptions = field(default_factory=StartOptions)
    job: Job | None = None

    @classmethod
    def of(cls, thing: Any) -> Target:
        if isinstance(thing, cls):
            return thing
        if isinstance(thing, str):
            return cls(startable_id(thing, "a job's name"), PLAIN, PLAIN)
        if job := getattr(thing, "__dict__", {}).get(JOB):
            target: Target = job.target
            return target
        if not getattr(getattr(thing, WORKFLOW, None), "name", None):
            raise TypeError(f"{thing!r} is not a @job, a workflow or a name")
        return _workflow_target(thing)

    def encode(self, value: object) -> str | None:
        if value is NO_INPUT:
            return self.checked(None)
        if isinstance(value, RawJson):
            return self.checked(value.text)
        json = messages.encode(self.input.encode_as_given, value, f"the input of {self.name}")
        return self.checked(json) if self.lock else self.marked(json)

    def checked(self, json: str | None) -> str | None:
        """JSON that the job will accept."""
        if json is None and not self.input_is_optional:
            raise InvalidInput(f"{self.name} needs an input")
        value = self._decode(json)
        if self.lock:
            self.lock.render(self.key_fields(value))
        return json and self.marked(json)

    def marked(self, json: str) -> str:
        """As it is stored, so that it means the same if the job gains a parameter."""
        parameter = self.job.input_parameter if self.job else None
        return marked_if_ambiguous(json, parameter) if parameter and parameter != SEVERAL else json

    def options_for(self, json: str | None, priority: int | None = None) -> StartOptions:
        """The job's own options for this input. `priority` replaces its own."""
        options = self.options
        if priority is not None:
            options = replace(options, priority=checked_priority(priority))
        if self.fairness:
            key = self.fairness.render(self.key_fields(self._decode(json)))
            options = replace(options, fairness=fairness_key(key))
        return options

    def key_fields(self, value: Any) -> Any:
        """An input as the templates of keys read it."""
        return self.input.with_defaults(value) if isinstance(self.input, Arguments) else value

    def _decode(self, json: str | None) -> Any:
        what = f"the input of {self.name}"
        return self.default if json is None else messages.decode(self.input, json, what)

    def identity(self, json: str | None) -> str | None:
        """Text that is the same for equal inputs."""
        if json is None and isinstance(self.input, Arguments) and self.input_is_optional:
            json = "{}"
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
    inputs = list(signature_of(definition.run_fn).parameters.values())[1:]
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
